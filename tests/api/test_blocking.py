"""`pa.blocking`: what the layer adds. The async API's own tests cover the rest."""

import gc
import inspect
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.support import finished, is_running, python, script

ONES = np.ones(2, np.float32)


def running_sum(_, x, *, state):
    return state + x, state + x


def pipeline(*layers, **options):
    layers = layers or [pa.Layer(lambda _, x: 2 * x, jit=False)]
    return pa.blocking.Pipeline(layers, stages=len(layers), launcher=pa.InProcess(), **options)


def counter(before=lambda _, x: x):
    """Each step moves its one parameter by the mean of the batch."""
    layers = [pa.Layer(before, jit=False), pa.Layer(lambda w, x: w * x, np.float32(0))]
    options = {"stages": 2, "microbatches": 1, "launcher": pa.InProcess()}
    return pa.blocking.Trainer(layers, lambda y, _: -y.mean(), optax.sgd(1.0), **options)


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize("name", ["Pipeline", "Trainer"])
def test_it_has_every_method_of_the_async_class_with_the_same_arguments(name):
    ours, twin = getattr(pa.blocking, name), getattr(pa, name)
    public = {n for n in dir(twin) if not n.startswith("_")} - {"aclose"}
    assert {n for n in dir(ours) if not n.startswith("_")} == public | {"close"}
    for method in ["__init__", "__call__", *public]:
        if callable(getattr(twin, method)):
            mine, theirs = (inspect.signature(getattr(c, method)).parameters for c in (ours, twin))
            assert list(mine) == list(theirs), method


async def test_calls_map_and_sequences_work_beside_a_running_loop():
    layers = [pa.Layer(lambda _, x: 2 * x, jit=False), pa.Layer(running_sum, state=0, jit=False)]
    with pipeline(*layers) as pipe:
        assert pipe(1) == 2
        assert list(pipe.map(range(20))) == list(range(0, 40, 2))
        with pipe.sequence() as seq:
            assert [seq(1) for _ in range(3)] == [2, 4, 6]
        with pytest.raises(pa.PipelineClosed):
            seq(1)
        assert [rank.sequences for rank in pipe.stats()] == [0, 0]
        assert [worker.stage for worker in pipe.workers] == [0, 1]
        with pytest.raises(pa.StageError, match="NoneType") as caught:
            pipe(None)
        assert isinstance(caught.value.__cause__, TypeError)


def test_the_methods_of_a_trainer(tmp_path):
    with counter() as trainer:
        assert trainer.step(3 * ONES, None).step == 1
        assert trainer.evaluate(ONES, None) == -3
        assert trainer.value_and_grad(ONES, None) == (-3, [None, -1])
        trainer.save(tmp_path / "saved", extra="here")

        def batches():
            for _ in range(2):
                yield trainer(ONES) * 0 + 1, None  # a source may call the trainer

        with pytest.raises(KeyboardInterrupt), trainer.trace(tmp_path / "trace.json"):
            seen = [(result.step, trainer.params()[1]) for result in trainer.steps(batches())]
            raise KeyboardInterrupt
        assert seen == [(2, 5), (3, 5)]
        assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        assert (trainer.restore(tmp_path / "saved"), trainer.step_count) == ("here", 1)


def test_map_reads_ahead_in_the_callers_thread_and_passes_its_error_on():
    buffer, readers = np.zeros(1), []

    def items():
        for value in range(12):
            buffer[:] = value
            readers.append(threading.current_thread())
            yield buffer
        raise OSError("no more data")

    with pipeline(max_in_flight=3) as pipe:
        results, ahead = [], []
        with pytest.raises(OSError, match="no more data"):
            for y in pipe.map(items()):
                results.append(y.item())
                ahead.append(len(readers) - len(results))
        with pytest.raises(TypeError, match="must be an iterable"):
            pipe.map(3)
    assert results == list(range(0, 24, 2))
    assert set(readers) == {threading.current_thread()}
    assert 1 <= max(ahead) <= 3


