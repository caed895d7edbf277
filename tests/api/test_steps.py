"""`Trainer.steps`. The model is one number, and each step moves it by its batch's mean."""

import asyncio
import contextlib

import numpy as np
import optax
import pytest

import pipeactor as pa


def batch(value):
    return np.full(2, value, np.float32), None


@pytest.fixture
async def trainer():
    layers = [pa.Layer(lambda w, x: w * x, np.float32(0))]
    options = {"stages": 1, "microbatches": 1, "launcher": pa.InProcess()}
    async with pa.Trainer(layers, lambda y, _: -y.mean(), optax.sgd(1.0), **options) as trainer:
        yield trainer


async def test_each_result_comes_while_the_next_step_runs(trainer):
    buffer, read = np.zeros(2, np.float32), []

    def batches():
        for value in (1, 2, 4):
            buffer[:] = value  # a loader that reuses its buffer
            read.append(value)
            yield buffer, None

    seen = [
        (r.step, r.loss, len(read), *await trainer.params()) async for r in trainer.steps(batches())
    ]
    assert seen == [(1, 0, 2, 3), (2, -2, 3, 7), (3, -12, 3, 7)]
    assert [r async for r in trainer.steps([])] == []


async def test_an_async_source_may_wait_for_each_result(trainer):
    losses = asyncio.Queue()

    async def batches():
        yield batch(1)
        for _ in range(2):
            yield batch(2 - await losses.get())

    async for result in trainer.steps(batches()):
        losses.put_nowait(result.loss)
    assert await trainer.params() == [1 + 2 + 4]


async def test_an_error_follows_the_earlier_results_and_no_step_follows_it(trainer):
    def broken():
        yield batch(1)
        raise OSError("no more data")

    text = (np.array(["a", "b"]), None)
    for batches, error, message in [
        (broken(), OSError, "no more data"),
        ([batch(1), text, batch(100)], pa.StageError, "layer 0"),
        ([batch(1), np.ones(2), batch(100)], TypeError, "as tuples"),
    ]:
        before, steps = trainer.step_count, []
        with pytest.raises(error, match=message):
            async for result in trainer.steps(batches):
                steps.append(result.step)
        assert steps == [before + 1]
        assert await trainer.params() == [before + 1]
    with pytest.raises(TypeError, match="batches must be an iterable"):
        trainer.steps(3)


async def test_leaving_the_loop_cancels_the_step_that_is_running(trainer):
    async with contextlib.aclosing(trainer.steps([batch(1)] * 10)) as results:
        await anext(results)
    count = trainer.step_count
    assert count in (1, 2)
    assert await trainer.params() == [count]
    assert (await trainer.step(*batch(1))).step == count + 1
