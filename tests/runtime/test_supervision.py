"""Stages and callers that die, freeze or are merely busy."""

import asyncio
import ctypes
import logging
import os
import signal
import sys
import threading
import time
import types

import numpy as np
import psutil
import pytest

import pipeactor as pa
from tests.support import eventually, finished, is_running, python, script

PASS = pa.Layer(lambda p, x: x, jit=False)


def held_until(entered, go=None):
    def hold(_, x):
        entered.set()
        go.wait() if go else threading.Event().wait()
        return x

    return pa.Layer(hold, jit=False)


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: os._exit(7), "exit code 7"),
        (lambda: ctypes.string_at(0), "SIGSEGV"),
    ],
)
async def test_a_layer_that_ends_its_process_is_reported_with_its_last_words(end, words):
    def last(_, x):
        print("about to go", file=sys.stderr)
        end()

    async with pa.Pipeline([pa.Layer(last, jit=False)]) as pipe:
        for _ in range(2):
            with pytest.raises(pa.StageLost, match=rf"(?s){words}.*about to go"):
                await pipe(1)


@pytest.mark.parametrize(("blow", "seconds"), [(signal.SIGKILL, 2), (signal.SIGSTOP, 1 + 2)])
async def test_a_dead_or_frozen_stage_fails_every_waiting_call(blow, seconds, signal_named):
    entered = signal_named("entered")
    pipe = pa.Pipeline([PASS, held_until(entered)], stages=2, heartbeat_timeout=1, max_in_flight=3)
    async with pipe:
        calls = [asyncio.create_task(pipe(np.ones(1 << 18))) for _ in range(6)]
        await eventually(entered.is_set)
        os.kill(pipe.workers[1].pid, blow)
        async with asyncio.timeout(seconds):
            errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {(type(e), e.rank, e.stage) for e in errors} == {(pa.StageLost, 1, 1)}
        assert ("SIGKILL" if blow == signal.SIGKILL else "frozen") in str(errors[0])
        with pytest.raises(pa.StageLost):
            await pipe.params()
        async with asyncio.timeout(5):
            await pipe.aclose()


@pytest.mark.full
async def test_a_busy_stage_or_caller_is_not_lost():
    def hold_the_gil(_, x):
        ctypes.PyDLL(None).usleep(x[0])
        return x

    # Each stage holds it while bulk is on its way from it or to it.
    layers = [pa.Layer(hold_the_gil, jit=False)] * 2 + [pa.Layer(lambda p, x: x[1].sum())]
    async with pa.Pipeline(layers, stages=[1, 2], heartbeat_timeout=0.7) as pipe:
        bulk = np.ones(1 << 20)
        assert await asyncio.gather(*(pipe((t, bulk)) for t in (0, 2_500_000, 0))) == [1 << 20] * 3
        time.sleep(2.5)  # the case itself: a loop that is blocked for three heartbeat timeouts
        assert await pipe((0, bulk)) == 1 << 20


@pytest.mark.full
async def test_closing_fails_the_calls_in_flight_even_if_a_stage_holds_the_gil(signal_named):
    entered = signal_named("entered")
    layer = pa.Layer(lambda p, x: (entered.set(), ctypes.PyDLL(None).sleep(100)), jit=False)
    async with pa.Pipeline([layer], max_in_flight=2) as pipe:
        calls = asyncio.gather(*(pipe(i) for i in range(4)), return_exceptions=True)
        await eventually(entered.is_set)
        async with asyncio.timeout(5):
            await asyncio.gather(pipe.aclose(), pipe.aclose())
            assert {type(error) for error in await calls} == {pa.PipelineClosed}
        assert not is_running(pipe.workers[0].pid)


@pytest.mark.parametrize("moment", ["before any process", "once there is a process"])
async def test_closing_during_the_launch_fails_the_start_and_leaves_nothing(moment):
    me = psutil.Process()
    before = set(me.children())
    pipe = pa.Pipeline([PASS, PASS], stages=2)
    starting = asyncio.create_task(pipe.start())
    await asyncio.sleep(0)  # it runs up to its first wait
    if moment == "once there is a process":
        await eventually(lambda: set(me.children()) - before)
    async with asyncio.timeout(5):
        await pipe.aclose()
        with pytest.raises(pa.PipelineClosed):
            await starting
    assert set(me.children()) <= before


