import asyncio
import ctypes
import logging

import jax
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.runtime.caller import deadlines
from tests.support import eventually, reserved_port

X = np.ones((4, 2), np.float32)


def identity(params, x):
    return x


def plain(fn=identity):
    return pa.Layer(fn, jit=False)


def line_about(rank, error):
    (line,) = [line for line in str(error).splitlines() if line.startswith(f"  rank {rank} ")]
    return line


async def test_a_timeout_names_the_stage_that_holds_the_call_and_gives_its_stack(signal_named):
    release = signal_named("release")

    def dawdle(params, x):
        release.wait()
        return x

    layers = [plain(), plain(dawdle), plain()]
    async with pa.Pipeline(layers, stages=3, launcher=pa.InProcess(), timeout=1) as pipe:
        # Most of these never get past the door, and are held up by the same stage.
        errors = await asyncio.gather(*(pipe(i) for i in range(100)), return_exceptions=True)
        release.set()
    assert {(type(e), e.rank, e.stage) for e in errors} == {(pa.StageTimeout, 1, 1)}
    assert "running call 0" in line_about(1, errors[0])
    assert "idle" in line_about(0, errors[0])
    assert "idle" in line_about(2, errors[0])
    assert "in dawdle\n    release.wait()" in str(errors[0])


async def test_each_call_blames_the_stage_that_it_is_stuck_at(signal_named):
    release = signal_named("release")

    def stuck_on(value):
        return plain(lambda params, x: release.wait() if x == value else x)

    layers = [stuck_on("early"), stuck_on("late")]
    async with pa.Pipeline(layers, stages=2, launcher=pa.InProcess(), timeout=1) as pipe:
        calls = [pipe("late"), pipe("behind late"), pipe("early"), pipe("behind early")]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        release.set()
    assert [error.rank for error in errors] == [1, 1, 0, 0]


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.sample("True")
async def test_a_step_blames_the_rank_that_the_others_wait_for(given, signal_named):
    x = pa.Microbatches([X, X[:1]]) if given else X
    whose = "microbatch 0" if given else "the whole batch"
    release = signal_named("release")

    def dawdle_while_tracing(w, x):
        release.wait()
        return x * w

    layers = [pa.Layer(lambda w, x: x * w, np.ones(2, np.float32)) for _ in range(3)]
    layers[1] = pa.Layer(dawdle_while_tracing, np.ones(2, np.float32))
    options = {"stages": 3, "microbatches": 2, "launcher": pa.InProcess(), "timeout": 3}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.1), **options) as trainer:
        with pytest.raises(pa.StageTimeout) as caught:
            await trainer.step(x, None)
        release.set()
    assert caught.value.rank == 1
    first = "is idle" if given else f"waiting for the gradients of {whose} from rank 1"
    assert first in line_about(0, caught.value)
    assert ("planning the first step" if given else "tracing") in line_about(1, caught.value)
    assert f"waiting for the activations of {whose} from rank 1" in line_about(2, caught.value)
    assert "dawdle_while_tracing" in str(caught.value)


@pytest.mark.full
async def test_a_rank_that_holds_the_gil_is_blamed():
    def hog(params, x):
        ctypes.PyDLL(None).sleep(30)

    async with pa.Pipeline([plain(), plain(hog)], stages=2, timeout=1) as pipe:
        with pytest.raises(pa.StageTimeout) as caught:
            await pipe(0)
    assert caught.value.rank == 1
    assert "holds the GIL" in line_about(1, caught.value)
    assert f"--pid {pipe.workers[1].pid}" in str(caught.value)


async def test_a_slow_start_logs_and_then_names_the_missing_ranks(monkeypatch, caplog):
    monkeypatch.setattr(deadlines, "_SLOW_START_SECONDS", 0.05)
    with reserved_port() as port, pytest.raises(pa.StageTimeout, match=r"ranks \[0, 1\]") as caught:
        launcher = pa.External(f"127.0.0.1:{port}")
        await pa.Pipeline([plain()] * 2, stages=2, launcher=launcher, start_timeout=0.5).start()
    assert caught.value.rank == 0
    assert "still starting: ranks [0, 1] have not joined" in caplog.text


async def test_a_slow_start_logs_who_is_compiling(monkeypatch, caplog, signal_named):
    monkeypatch.setattr(deadlines, "_SLOW_START_SECONDS", 0.05)
    release = signal_named("release")
    layers = [pa.Layer(identity), pa.Layer(lambda params, x: release.wait() or x)]
    pipe = pa.Pipeline(layers, stages=[1, 1], launcher=pa.InProcess(), example=X)
    start = asyncio.ensure_future(pipe.start())
    try:
        await eventually(
            lambda: any("rank 1" in line and "(compiling)" in line for line in caplog.messages), 20
        )
    finally:
        release.set()
        await (await start).aclose()


@pytest.mark.full
async def test_a_start_timeout_gives_the_stack_of_a_slow_init(signal_named):
    release = signal_named("release")

    def slow_init(key):
        release.wait(3)

    layers = [plain(), pa.Layer(identity, init=slow_init)]
    with pytest.raises(pa.StageTimeout, match="in slow_init") as caught:
        await pa.Pipeline(layers, stages=2, launcher=pa.InProcess(), start_timeout=1.5).start()
    assert caught.value.rank == 1
    assert "loading its layers" in line_about(1, caught.value)


async def test_a_stage_that_keeps_compiling_warns_once(caplog):
    def warnings():
        return [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]

    layer = pa.Layer(lambda params, x: jax.lax.neg(x), name="negate")
    async with pa.Pipeline([layer], launcher=pa.InProcess()) as pipe:
        for length in [1, 2, 3] * 6:
            await pipe(np.ones(length))
        assert not warnings()
        for length in range(4, 16):
            await pipe(np.ones(length))
    (warning,) = warnings()
    assert "negate" in warning
    assert "Pad inputs" in warning
