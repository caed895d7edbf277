"""A checkpoint fits every layout, and later versions."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from tests.checkpoint import toy
from tests.checkpoint.stored import read_with_orbax, read_with_tensorstore
from tests.support import assert_close, assert_same_bits

FIXTURES = Path(__file__).parent
IDS = np.arange(toy.VOCABULARY, dtype=np.int32)


def assert_tied(params):
    assert_same_bits(params[0], params[3])


async def test_training_goes_on_under_other_layouts_as_if_it_had_never_stopped(tmp_path):
    async with toy.trainer(stages=2, schedule="1f1b", seed=2**63 + 5) as trainer:
        await toy.train(trainer, 3)
        await trainer.save(tmp_path, {"position": 3})
        saved, output = await trainer.params(), await trainer(IDS)
        losses, final = await toy.train(trainer, 6), await trainer.params()

    for layout in (
        {"stages": 1},
        {"stages": 3, "schedule": "gpipe"},
        {"stages": 2, "schedule": "zb-v"},
    ):
        async with toy.trainer(toy.layers(draw=1), **layout) as trainer:
            await toy.train(trainer, 1)
            assert await trainer.restore(tmp_path) == {"position": 3}
            assert trainer.step_count == 3
            assert_same_bits(await trainer.params(), saved)
            assert_close(await toy.train(trainer, 6), losses)
            assert_close(params := await trainer.params(), final)
            assert_tied(params)

    async with pa.Pipeline(toy.layers(draw=1), stages=[1, 3], launcher=pa.InProcess()) as pipe:
        assert await pipe.restore(tmp_path) == {"position": 3}
        assert_same_bits(await pipe.params(), saved)
        assert_close(await pipe(IDS), output)


@pytest.mark.full
async def test_shards_and_replicas_exchange_checkpoints(tmp_path):
    sharded = toy.layers(draw=1, specs={"w": P(None, "model"), "frozen": P("model")})
    async with (
        toy.trainer(stages=1, replicas=2, microbatches=1) as replicated,
        toy.trainer(sharded, stages=1, shards=2, launcher=pa.Local(), restarts=1) as split,
    ):
        await toy.train(replicated, 2)
        await replicated.save(tmp_path / "a")
        await split.restore(tmp_path / "a")
        assert_same_bits(await split.params(), await replicated.params())
        await split.save(tmp_path / "b")
        # The second microbatch sees other state than a replica would, so only the files compare.
        assert_same_bits(*(read_with_tensorstore(tmp_path / name) for name in "ab"))

        await toy.train(split, 3)
        await split.save(tmp_path / "b")
        await replicated.restore(tmp_path / "b")
        for _ in range(2):  # each replica answers one
            assert_close(await replicated(IDS), await split(IDS))
        with pytest.raises(pa.CheckpointError, match="nowhere"):
            await split.restore(tmp_path / "nowhere")
        before = await split.params()
        os.kill(split.workers[1].pid, signal.SIGKILL)  # both shards are replaced
        assert_same_bits(await split.params(), before)
        assert (await split.step(*toy.batch(3))).step == 4

        for trainer in (split, replicated):  # Orbax must not wait for the other shard
            await trainer.restore(FIXTURES / "format-1")
        assert_same_bits(await split.params(), await replicated.params())


@pytest.mark.quick
async def test_committed_checkpoints_of_layers_in_formats_1_and_4_restore(tmp_path):
    stored = read_with_orbax(FIXTURES / "format-1")
    assert "params[3]['table']" not in stored  # it is tied
    assert_same_bits(read_with_tensorstore(FIXTURES / "format-4"), stored)
    table = stored["params[0]['table']"]
    x = table[IDS]
    x = x + np.tanh(x @ stored["params[1]['w']"] + stored["params[1]['frozen']"])
    x = (x - stored["state[2]['mean']"]) * stored["params[2]"]

    async with toy.trainer(toy.layers(draw=1), stages=1) as trainer:
        for name in ("format-1", "format-4"):
            assert await trainer.restore(FIXTURES / name) == {"written by": "two stages"}
            assert trainer.step_count == 3
            assert_close(await trainer(IDS), x @ table.T)
            await trainer.save(tmp_path)
            assert_same_bits(read_with_tensorstore(tmp_path), stored)
            assert (await trainer.step(*toy.batch(3))).step == 4