def test_threads_have_calls_in_the_pipeline_at_the_same_time():
    both = threading.Barrier(2, timeout=60)

    def first(_, x):
        if x == 1:
            both.wait()
        return x

    def second(_, x):
        if x == 0:
            entered.set()
            both.wait()
        return -x

    entered = threading.Event()
    with pipeline(pa.Layer(first, jit=False), pa.Layer(second, jit=False)) as pipe:
        with ThreadPoolExecutor(4) as threads:
            held = threads.submit(pipe, 0)
            assert entered.wait(60)
            assert list(threads.map(pipe, range(1, 50))) == list(range(-1, -50, -1))
            assert held.result() == 0


def test_the_starting_threads_jax_settings_reach_the_stages():
    with jax.enable_x64(True):
        pipe = pipeline(pa.Layer(lambda _, x: x / 3)).start()
    try:
        assert pipe(np.float64(1)).dtype == np.float64
    finally:
        pipe.close()


@pytest.mark.parametrize("call", ["step", "steps"])
def test_ctrl_c_cancels_a_step_and_the_trainer_goes_on(call):
    release = threading.Event()

    def interrupt(_, x):
        if x[0] == 100:
            ctrl_c()
            release.wait(60)
        return x

    with counter(interrupt) as trainer:
        with pytest.raises(KeyboardInterrupt):
            if call == "step":
                trainer.step(100 * ONES, None)
            else:
                list(trainer.steps([(100 * ONES, None)] * 3))
        release.set()
        assert trainer.step(ONES, None).step == 1
        assert trainer.params() == [None, 1]


def test_ctrl_c_during_the_start_leaves_nothing():
    pipe = pipeline(pa.Layer(lambda _, x: x, init=lambda _: ctrl_c(), jit=False))
    with pytest.raises(KeyboardInterrupt):
        pipe.start()
    assert "pipeactor-loop" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(pa.PipelineClosed):
        pipe(1)


def test_it_works_only_between_start_and_close():
    pipe = pipeline()
    with pytest.raises(pa.PipelineClosed, match="has not started"):
        pipe(1)
    with pipe:
        with pytest.raises(pa.PipelineError, match="already been started"):
            pipe.start()
        results = pipe.map(range(100))
        assert next(results) == 0
    for use in (lambda: pipe(1), lambda: list(results), pipe.start):
        with pytest.raises(pa.PipelineClosed, match="closed"):
            use()
    pipe.close()
    unused = pipeline()
    unused.close()
    with pytest.raises(pa.PipelineClosed, match="closed"):
        unused.start()


def test_closing_fails_another_threads_call():
    entered, release = threading.Event(), threading.Event()
    pipe = pipeline(pa.Layer(lambda _, x: entered.set() or release.wait(60), jit=False)).start()
    with ThreadPoolExecutor(2) as threads:
        call = threads.submit(pipe, 1)
        assert entered.wait(60)
        closing = threads.submit(pipe.close)
        assert isinstance(call.exception(), pa.PipelineClosed)
        release.set()
        closing.result()


def test_a_dropped_pipeline_closes_but_not_while_it_is_iterated():
    results = pipeline().start().map(range(3))
    gc.collect()
    (loop,) = [thread for thread in threading.enumerate() if thread.name == "pipeactor-loop"]
    assert list(results) == [0, 2, 4]
    loop.join(60)
    assert not loop.is_alive()


def test_spawn():
    async def main(group):
        return await group.all_reduce(group.rank + 1, "sum")

    assert pa.blocking.spawn(main, pa.Topology(stages=2), pa.InProcess()) == [3, 3]


async def test_a_script_that_never_closes_exits_cleanly(tmp_path):
    program = """
        import threading

        import pipeactor as pa
        from pipeactor.blocking import Pipeline

        pipe = Pipeline([pa.Layer(lambda _, x: x + 1, jit=False)], stages=1, restarts=1)
        starter = threading.Thread(target=pipe.start)  # the stage must outlive this thread
        starter.start()
        starter.join()
        results = pipe.map(range(100))
        print(next(results), pipe.workers[0].pid)
    """
    temporary = tmp_path / "t"
    temporary.mkdir()
    with python(script(tmp_path, program), env={"TMPDIR": str(temporary)}) as process:
        status, out, err = await finished(process)
    assert (status, err) == (0, "")
    result, pid = map(int, out.split())
    assert result == 1
    assert not is_running(pid)
    assert not list(temporary.iterdir())