async def test_a_start_that_fails_says_why_and_leaves_nothing(monkeypatch):
    def broken(key):
        raise FileNotFoundError("no weights here")

    with pytest.raises(pa.StageError, match=r"(?s)init of layer 1.*in broken") as raised:
        await pa.Pipeline([PASS, pa.Layer(len, init=broken)], stages=2).start()
    assert (raised.value.rank, raised.value.layer) == (1, 1)

    module = types.ModuleType("only_in_the_caller")
    exec("def fn(p, x): return x", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(pa.StageError, match="No module named 'only_in_the_caller'"):
        await pa.Pipeline([pa.Layer(module.fn)]).start()

    with pytest.raises(TypeError, match=r"layer 1 \(locked\) cannot be pickled"):
        await pa.Pipeline([PASS, pa.Layer(len, threading.Lock(), name="locked")], stages=1).start()

    with pytest.raises(pa.StageLost, match="PYTHONHASHSEED"):
        await pa.Pipeline([PASS], launcher=pa.Local(env={"PYTHONHASHSEED": "wrong"})).start()


async def test_prints_and_logs_reach_the_user_with_the_rank_in_front(capfd):
    def talk(_, x):
        print("hello", x)
        logging.getLogger("model").warning("careful")
        os.write(1, b"from C \xff, with no newline")
        return os.posix_spawnp("sleep", ["sleep", "100"], os.environ)

    async with pa.Pipeline([PASS, pa.Layer(talk, jit=False)], stages=2) as pipe:
        child = await pipe("world")
    await eventually(lambda: not is_running(child), 5)
    out, err = capfd.readouterr()
    assert out == "[rank 1] hello world\n[rank 1] from C \ufffd, with no newline\n"
    assert err == "[rank 1] careful\n"


CALLER = """
    import asyncio, ctypes, signal, sys, threading, time
    import pipeactor as pa

    def act(_, command):
        if command == "spin":
            print("spinning")
            ctypes.PyDLL(None).sleep(100)
        return command

    async def main():
        pipe = await pa.Pipeline([pa.Layer(act, jit=False)], heartbeat_timeout=0.7).start()
        print(pipe.workers[0].pid, flush=True)
        while command := input():
            print(await pipe(command), flush=True)

    def interrupt_this_thread():
        if sys.stdin.readline():
            time.sleep(1)  # the case itself: a loop that has long been idle
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    async def tidy_main():
        if sys.argv[2:]:
            threading.Thread(target=interrupt_this_thread).start()
        async with pa.Pipeline([pa.Layer(act, jit=False)]) as pipe:
            print(pipe.workers[0].pid, flush=True)
            await pipe("spin")

    asyncio.run(tidy_main() if sys.argv[1:] else main())
"""


def caller(folder, *args):
    return python(script(folder, CALLER), *args, stdin=-1, bufsize=1, start_new_session=True)


@pytest.mark.full
async def test_a_suspended_caller_goes_on_and_one_that_forgets_to_close_leaves_nothing(tmp_path):
    with caller(tmp_path) as process:
        stage = int(process.stdout.readline())
        os.killpg(process.pid, signal.SIGSTOP)
        await asyncio.sleep(2.5)  # the case itself: three heartbeat timeouts
        os.killpg(process.pid, signal.SIGCONT)
        process.stdin.write("still there\n\n")
        assert (await finished(process))[:2] == (0, "still there\n")
        await eventually(lambda: not is_running(stage), 5)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.full
async def test_no_stage_outlives_its_caller_even_while_it_holds_the_gil(blow, tmp_path):
    with caller(tmp_path, "tidy") as process:
        stage = int(process.stdout.readline())
        assert process.stdout.readline() == "[rank 0] spinning\n"
        os.killpg(process.pid, blow)  # a terminal signals the whole foreground group
        await eventually(lambda: not is_running(stage), 5)
        _, _, err = await finished(process)
    if blow == signal.SIGINT:
        assert err.splitlines()[-1] == "KeyboardInterrupt"
        assert "[rank" not in err


@pytest.mark.full
async def test_ctrl_c_is_noticed_when_it_does_not_wake_the_loop(tmp_path):
    with caller(tmp_path, "tidy", "by a thread") as process:
        stage = int(process.stdout.readline())
        assert process.stdout.readline() == "[rank 0] spinning\n"
        process.stdin.write("now\n")
        await eventually(lambda: not is_running(stage), 1 + 5)
        _, _, err = await finished(process)
    assert err.splitlines()[-1] == "KeyboardInterrupt"
