"""`set_params` and `optimizer_state`, against plain JAX and Optax in one process."""

import asyncio
import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests import oracle
from tests.scale import network
from tests.support import Losable, assert_close, assert_same_bits, eventually

HERE = pa.InProcess()
X, TARGETS = oracle.batch(8)
full = functools.partial(pytest.param, marks=pytest.mark.full)


def halved(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf) / 2, tree)


@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 2, "microbatches": 1, "shard_optimizer": True, "launcher": HERE},
        full({"devices": 2, "launcher": HERE}),
        full({"replicas": 2, "launcher": HERE}),
        full({"shards": 2}),
        full({"stages": 1, "shards": 2, "replicas": 2, "shard_optimizer": True}),
    ],
    ids=str,
)
@pytest.mark.full
async def test_training_goes_on_from_the_new_weights_with_the_old_optimizer_state(options):
    reference, batch = network.OneProcess(), network.batch(8)
    async with network.trainer(**options) as trainer:
        await network.step_both(trainer, reference, batch)
        before = await trainer.params()
        table, first, _, _ = halved(before)
        # The table is given at its later place only, which is not the one that owns it.
        await trainer.set_params([None, first, {"up": None, "down": before[2]["down"] * 3}, table])
        second = {"up": before[2]["up"], "down": before[2]["down"] * 3}
        assert_same_bits(await trainer.params(), [table, first, second, table])
        for _ in range(options.get("replicas", 1)):
            assert_same_bits(await trainer([]), [table, first, second, table])

        reference.params = [table, first, second]
        await network.step_both(trainer, reference, batch, batch)
        clip, (momentum, rate) = reference.state
        expected = clip, (momentum._replace(trace=[*momentum.trace, None]), rate)
        state = await trainer.optimizer_state()
        assert_close(state, expected, 1e-4, 1e-5)
        assert {type(leaf) for leaf in jax.tree.leaves(state)} == {np.ndarray}
        assert trainer.step_count == 3


@dataclasses.dataclass
class Vocabulary:
    words: list


def mixed_params():
    return [
        {"z": np.float64([1, 2]), "vocabulary": Vocabulary(["a"]), "a": np.int64(2**40)},
        {"w": pa.Shared("w", np.ones(2, np.float32)), "rate": 0.5, "act": jnp.tanh, "none": None},
        None,
        {
            "w": pa.Shared("w", np.ones(2, np.float32)),
            "half": jnp.ones(2, jnp.bfloat16),
            "count": np.int32(1),
            "key": jax.random.key(0),
        },
    ]


def mixed_pipeline():
    functions = [
        lambda p, x: x * p["z"],
        lambda p, x: p["act"](x * p["w"]) * p["rate"],
        lambda p, x: x,
        lambda p, x: (x * p["w"] * p["half"] + p["count"], jax.random.key_data(p["key"])),
    ]
    pairs = enumerate(zip(functions, mixed_params(), strict=True))
    return pa.Pipeline([pa.Layer(f, p, jit=i > 0) for i, (f, p) in pairs], stages=3, launcher=HERE)


async def test_every_kind_of_leaf_is_set_as_it_would_be_loaded(caplog):
    async with mixed_pipeline() as pipe:
        await pipe.set_params(await pipe.params())
        await pipe.set_params(None)
        new = mixed_params()
        new[0] |= {"z": (z := np.float64([0.1, 0.2])), "a": 2**41}
        new[1]["w"], new[3]["w"] = np.float64([2, 3]), jnp.float32([2, 3])
        new[3] |= {"half": jnp.bfloat16([4, 5]), "count": 7, "key": jax.random.key(9)}
        await pipe.set_params(new)
        z[:] = new[1]["w"][:] = 0  # they have been copied

        y, key = await pipe(np.ones(2))
        assert_close(y, np.tanh([0.2, 0.6]) * 0.5 * [8, 15] + 7)
        assert_same_bits(key, jax.random.key_data(jax.random.key(9)))
        plain, _, _, last = await pipe.params()
        assert_same_bits([plain["z"], plain["a"]], [np.float64([0.1, 0.2]), np.int64(2**41)])
        assert_same_bits([last["w"], last["count"]], [np.float32([2, 3]), np.int32(7)])
        assert not caplog.records

        await pipe.set_params([{"z": None, "a": None, "vocabulary": Vocabulary([])}, *[None] * 3])
        assert "keeps params[0]['vocabulary']" in caplog.text


def deleted():
    array = jnp.ones(2, jnp.bfloat16)
    array.delete()
    return array


