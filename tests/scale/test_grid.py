"""Real processes, as stages x replicas x shards, against one process."""

import os
import signal

import pytest

import pipeactor as pa
from tests.scale import network
from tests.support import assert_close, assert_same_bits


@pytest.mark.full
@pytest.mark.parametrize(
    ("replicas", "shards", "devices"), [(2, 1, 1), (1, 2, 1), (2, 2, 1), (1, 1, 2)]
)
async def test_training_gives_the_single_process_result(replicas, shards, devices):
    reference = network.OneProcess()
    async with network.trainer(replicas=replicas, shards=shards, devices=devices) as trainer:
        assert len({worker.pid for worker in trainer.workers}) == 2 * replicas * shards
        five, one = network.batch(5), network.batch(1)
        await network.step_both(trainer, reference, five, one, network.batch(5, seed=1))
        assert_close(await trainer.value_and_grad(*five), reference.value_and_grad(*five), 1e-4)
        assert_close(await trainer(one[0]), network.forward(reference.params, one[0]), 1e-4, 1e-5)

        params = await trainer.params()
        assert_same_bits(params[0], params[3])
        async with trainer.sequence() as first, trainer.sequence() as second:  # one per replica
            assert_same_bits(await first([]), params)
            assert_same_bits(await second([]), params)


@pytest.mark.full
async def test_a_checkpoint_moves_between_layouts_and_a_lost_shard_is_replaced(tmp_path):
    reference, batches = network.OneProcess(), [network.batch(4, seed) for seed in range(6)]
    small = {"replicas": 2, "devices": 2, "launcher": pa.InProcess()}
    async with network.trainer(**small) as trainer:
        await network.step_both(trainer, reference, batches[0])
        await trainer.save(tmp_path / "first")

    async with network.trainer(shards=2, restarts=1, snapshot_every=2) as trainer:
        await trainer.restore(tmp_path / "first")
        await network.step_both(trainer, reference, *batches[1:4])
        before = [worker.pid for worker in trainer.workers]
        os.kill(before[3], signal.SIGKILL)
        await network.step_both(trainer, reference, batches[4])
        kept = [worker.pid == pid for worker, pid in zip(trainer.workers, before, strict=True)]
        assert kept == [True, True, False, False]
        await trainer.save(tmp_path / "second")

    async with network.trainer(**small) as trainer:
        await trainer.restore(tmp_path / "second")
        await network.step_both(trainer, reference, batches[5])
        assert trainer.step_count == 6


@pytest.mark.full
async def test_a_lost_replica_is_replaced_and_is_bit_identical_again():
    reference, batches = network.OneProcess(), [network.batch(4, seed) for seed in range(4)]
    async with network.trainer(stages=1, replicas=2, restarts=1, snapshot_every=2) as trainer:
        await network.step_both(trainer, reference, *batches[:3])
        os.kill(trainer.workers[1].pid, signal.SIGKILL)
        await network.step_both(trainer, reference, batches[3])
        async with trainer.sequence() as first, trainer.sequence() as second:
            assert_same_bits(await first([]), await second([]))
