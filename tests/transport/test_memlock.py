"""Transfers under the memlock limits that users have, against which Linux counts every send."""

import asyncio
import math
import resource

import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor.transport.pulls import sender, window
from tests.support import eventually, finished, python, script

KIB, MIB = 1 << 10, 1 << 20

JOB = """
import asyncio, resource, sys
import jax, jax.numpy as jnp, numpy as np, optax
import pipeactor as pa

STAGES, CALLS = map(int, sys.argv[2:])

async def chain():
    layers = [pa.Layer(lambda p, x: x * p, np.float32(2))] * STAGES
    async with pa.Pipeline(layers, stages=STAGES) as pipe:
        index = 0
        async for y in pipe.map(np.full(8 << 20, i, np.float32) for i in range(CALLS)):
            assert (np.asarray(y) == 2**STAGES * index).all()
            index += 1
        assert index == CALLS

async def train():
    x = np.linspace(0, 1, 4 << 21, dtype=np.float32).reshape(4, -1)
    layers = [pa.Layer(lambda p, x: x * p, np.float32(1))] * 4
    options = {"stages": 4, "microbatches": 4}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.5), **options) as trainer:
        np.testing.assert_allclose((await trainer.step(x, None)).loss, 0.5, rtol=1e-4)
        np.testing.assert_allclose(await trainer.params(), [0.75] * 4, rtol=1e-4)

async def ring(group):
    array = jnp.arange(8 << 20) + group.rank
    for _ in range(30):
        await group.send(array, (group.rank + 1) % 3)
        array = await group.recv((group.rank - 1) % 3)
    return bool((array == jnp.arange(8 << 20) + group.rank).all())

async def main():
    await chain()
    if STAGES > 2:
        await train()
        assert await pa.spawn(ring, pa.Topology(3)) == [True] * 3

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (int(sys.argv[1]),) * 2)
    asyncio.run(main())
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("stages", "calls"), [(2, 6), pytest.param(4, 16, marks=pytest.mark.full)])
@pytest.mark.full
async def test_two_jobs_at_once_move_large_arrays_at_8_mib_and_at_64_kib(tmp_path, stages, calls):
    path, (_, hard) = script(tmp_path, JOB), resource.getrlimit(resource.RLIMIT_MEMLOCK)

    async def run(limit):
        with python(path, limit, stages, calls) as process:
            return await finished(process, 280)

    for status, _, errors in await asyncio.gather(run(hard), run(min(hard, 64 * KIB))):
        assert (status, errors) == (0, "")


@pytest.fixture
def others_have_locked_all_but(monkeypatch):
    """Senders count on 8 MiB, and the kernel allows them less."""
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    monkeypatch.setattr(window, "memlock_limit", lambda: 8 * MIB)
    yield lambda size: resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, limits[1]))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


async def exchange(a, b, sizes):
    b.messages.clear()
    for index, size in enumerate(sizes):
        a.send(1, jnp.arange(size // 4) + index)
    await eventually(lambda: b.losses or len(b.messages) == len(sizes))
    assert (a.losses, b.losses) == ([], [])
    for index, (size, array) in enumerate(zip(sizes, b.trees(), strict=True)):
        np.testing.assert_array_equal(array, np.arange(size // 4) + index)
    await eventually(lambda: not a.channel.bulk.pinned_bytes)


@pytest.mark.quick
@pytest.mark.parametrize(
    "sizes",
    [[300 * KIB], [8 * MIB, 4, 300 * KIB, 2 * MIB]],
    ids=["only the last send fails", "others wait behind it"],
)
@pytest.mark.parametrize("fast", [False, True], ids=["copied", "in place on 4 connections"])
async def test_a_failed_send_loses_no_rank_and_no_byte(
    ends, others_have_locked_all_but, monkeypatch, sizes, fast
):
    a, b = ends
    if fast:
        monkeypatch.setattr(window, "memlock_limit", lambda: math.inf)
        monkeypatch.setattr(window, "link_mbits", lambda host: 100_000)
    others_have_locked_all_but(0)
    await exchange(a, b, sizes)
    assert b.channel.bulk.pulled_bytes == 0


async def test_pulls_come_back_once_there_is_room(ends, others_have_locked_all_but, monkeypatch):
    a, b = ends
    others_have_locked_all_but(0)
    for _ in range(6):
        await exchange(a, b, [MIB])
    others_have_locked_all_but(resource.getrlimit(resource.RLIMIT_MEMLOCK)[1])
    await exchange(a, b, [MIB])
    assert b.channel.bulk.pulled_bytes == 0, "no window is small enough, so none is tried yet"
    monkeypatch.setattr(sender, "_CALM_SECONDS", 0)
    await exchange(a, b, [MIB] * 8)  # each goes to a larger window, while the last is still pulled
    assert b.channel.bulk.pulled_bytes > 0


async def test_several_connections_carry_one_pull(ends, monkeypatch):
    monkeypatch.setattr(window, "memlock_limit", lambda: 8 * MIB)
    monkeypatch.setattr(window, "choose", lambda *_: window.Window(4, 8, 64 * KIB, False))
    await exchange(*ends, [8 * MIB, MIB])
    assert ends[1].channel.bulk.pulled_bytes == 9 * MIB


@pytest.mark.quick
@pytest.mark.parametrize("mbits", [0, 10_000, 100_000, 400_000])
@pytest.mark.parametrize("limit", [64 * KIB, MIB, 8 * MIB, 64 * MIB, math.inf])
def test_a_window_grows_with_the_link_and_stays_within_the_limit(limit, mbits):
    found = window.choose(limit, mbits, on_cpu=True)
    assert found.chunks * found.chunk_bytes <= limit / 4
    assert found.in_place == (limit >= found.connections * 32 * MIB)
    if limit == math.inf:
        assert found.connections == {100_000: 4, 400_000: 16}.get(mbits, 1)
        assert found.chunks * found.chunk_bytes * 8 >= mbits * 1000  # a round trip of 1 ms


def test_the_soft_limit_is_raised_to_the_hard_one():
    _, hard = limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard))
    try:
        assert window.memlock_limit() == hard == resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
