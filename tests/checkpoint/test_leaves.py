"""Every kind of leaf comes back as it was, without pickle."""

import collections
import dataclasses
import enum
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.checkpoint.format import zarr
from pipeactor.checkpoint.format.state_codec import StateCodec
from pipeactor.core import trees
from tests.support import assert_same_bits


class Pair(NamedTuple):
    left: Any
    right: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    content: Any


class Phase(enum.Enum):
    WARM, COLD = 1, 2


def comparable(tree):
    def leaf(x):
        if trees.is_key(x):
            return "key", x.dtype, x.shape, jax.random.key_data(x).tobytes()
        if isinstance(x, trees.ARRAYS):
            return type(x), x.dtype, x.shape, getattr(x, "weak_type", None), x.tobytes()
        return type(x), x(-1.0) if callable(x) else x

    flat = trees.flatten(tree)
    return trees.layout(flat), [leaf(x) for x in flat.leaves]


def changed_state():
    """An initial state, and one that has changed from it in every way."""
    initial = {
        "pairs": [Pair(np.zeros(1), Box(None))],
        "phase": Phase.WARM,
        "function": jax.nn.relu,
        "counts": collections.defaultdict(int),
        "grown": None,
    }
    dtypes = ["bool", "uint4", "int4", "int8", "uint32", "complex64"]
    dtypes += ["bfloat16", "float8_e4m3fn", "float8_e8m0fnu"]
    state = initial | {
        "pairs": [Pair(np.arange(3), Box(1.5)), Pair(np.float16(2), Box(jnp.asarray(0.5)))],
        "phase": Phase.COLD,
        "counts": collections.defaultdict(int, {"a": 2}),
        "grown": {
            **{dtype: jnp.array([[1, 2, 4]]).astype(dtype) for dtype in dtypes},
            1: [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 2)],
            (2, "a"): [jnp.zeros((0, 3), jnp.bfloat16), jax.random.split(jax.random.key(0), 0)],
            b"\xff": [np.array(["ab", "é"]), np.datetime64("2020-01-01"), np.eye(2, 3).T],
            None: (2**80, 1j, "text", {1, 2}, frozenset(), collections.OrderedDict(b=1, a=2)),
        },
    }
    return initial, state


@pytest.mark.quick
def test_a_state_that_has_changed_in_every_way_comes_back(tmp_path):
    initial, state = changed_state()
    outline, found = StateCodec(trees.flatten(initial), "layer 0").encode(state)
    part = zarr.write(tmp_path, [zarr.NamedArray(*item) for item in found.items()])
    outline, part = json.loads(json.dumps([outline, part]))
    arrays = zarr.read(tmp_path, part["files"], [(x, None) for x in part["leaves"].values()])
    stored = dict(zip(part["leaves"], arrays, strict=True))
    restored = StateCodec(trees.flatten(initial), "layer 0").decode(outline, stored)
    assert comparable(restored) == comparable(state)
    assert restored["counts"]["new"] == 0


async def test_a_committed_checkpoint_of_format_1_gives_such_a_state_back():
    initial, state = changed_state()
    seen = []

    def look(params, x, *, state):
        seen.append(state)
        return x, state

    layers = [pa.Layer(look, state=initial, jit=False)]
    async with pa.Pipeline(layers, stages=1, launcher=pa.InProcess()) as pipe:
        await pipe.restore(Path(__file__).parent / "format-1-state")
        await pipe(0)
    assert comparable(seen) == comparable([state])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), r"state\['x'\] of layer 3 is a object, which cannot be stored without pickle"),
        (np.array([None]), "is a ndarray, which cannot be stored"),
        (Pair(1, 2), "is a Pair, but the layer's initial state has a different NoneType"),
        (print, "is a print, but"),
    ],
)
def test_a_state_that_could_not_come_back_is_refused_when_saving(value, message):
    with pytest.raises(pa.CheckpointError, match=message):
        StateCodec(trees.flatten({"x": None}), "layer 3").encode({"x": value})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tally:
    total: Any
    mode: str = dataclasses.field(default="adding", metadata={"static": True})


async def test_a_changed_static_field_in_state_is_refused_and_the_last_save_stays(tmp_path):
    def count(w, x, *, state):
        return x * w, Tally(state.total + 1, "resting" if len(x) > 1 else state.mode)

    layers = [pa.Layer(count, np.float32(1), state=Tally(np.int32(0)))]
    options = {"stages": 1, "microbatches": 1, "launcher": pa.InProcess()}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(1.0), **options) as trainer:
        await trainer.step(np.ones(1, np.float32), None)
        await trainer.save(tmp_path)
        await trainer.step(np.ones(2, np.float32), None)
        with pytest.raises(pa.CheckpointError, match=r"static field.*layer 0.*adding.*resting"):
            await trainer.save(tmp_path)
        await trainer.restore(tmp_path)
        assert (trainer.step_count, await trainer.params()) == (1, [0])


def layers(draw):
    def number(params, words, *, state):
        ids = [state.setdefault(word, len(state)) for word in words.split()]
        return params["values"][ids] * params["scale"], state

    def mix(params, x, *, state):
        key, noise = jax.random.split(state["key"])
        y = x * params["low"] * params["weak"] + jax.random.normal(noise) + state["seen"].sum()
        y += jax.random.uniform(params["key"]) + params["ids"].sum() + params["none"].sum()
        return params["act"](y), {"key": key, "seen": jnp.append(state["seen"], 0.01 * y.mean())}

    plain = {"values": np.arange(9.0) + draw, "scale": np.float64(0.1 + draw)}
    params = {
        "low": jnp.full(1, 1.5 + draw, jnp.bfloat16),
        "weak": jnp.asarray(0.5 + draw),
        "none": np.zeros((0, 2), np.float32),
        "ids": np.arange(draw, draw + 2, dtype=np.int8),
        "key": jax.random.key(draw),
        "act": jax.nn.softplus,
    }
    return [
        pa.Layer(number, plain, state={}, jit=False),
        pa.Layer(mix, params, state={"key": jax.random.key(draw), "seen": np.zeros(0, np.float32)}),
    ]


@pytest.mark.full
async def test_a_trainer_with_unusual_leaves_goes_on_bit_for_bit(tmp_path):
    def trainer(draw):
        noisy = optax.chain(optax.add_noise(0.1, 0.5, key=draw), optax.adam(0.1))
        return pa.Trainer(layers(draw), lambda y, _: y.mean(), noisy, stages=1, launcher=launcher)

    def batch(words):
        return pa.Microbatches([words]), None

    launcher = pa.InProcess()
    async with trainer(0) as first, trainer(1) as second:
        await first.step(*batch("to be"))
        await first.save(tmp_path)
        await second.restore(tmp_path)
        assert await second.step(*batch("or to")) == await first.step(*batch("or to"))
        assert comparable(await second.params()) == comparable(await first.params())
        assert_same_bits(await second("be or"), await first("be or"))