async def test_a_tree_that_does_not_fit_changes_no_stage():
    def changed(layer, **leaves):
        tree = mixed_params()
        tree[0]["z"] = np.zeros(2)  # which would be right
        tree[layer] = {name: x for name, x in (tree[layer] | leaves).items() if x is not ...}
        return tree

    last = r"params\[3\]"
    cases = [
        (changed(3, half=jnp.ones(3, jnp.bfloat16)), rf"{last}\['half'\] is bfloat16\[2\].*\[3\]"),
        (changed(3, half=np.ones(2, np.float32)), r"is bfloat16\[2\], but .* is float32\[2\]"),
        (changed(3, w=np.float32([1, 2])), rf"params\[1\]\['w'\] and {last}\['w'\] are tied"),
        (changed(3, count=1.5), r"'count'\] is int32\[\], but .* float64"),
        (changed(3, count=np.int64(2**40)), r"'count'\] cannot take"),
        (changed(3, key=np.zeros(2, np.uint32)), r"'key'\] is key<fry>\[\]"),
        (changed(3, half=..., hlaf=np.ones(2)), rf"lacks {last}\['half'\]"),
        (changed(3, bias=np.ones(2)), rf"no array at {last}\['bias'\]"),
        (changed(3, half=[1, 2]), rf"lacks {last}\['half'\] and has {last}\['half'\]\[0\]"),
        (changed(3, half="ones"), r"'half'\] must be an array or None, not str"),
        (changed(3, half=deleted()), r"'half'\] has been deleted"),
        (changed(1, rate=0.7), r"'rate'\] is 0.5, which is not an array"),
        (changed(1, act=jax.nn.gelu), r"'act'\] is .*tanh.*cannot be set"),
        (changed(1, other=1), r"no leaf at params\[1\]\['other'\]"),
        (mixed_params()[:3], "3 entries, but there are 4 layers"),
        ({"w": np.ones(2)}, "a list with an entry for each layer, not dict"),
    ]
    async with mixed_pipeline() as pipe:
        before = await pipe(np.ones(2))
        for tree, message in cases:
            with pytest.raises((ValueError, TypeError), match=message):
                await pipe.set_params(tree)
            assert_same_bits(await pipe(np.ones(2)), before)


def scanned(params, x):
    x = x @ params["first"]
    x, _ = jax.lax.scan(lambda x, p: (oracle.dense(p, x), None), x, params["blocks"])
    return x @ params["last"] * params["frozen"] * params["gain"]


def scanned_params(tied=lambda array: array):
    first, *blocks = oracle.dense_params(7)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *blocks)
    ends = {"first": tied(first["w"]), "last": tied(first["w"])}
    return {"blocks": stacked, "frozen": first["b"] + 1, "gain": 2.0, **ends}


@pytest.mark.parametrize(
    "options",
    [
        {"restarts": 0, "min_stages": 1},
        full({"stages": 3, "restarts": 0, "min_stages": 2}),
        full({"replicas": 2, "shard_optimizer": True}),
    ],
    ids=str,
)
@pytest.mark.full
async def test_a_models_sliced_leaves_are_set_and_kept_by_a_recovery(options):
    keeps_a_key = optax.GradientTransformation(lambda _: jax.random.key(3), lambda g, k, _: (g, k))
    optimizer = optax.chain(keeps_a_key, optax.sgd(0.1, momentum=0.9))
    params = scanned_params(functools.partial(pa.Shared, "ends"))
    model = pa.Model(scanned, params, trainable={name: name != "frozen" for name in params})
    new = halved({name: x for name, x in scanned_params().items() if name != "gain"})
    new["gain"] = 2.0

    @jax.jit
    def step(trained, state):
        def loss(p):
            whole = p | {"last": p["first"], "frozen": new["frozen"], "gain": 2.0}
            return oracle.squared_error(scanned(whole, X), TARGETS)

        updates, state = optimizer.update(jax.grad(loss)(trained), state, trained)
        return optax.apply_updates(trained, updates), state

    trained = new | {"last": None, "frozen": None, "gain": None}
    trained, state = step(trained, optimizer.init(trained))
    options = {"stages": 2, "microbatches": 1, "restarts": 1, "example": X, **options}
    async with pa.Trainer(
        model, oracle.squared_error, optimizer, launcher=(ranks := Losable()), **options
    ) as trainer:
        assert all("['blocks']['w']" in worker.leaves for worker in trainer.workers)
        with pytest.raises(ValueError, match=r"params\['blocks'\]\['b'\] is float32\[6, 4\]"):
            await trainer.set_params(new | {"blocks": {"w": None, "b": new["blocks"]["b"][1:]}})
        with pytest.raises(ValueError, match=r"params\['first'\] and params\['last'\] are tied"):
            await trainer.set_params(new | {"last": new["last"] + 1})
        with pytest.raises(ValueError, match=r"params\['gain'\] is 2.0"):
            await trainer.set_params(new | {"gain": 3.0})
        await trainer.set_params(given := jax.tree.map(np.copy, new) | {"gain": 2.0})
        given["blocks"]["w"][:] = 0  # the replay has a copy
        assert_same_bits(await trainer.params(), new)
        await trainer.step(X, TARGETS)
        assert_close((await trainer.optimizer_state())[1], state[1])
        await ranks.lose(1)

        expected = trained | {"last": trained["first"], "frozen": new["frozen"], "gain": 2.0}
        assert_close(await trainer.params(), expected)
        assert trainer.workers[-1].stage == options.get("min_stages", 2) - 1
        key, momentum = await trainer.optimizer_state()
        assert_close(momentum, state[1])
        assert key == jax.random.key(3)


