"""all_reduce through shared memory, and without it."""

import asyncio
import contextlib
import os
import resource
import sys
import threading

import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.transport import collective_memory
from pipeactor.transport.collective_memory import SEGMENT_BYTES, TeamSegments
from pipeactor.transport.collectives import large_reduction
from tests.support import Losable, assert_same_bits
from tests.transport.test_collectives import bytes_received, spawn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")


def open_segments():
    names = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.stat(path := f"/proc/self/fd/{fd}").st_size == SEGMENT_BYTES:
                names.add(os.readlink(path))
    return {name for name in names if name.startswith("/memfd:pipeactor-")}


def ragged_tree(rank):
    """Several rounds' worth, with ends at odd places and results wider than their parts."""
    random = np.random.default_rng(rank)
    return [
        random.integers(-128, 128, SEGMENT_BYTES // 8 + 1, dtype=np.int8),
        random.normal(size=1).astype(np.complex128),
        random.normal(size=(2, SEGMENT_BYTES // 16 + 7)).astype(np.float32)[:, ::2].T,
        random.normal(size=70_001).astype(">f8"),
        random.random(5) < 0.5,
    ]


def ragged_sum(size):
    def total(*leaves):
        if leaves[0].dtype == np.float32:
            return np.sum(leaves, 0, np.float64).astype(np.float32)
        return np.sum(leaves, 0)

    return list(map(total, *map(ragged_tree, range(size))))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("apart", [False, True])
async def test_sums_are_the_same_when_one_rank_cannot_reach_the_others(size, apart, monkeypatch):
    attach, outsiders, before = collective_memory.attach, set(), open_segments()

    def attach_unless_apart(address, **options):
        return attach(address + "-elsewhere" * (threading.get_ident() in outsiders), **options)

    async def main(group):
        if apart and group.is_last:
            outsiders.add(threading.get_ident())
        sums = [await group.all_reduce(ragged_tree(group.rank)) for _ in range(2)]
        await group.barrier()
        held = len(open_segments() - before)
        await group.barrier()
        return sums, held

    monkeypatch.setattr(collective_memory, "attach", attach_unless_apart)
    for sums, held in await spawn(main, size):
        assert_same_bits(sums, [ragged_sum(size)] * 2)
        assert held == (0 if apart else size)
    assert open_segments() <= before


async def test_the_network_serves_while_one_rank_is_short_of_shared_memory():
    async def main(group):
        x, outcomes = np.arange(300_000.0), []
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        for limit in (SEGMENT_BYTES // 2, usual[0]):
            if group.is_last:
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
            before = bytes_received()
            await group.barrier()
            total = await group.all_reduce(x + group.rank)
            outcomes.append((np.array_equal(total, 2 * x + 1), (bytes_received() - before) >> 20))
        return outcomes

    assert await pa.spawn(main, pa.Topology(stages=2)) == [[(True, 2), (True, 0)]] * 2


async def test_reductions_that_overlap_in_one_group_do_not_mix():
    async def main(group):
        inputs = [np.full(100_000, 10.0**power * (group.rank + 1)) for power in range(3)]
        return [set(total) for total in await asyncio.gather(*map(group.all_reduce, inputs))]

    assert await spawn(main, 3) == [[{6}, {60}, {600}]] * 3


async def test_a_rank_that_runs_ahead_does_not_overwrite_what_a_slow_one_reads(monkeypatch):
    reduce_into, slow_thread, ahead = large_reduction.reduce_into, [], threading.Event()

    def read_late(*args):
        if threading.get_ident() in slow_thread:
            assert ahead.wait(30)
        reduce_into(*args)

    async def main(group):
        await group.all_reduce(np.full(50_000, 7.0))
        if group.is_last:
            slow_thread.append(threading.get_ident())
        first = await group.all_reduce(np.full(50_000, 1.0))
        if group.is_first:  # a cancelled call is as far as this rank can get alone
            for _ in range(3):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(group.all_reduce(np.full(50_000, 100.0)), 0.05)
            ahead.set()
        return set(first)

    monkeypatch.setattr(large_reduction, "reduce_into", read_late)
    assert await spawn(main, 2) == [{2}, {2}]


@pytest.mark.parametrize("size", [2, 3])
async def test_sums_stay_right_through_a_run_of_sizes_and_refusals(size):
    async def main(group):
        for turn, length in enumerate([9_000, 9_000, 300_000, 20_000, 600_001, 9_000] * 2):
            x = np.arange(length) + turn
            if turn % 5 == 4:  # only some ranks get as far as writing
                with pytest.raises(pa.PipelineError):
                    await group.all_reduce(-x, "prod" if group.is_last else "sum")
            assert_same_bits(await group.all_reduce(x * group.rank), x * sum(range(size)))

    await spawn(main, size)


def test_a_segment_is_allocated_at_once_and_offered_to_one_collective_at_a_time():
    team = TeamSegments()
    with team.offer() as address, team.offer() as second:
        assert second is None
        assert os.stat(address.split()[0]).st_blocks * 512 == SEGMENT_BYTES
    with team.offer() as again:
        assert again == address


async def test_replicas_sum_in_new_segments_after_a_restart_and_leave_none(tmp_path):
    before, x = open_segments(), np.float32([[1], [3]])
    layers = [pa.Layer(lambda w, x: w * x, np.zeros(10_000, np.float32))]
    options = {"replicas": 2, "microbatches": 1, "restarts": 1, "snapshot_dir": tmp_path}
    async with pa.Trainer(
        layers, lambda y, _: y.sum(), optax.sgd(1.0), launcher=(ranks := Losable()), **options
    ) as trainer:
        await trainer.step(x, None)
        first = open_segments() - before
        await ranks.lose()
        await trainer.step(x, None)
        second = open_segments() - before
        assert len(first) == len(second) == 2 and not first & second
        assert_same_bits(await trainer.params(), [np.full(10_000, -8, np.float32)])
    assert open_segments() <= before
