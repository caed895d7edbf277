import asyncio
import contextlib
import itertools
import threading

import numpy as np
import pytest

import pipeactor as pa
from tests.support import eventually


@pytest.fixture
async def pipe():
    layers = [pa.Layer(lambda p, x: x + 1), pa.Layer(lambda p, x: x * 2)]
    async with pa.Pipeline(layers, stages=2, launcher=pa.InProcess(), max_in_flight=4) as pipe:
        yield pipe


async def test_results_come_in_order_although_the_item_is_overwritten(pipe):
    def items():
        buffer = np.empty(100_000, np.float32)
        for i in range(20):
            buffer[:] = i
            yield buffer

    assert [set(y[::999]) async for y in pipe.map(items())] == [{2 * i + 2} for i in range(20)]
    assert [y async for y in pipe.map([])] == []


async def test_an_async_iterable_may_wait_for_earlier_results(pipe):
    inputs = asyncio.Queue()

    async def items():
        while (x := await inputs.get()) < 30:
            yield x

    inputs.put_nowait(0)
    seen = []
    async for y in pipe.map(items()):
        seen.append(int(y))
        inputs.put_nowait(seen[-1])
    assert seen == [2, 6, 14, 30]


async def test_an_endless_iterable_is_read_lazily_and_may_be_left(pipe):
    tasks, counter = asyncio.all_tasks(), itertools.count()
    async for y in pipe.map(counter):
        if y == 6:
            break
    await eventually(lambda: asyncio.all_tasks() == tasks)
    assert next(counter) <= 3 + 4
    assert await pipe(1) == 4


async def test_the_iterables_error_comes_after_the_earlier_results(pipe):
    def items():
        yield from (1, 2)
        raise OSError("the disk is gone")

    seen = []
    with pytest.raises(OSError, match="disk is gone"):
        async for y in pipe.map(items()):
            seen.append(y)
    assert seen == [4, 6]


async def test_closing_ends_a_map_that_waits_for_its_iterable(pipe):
    async def items():
        yield 1
        await asyncio.Event().wait()

    async with contextlib.aclosing(pipe.map(items())) as results:
        assert await anext(results) == 4
        await pipe.aclose()
        with pytest.raises(pa.PipelineClosed):
            await anext(results)


async def test_max_in_flight_counts_cancelled_requests_until_they_are_out():
    entered, go = [], threading.Event()
    layers = [
        pa.Layer(lambda p, x: entered.append(x) or x, jit=False),
        pa.Layer(lambda p, x: go.wait(60) and x, jit=False),
    ]
    async with pa.Pipeline(layers, stages=2, launcher=pa.InProcess(), max_in_flight=2) as pipe:
        calls = [asyncio.create_task(pipe(i)) for i in range(6)]
        await eventually(lambda: len(entered) == 2)
        for call in calls[:3]:
            call.cancel()
        for _ in range(3):
            await pipe.stats()
        assert entered == [0, 1]
        go.set()
        assert await asyncio.gather(*calls[3:]) == [3, 4, 5]
        assert entered == [0, 1, 3, 4, 5]