async def test_an_nnx_module_takes_its_params_and_its_batch_statistics():
    nnx = pytest.importorskip("flax.nnx")

    def make(seed):
        rngs = nnx.Rngs(seed)
        layers = [(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)) for _ in range(2)]
        return nnx.Sequential(*layers[0], *layers[1])

    other = make(1)
    other(X)  # moves its statistics
    other.eval()
    async with pa.Pipeline(pa.Model(make(0)), stages=2, example=X, launcher=HERE) as pipe:
        await pipe.set_params(await pipe.params())
        await pipe.set_params(nnx.state(other))
        assert_same_bits(await pipe.params(), nnx.state(other))
        assert_close(await pipe(X), other(X))

        statistics = jax.tree.map(lambda x: x + 1, nnx.state(other, nnx.BatchStat))
        await pipe.set_params(statistics)
        nnx.update(other, statistics)
        assert_close(await pipe(X), other(X))

        wrong = halved(nnx.state(other))
        wrong["layers"][3]["mean"] = nnx.BatchStat(jnp.zeros(5))
        with pytest.raises(ValueError, match=r"\[3\]\['mean'\].* is float32\[4\]"):
            await pipe.set_params(wrong)
        assert_same_bits(await pipe.params(), nnx.state(other))


async def test_calls_and_sequences_see_all_the_old_weights_or_all_the_new():
    entered, release = threading.Event(), threading.Event()

    def show(p, x, *, state):
        if x == ["hold"]:
            entered.set()
            release.wait(60)
        return [*x, int(p)], state + 1

    layers = [pa.Layer(show, np.int32(0), state=0, jit=False) for _ in range(3)]
    async with pa.Pipeline(layers, stages=3, replicas=2, launcher=HERE) as pipe:
        async with pipe.sequence() as sequence:
            earlier = [asyncio.ensure_future(call(["hold"])) for call in (pipe, sequence)]
            await eventually(entered.is_set)
            setting = asyncio.ensure_future(pipe.set_params([1, 1, 1]))
            later = [asyncio.ensure_future(pipe([])) for _ in range(4)]
            await pipe.stats()  # time for a mistake
            release.set()
            assert await asyncio.gather(*earlier) == [["hold", 0, 0, 0]] * 2
            assert await asyncio.gather(*later) == [[1, 1, 1]] * 4
            await setting
            assert await sequence([]) == [1, 1, 1]

            calls = [
                pipe.set_params([n] * 3) if n % 7 == 0 else (sequence if n % 3 else pipe)([])
                for n in range(2, 60)
            ]
            seen = [y for y in await asyncio.gather(*calls) if y is not None]
        assert all(len(set(y)) == 1 for y in seen)
        assert len({y[0] for y in seen}) > 1


async def test_a_pipeline_that_recovers_keeps_what_was_set():
    layers = [pa.Layer(lambda p, x: x + p, init=lambda key: jnp.zeros(())) for _ in range(2)]
    async with pa.Pipeline(layers, stages=2, launcher=(ranks := Losable()), restarts=2) as pipe:
        await pipe.set_params([1.0, 20.0])
        await pipe.set_params([3.0, None])
        for rank in (0, 1):
            await ranks.lose(rank)
            assert await pipe(np.float32(0)) == 23
