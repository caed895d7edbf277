import asyncio

import numpy as np

import pipeactor as pa
from tests.support import eventually


async def test_stats_answer_while_a_stage_computes_and_name_the_bottleneck(signal_named):
    entered, release = signal_named("entered"), signal_named("release")

    def slow(params, x):
        entered.set()
        release.wait()
        return x

    layers = [pa.Layer(lambda params, x: x, jit=False), pa.Layer(slow, jit=False)]
    async with pa.Pipeline(layers, stages=2, launcher=pa.InProcess()) as pipe:
        assert "none yet" in str(await pipe.stats())
        call = asyncio.ensure_future(pipe(0))
        await eventually(entered.is_set)
        before = await pipe.stats()
        while (during := await pipe.stats())[1].busy_s < before[1].busy_s + before[0].busy_s + 0.2:
            assert during[1].idle_s == before[1].idle_s
        release.set()
        await call
    assert during[0].idle_s > before[0].idle_s
    assert during.bottleneck.rank == 1
    heading, _, second, verdict = str(during).splitlines()
    assert heading.split()[:3] == ["rank", "stage", "layers"]
    assert second.split()[:4] == ["1", "1", "1", f"{during[1].busy_s:.3f}"]
    assert verdict.startswith("bottleneck: stage 1 (rank 1)")


async def test_stats_count_bytes_and_sequences():
    counter = pa.Layer(lambda params, x, state: (x, state + 1), state=np.int32(0))
    async with pa.Pipeline([counter] * 2, stages=2, launcher=pa.InProcess()) as pipe:
        async with pipe.sequence() as sequence:
            await sequence((np.ones(1 << 20, np.uint8), np.ones(100, np.uint8)))
            during = await pipe.stats()
        after = await pipe.stats()
    assert [(rank.bytes_pulled, rank.bytes_inline) for rank in during] == [(0, 0), (1 << 20, 100)]
    assert [rank.sequences for rank in during] == [1, 1]
    assert [(rank.sequences, rank.bytes_pinned) for rank in after] == [(0, 0), (0, 0)]
    assert all(rank.compile_s > 0 for rank in after)
