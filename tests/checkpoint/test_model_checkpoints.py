"""A checkpoint of a `Model` has the user's whole leaves, and fits every cut."""

import os
import shutil
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from tests.checkpoint import toy, toy_model
from tests.checkpoint.stored import folders, read_with_tensorstore
from tests.checkpoint.toy_model import arguments
from tests.support import assert_close, assert_same_bits

FIXTURE = Path(__file__).parent / "format-2"
IDS = np.arange(4, dtype=np.int32)


def pipeline(model, stages):
    return pa.Pipeline(model, stages=stages, example=IDS, launcher=pa.InProcess())


@pytest.mark.parametrize("stages", [1, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.full
async def test_training_goes_on_under_another_cut_and_as_a_single_layer(tmp_path, stages):
    first, second, third = (tmp_path / name for name in "abc")
    async with toy_model.trainer(stages=stages, seed=5) as trainer:
        await toy.train(trainer, 2)
        await trainer.save(first, {"position": 2})
        saved, output = await trainer.params(), await trainer(IDS)
        losses, final = await toy.train(trainer, 4), await trainer.params()
    stored = read_with_tensorstore(first)
    assert_same_bits(stored["params['blocks']['w']"], saved["blocks"]["w"])
    assert stored["optimizer[1][0].nu['blocks']['w']"].all()
    assert stored["state['mean']"].shape == (5, 8)
    assert stored["state['count']"] == 2

    async with toy.trainer([pa.Layer(**arguments(draw=1))], stages=1) as trainer:
        assert await trainer.restore(first) == {"position": 2}
        await trainer.save(second)
        assert "params[0]['table']" in folders(second)
        assert_close(await toy.train(trainer, 4), losses)

    async with toy_model.trainer(pa.Model(**arguments(draw=1)), stages=2) as trainer:
        for folder in (first, second):
            await trainer.restore(folder)
            await trainer.save(third)
            assert_same_bits(read_with_tensorstore(third), stored)
            assert_close(await trainer(IDS), output)
            assert_close(await toy.train(trainer, 4), losses)
            assert_close(await trainer.params(), final, atol=1e-5)


@pytest.mark.quick
async def test_a_committed_checkpoint_of_format_2_restores_into_a_pipeline():
    stored = read_with_tensorstore(FIXTURE)
    table, x = stored["params['table']"], stored["params['table']"][IDS]
    names = ("params['blocks']['w']", "params['blocks']['frozen']", "state['mean']")
    for w, frozen, mean in zip(*map(stored.get, names), strict=True):
        x = x + np.tanh((x - mean) @ w + frozen)
    async with pipeline(pa.Model(**arguments(draw=1)), 3) as pipe:
        assert await pipe.restore(FIXTURE) == {"written by": "two stages"}
        assert_close(await pipe(IDS), x @ table.T, atol=1e-5)


async def test_a_checkpoint_that_does_not_fit_or_is_damaged_changes_nothing(tmp_path):
    async with pipeline(pa.Model(**arguments(depth=4)), 2) as pipe:
        before = await pipe.params()
        with pytest.raises(pa.CheckpointError, match=r"\['frozen'\] is float32\[5, 8\] there"):
            await pipe.restore(FIXTURE)
        with pytest.raises(pa.CheckpointError, match="it has 4 layers"):
            await pipe.restore(FIXTURE.with_name("format-1"))
        assert_same_bits(await pipe.params(), before)

    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    last = max(folders(tmp_path)["params['blocks']['w']"].glob("c.*"))  # only stage 1 reads it
    last.write_bytes(last.read_bytes()[::-1])
    async with pipeline(pa.Model(**arguments(draw=1)), 2) as pipe:
        before = await pipe.params()
        with pytest.raises(pa.CheckpointError, match=f"{last.name} is damaged"):
            await pipe.restore(tmp_path)
        assert_same_bits(await pipe.params(), before)


@pytest.mark.full
async def test_ties_keys_static_leaves_and_a_state_that_grows(tmp_path):
    def fn(params, x, *, state):
        x = params["act"](x @ params["a"]) @ params["c"] @ params["b"]
        seen = jnp.concatenate([state["seen"], x.sum()[None]])
        return x + seen.sum() + jax.random.normal(params["key"]), {"seen": seen}

    def model(scale):
        w = pa.Shared("w", scale * np.eye(3, dtype=np.float32))
        params = {"a": w, "act": jnp.tanh, "b": w, "c": w.array + 1, "key": jax.random.key(scale)}
        return pa.Model(fn, params, state={"seen": np.zeros(1, np.float32)})

    x, options = np.ones((2, 3), np.float32), {"launcher": pa.InProcess(), "microbatches": 1}
    sgd = optax.sgd(1e-3)
    async with pa.Trainer(
        model(1), lambda y, t: y.mean(), sgd, stages=2, example=x, **options
    ) as one:
        await one.step(x, x)
        await one.save(tmp_path)
        expected = await one(x)
    async with pa.Trainer(
        model(1), lambda y, t: y.mean(), optax.sgd(1e-3, 0.9), stages=1, example=x, **options
    ) as other:
        with pytest.raises(pa.CheckpointError, match=r"another optimizer.*trace\['a'\]"):
            await other.restore(tmp_path)
    assert set(read_with_tensorstore(tmp_path)) == {
        *("params['a']", "params['c']", "params['key']", "state['seen']")
    }
    async with pa.Pipeline(model(2), stages=3, example=x, launcher=pa.InProcess()) as pipe:
        await pipe.restore(tmp_path)
        assert_close(await pipe(x), expected)


@pytest.mark.full
async def test_shards_replicas_and_a_lost_rank(tmp_path):
    specs = {"table": None, "blocks": {"w": P(None, None, "model"), "frozen": None}}
    sharded = pa.Model(**arguments(draw=1), specs=specs)
    async with (
        toy_model.trainer(stages=2, replicas=2, microbatches=1) as replicated,
        toy_model.trainer(sharded, shards=2, launcher=pa.Local(), restarts=1) as split,
    ):
        await toy.train(replicated, 2)
        await replicated.save(tmp_path / "a")
        await split.restore(tmp_path / "a")
        await split.save(tmp_path / "b")
        assert_same_bits(*(read_with_tensorstore(tmp_path / name) for name in "ab"))
        await toy.train(split, 3)
        before, output = await split.params(), await split(IDS)
        os.kill(split.workers[3].pid, signal.SIGKILL)
        assert_same_bits(await split.params(), before)
        assert_same_bits(await split(IDS), output)
