"""send, recv and spawn."""

import asyncio
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pipeactor as pa
from pipeactor.transport.collectives.credits import WINDOW


def spawn(main, *shape):
    return pa.spawn(main, pa.Topology(*shape), pa.InProcess())


@pytest.mark.quick
@pytest.mark.full
async def test_real_processes_exchange_bulk_without_waiting_for_each_other():
    async def main(group):
        peer = 1 - group.rank
        host = np.full(16 << 20, group.rank + 1, np.float32)
        device = jnp.full(1 << 20, group.rank + 1, jnp.float32)
        await group.send(host, peer)
        host[:] = -1
        await group.send(device, peer, tag="device")
        jax.jit(lambda x: x * -1, donate_argnums=0)(device).block_until_ready()
        theirs = [await group.recv(peer, tag="device"), await group.recv(peer)]
        assert isinstance(theirs[0], jax.Array) and theirs[1].flags.writeable
        return os.getpid(), [(float(x.min()), float(x.max())) for x in theirs]

    (first, a), (second, b) = await pa.spawn(main, pa.Topology(stages=2))
    assert len({first, second, os.getpid()}) == 3
    assert (a, b) == ([(2, 2)] * 2, [(1, 1)] * 2)


async def test_a_group_knows_its_place():
    async def main(group):
        line = group.along("stages")
        whole = (group.rank, group.size, group.stage, group.replica, group.shard)
        return (
            whole,
            (group.is_first, group.is_last, group.prev, group.next),
            (line.rank, line.prev),
        )

    results = await spawn(main, 2, 2)
    assert results[1] == ((1, 4, 0, 1, 0), (True, False, None, 3), (0, None))
    assert results[2] == ((2, 4, 1, 0, 0), (False, True, 0, None), (1, 0))


async def test_order_holds_per_tag_and_a_cancelled_recv_loses_nothing():
    async def main(group):
        if group.is_first:
            await group.recv(1)
            for i in range(6):
                await group.send(np.full(100_000 if i % 3 == 0 else 1, i), 1, tag=i % 2)
            return None
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(group.recv(0, tag=1), 0.01)
        await group.send("go", 0)
        await group.send("to myself", 1)
        got = await asyncio.gather(*(group.recv(0, tag) for tag in (1, 1, 1, 0, 0, 0)))
        return [int(x[0]) for x in got], await group.recv(1)

    assert (await spawn(main, 2))[1] == ([1, 3, 5, 0, 2, 4], "to myself")


@pytest.mark.full
async def test_a_sender_runs_only_so_far_ahead(signal_named):
    blocked, sent = signal_named("blocked"), []

    async def main(group):
        if group.is_last:
            blocked.wait()
            return len(sent), [(await group.recv(0))[0] for _ in range(20)]
        for i in range(20):
            send = asyncio.ensure_future(group.send(np.full(WINDOW // 8, i, np.uint8), 1))
            if not (await asyncio.wait([send], timeout=3))[0]:
                blocked.set()
            await send
            sent.append(i)
        return None

    assert (await spawn(main, 2))[1] == (8, list(range(20)))


async def test_ranks_that_all_send_far_ahead_do_not_deadlock():
    async def main(group):
        after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
        for i in range(1500):
            await group.send(i, after)
        await group.send("last", after, tag=1)
        return [await group.recv(before, 1), *[await group.recv(before) for _ in range(1500)]]

    assert await spawn(main, 3) == [["last", *range(1500)]] * 3


async def test_a_failure_ends_the_ranks_that_wait():
    async def main(group):
        if group.rank == 1:
            raise LookupError("rank one gives up")
        await group.recv(1)

    with pytest.raises(pa.StageError, match="rank one gives up") as raised:
        await spawn(main, 3)
    assert (raised.value.rank, raised.value.stage, raised.value.layer) == (1, 1, None)
    assert isinstance(raised.value.__cause__, LookupError)


async def test_a_rank_that_returns_fails_those_that_wait_for_it_but_its_messages_arrive():
    async def main(group):
        if group.rank == 0:
            return await group.send(np.ones(1 << 22), 1)
        for wait in (group.recv(0, tag=1), group.barrier()):
            with pytest.raises(pa.PipelineError, match="rank 0 has returned"):
                await wait
        return (await group.recv(0)).sum()

    assert await spawn(main, 2) == [None, 1 << 22]


async def test_a_rank_that_dies_fails_the_spawn():
    async def main(group):
        if group.is_last:
            os.kill(os.getpid(), signal.SIGKILL)
        await group.barrier()

    with pytest.raises(pa.StageLost, match=r"rank 1.*SIGKILL"):
        await pa.spawn(main, pa.Topology(stages=2))


async def test_ranks_that_wait_for_each_other_are_told():
    async def main(group):
        await (group.barrier() if group.is_first else group.recv(0, tag=5))

    words = r"deadlock: rank 0 waits for rank 1 in a collective; rank 1 .* in recv\(tag=5\)"
    with pytest.raises(pa.StageError, match=words):
        await spawn(main, 2)


async def test_bad_arguments_and_results_are_refused():
    async def main(group):
        for call, error in [
            (group.send(1, to=1), ValueError),
            (group.send(1, to=group.next), TypeError),
            (group.recv(0, tag=1.5), TypeError),
        ]:
            with pytest.raises(error):
                await call
        return np.array([object()])

    with pytest.raises(pa.StageError, match="object array"):
        await spawn(main, 1)


async def test_an_exception_that_cannot_be_inspected_is_still_reported():
    class OddError(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    async def main(group):
        raise OddError

    with pytest.raises(pa.StageError, match=r"OddError|KeyError"):
        await spawn(main, 1)


async def test_a_deadlock_inside_agree_tells_what_was_raised():
    async def main(group):
        async with group.agree():
            if group.is_first:
                raise ValueError("nothing to send")
            await group.recv(0)

    with pytest.raises(pa.StageError, match="having raised ValueError: nothing to send"):
        await spawn(main, 2)
