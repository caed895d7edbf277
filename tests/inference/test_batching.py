"""Calls and sequences that run together, against plain JAX on each alone."""

import asyncio
import contextlib
import gc
import json
import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import pipeactor as pa
from pipeactor.compute import memory
from pipeactor.inference import batch_programs
from pipeactor.plan.batching import Demand
from tests.support import assert_close, eventually

WIDTH, CAPACITY = 8, 600
W = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32) / 3
XS = np.random.default_rng(1).normal(size=(64, WIDTH)).astype(np.float32)


def attend(w, x, *, state):
    cache = state["cache"].at[state["length"]].set(x @ w)
    scores = jnp.where(jnp.arange(CAPACITY) <= state["length"], cache @ x, -jnp.inf)
    return jax.nn.softmax(scores) @ cache + x, {"cache": cache, "length": state["length"] + 1}


def empty():
    return {"cache": np.zeros((CAPACITY, WIDTH), np.float32), "length": np.int32(0)}


ATTENTION = [pa.Layer(attend, W, state=empty), pa.Layer(attend, W.T, state=empty)]


@jax.jit
def both(x, states):
    x, first = attend(W, x, state=states[0])
    x, second = attend(W.T, x, state=states[1])
    return x, [first, second]


def alone(xs):
    states, ys = [empty(), empty()], []
    for x in xs:
        y, states = both(x, states)
        ys.append(y)
    return ys


def in_process(layers, **options):
    return pa.Pipeline(layers, launcher=pa.InProcess(), **options)


async def until_batched(pipe, round, ranks=None, mean=2):
    """Repeat a round, which checks its own results, until one has run in batches."""
    async with asyncio.timeout(20):
        while True:
            before = await pipe.stats()
            await round()
            pairs = [(a, b) for a, b in zip(before, await pipe.stats(), strict=True)]
            pairs = pairs if ranks is None else [pairs[rank] for rank in ranks]
            if all(b.calls - a.calls >= mean * (b.programs - a.programs) > 0 for a, b in pairs):
                return


async def converse(pipe, xs):
    async with pipe.sequence() as seq:
        return [await seq(x) for x in xs]


async def test_each_call_has_its_own_mean_key_branch_and_nan():
    def centre(w, x, *, key):
        return (x - x.mean()) @ w + jax.random.normal(key, x.shape)

    def halve(_, x):
        def loop(x):
            return jax.lax.while_loop(lambda x: jnp.abs(x).max() > 0.1, lambda x: x / 2, x)

        return jax.lax.cond(x[0] > 0, loop, jnp.negative, x)

    xs = [*XS[:8], *[XS[8]] * 7, np.full(WIDTH, np.nan, np.float32)]
    keys = [jax.random.key(i) for i in range(16)]
    whole = jax.jit(lambda x, key: halve(None, centre(W, x, key=jax.random.fold_in(key, 0))))
    expected = list(map(whole, xs, keys))

    async def round():
        ys = await asyncio.gather(*(pipe(x, key=key) for x, key in zip(xs, keys, strict=True)))
        assert_close(ys[:15], expected[:15], atol=1e-5)
        assert np.isnan(ys[15]).all()

    async with in_process([pa.Layer(centre, W), pa.Layer(halve)], stages=2) as pipe:
        await until_batched(pipe, round)
        assert_close(await pipe(xs[3], key=keys[3]), expected[3], atol=1e-5)


async def test_sequences_join_and_leave_and_each_sees_only_its_own_state(tmp_path):
    inputs = [XS[i : i + 3 + i % 5] for i in range(14)]
    expected = list(map(alone, inputs))

    async def all_at_once(xs):
        async with pipe.sequence() as seq:
            return await asyncio.gather(*map(seq, xs))

    async def round():
        poisoned = converse(pipe, np.full((4, WIDTH), np.nan, np.float32))
        talks = [converse(pipe, xs) for xs in inputs[:-1]]
        _, *ys = await asyncio.gather(poisoned, *talks, all_at_once(inputs[-1]))
        assert_close(ys, expected, atol=1e-5)

    async with pa.Pipeline(ATTENTION, stages=2, max_batch=4) as pipe:
        await until_batched(pipe, round)
        async with pipe.trace(tmp_path / "trace.json"):
            await round()
        assert [rank.sequences for rank in await pipe.stats()] == [0, 0]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    passes = [e["args"] for e in events if e["ph"] == "X" and e["name"].startswith("forward")]
    assert len(passes) == 2 * (4 + sum(map(len, inputs)))
    assert 1 < max(each.get("batch", 1) for each in passes) <= 4


async def test_a_failed_cancelled_or_late_call_leaves_its_neighbours_right():
    reached, release = threading.Event(), threading.Event()

    def check(_, x):
        if x[0] == 100:
            raise ValueError("one bad call")
        if x[0] == 200:
            reached.set()
            assert release.wait(60)
        return x

    expected = alone(XS[:3])
    layers = [pa.Layer(check, jit=False), *ATTENTION]

    async def round():
        ys = await asyncio.gather(*(converse(pipe, XS[:3]) for _ in range(8)))
        assert_close(ys, [expected] * 8, atol=1e-5)

    async with in_process(layers, stages=[2, 1], max_batch=4) as pipe:
        await until_batched(pipe, round, mean=1.5)
        async with contextlib.AsyncExitStack() as stack:
            seqs = [await stack.enter_async_context(pipe.sequence()) for _ in range(8)]
            firsts = [np.full(WIDTH, 200, np.float32), np.full(WIDTH, 100, np.float32)]
            firsts += [XS[0]] * 6
            calls = [asyncio.create_task(seq(x)) for seq, x in zip(seqs, firsts, strict=True)]
            await eventually(reached.is_set)
            calls[2].cancel()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(calls[0], 0.01)
            release.set()
            with pytest.raises(pa.StageError, match="one bad call"):
                await calls[1]
            assert_close(await asyncio.gather(*calls[3:]), [expected[0]] * 5, atol=1e-5)
            for seq in seqs[:3]:
                with pytest.raises(pa.PipelineError, match="start a new sequence"):
                    await seq(XS[1])
            ys = await asyncio.gather(*(seq(XS[1]) for seq in seqs[3:]))
            assert_close(ys, [expected[1]] * 5, atol=1e-5)


async def test_a_check_or_an_effect_runs_call_by_call_beside_a_stage_that_batches():
    seen = []

    def positive(x):
        if x < 0:
            raise ValueError("negative")
        return x

    def checked(_, x):
        return jax.pure_callback(positive, jax.typeof(x), x)

    def noted(_, x):
        jax.debug.callback(lambda x: seen.append(float(x)), x, ordered=True)
        return x

    async def round():
        seen.clear()
        xs = np.float32([-1, *range(23)])
        first, *ys = await asyncio.gather(*map(pipe, xs), return_exceptions=True)
        assert isinstance(first, pa.StageError) and "negative" in str(first)
        assert ys == seen == list(range(0, 46, 2))

    layers = [pa.Layer(lambda _, x: 2 * x), pa.Layer(checked), pa.Layer(noted)]
    async with in_process(layers, stages=3) as pipe:
        await until_batched(pipe, round, ranks=[0], mean=1.5)
        assert all(rank.calls == rank.programs for rank in (await pipe.stats())[1:])


@pytest.mark.parametrize("wrap", [np.asarray, jax.device_put])
async def test_a_plain_layer_may_reuse_the_buffer_that_it_returns(wrap):
    memory = np.zeros(64, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:WIDTH]  # aligned, so that JAX shares it

    def reuse(_, x):
        buffer[:] = x
        return wrap(buffer)

    async def round():
        assert_close([y async for y in pipe.map(XS)], list(2 * XS))

    layers = [pa.Layer(reuse, jit=False), pa.Layer(lambda _, x: x, jit=False)]
    async with in_process([*layers, pa.Layer(lambda _, x: 2 * x)], stages=1, max_batch=4) as pipe:
        await until_batched(pipe, round, mean=1.1)


async def test_a_stage_of_several_devices_batches_too():
    async def round():
        ys = await asyncio.gather(*map(pipe, XS[:8]))
        assert_close(ys, list(np.tanh(np.tanh(XS[:8] @ W) @ W)), atol=1e-5)

    columns = jax.sharding.PartitionSpec(None, "model")
    layers = [pa.Layer(lambda w, x: jnp.tanh(x @ w), W, specs=columns)] * 2
    async with in_process(layers, stages=2, devices=2, max_batch=2) as pipe:
        # So small a batch may not pay here, but each stage gives it a trial.
        async with asyncio.timeout(60):
            while any(rank.calls == rank.programs for rank in await pipe.stats()):
                await round()


async def test_the_calls_of_one_sequence_count_once_towards_the_size_of_a_batch(monkeypatch):
    reports, report = [], Demand.report
    monkeypatch.setattr(Demand, "report", lambda self, n: reports.append(n) or report(self, n))
    async with in_process(ATTENTION, stages=2) as pipe, pipe.sequence() as seq:
        await asyncio.gather(*map(seq, XS[:6]), pipe(XS[0]), pipe(XS[1]))
    assert max(reports) == 3


async def test_max_batch_of_one_runs_every_call_alone():
    async with in_process(ATTENTION, stages=2, max_batch=1) as pipe:
        for _ in range(5):
            await asyncio.gather(*map(pipe, XS))
        assert [(rank.calls, rank.programs) for rank in await pipe.stats()] == [(320, 320)] * 2
    for name in ("max_batch", "max_sequences"):
        with pytest.raises(ValueError, match=name):
            pa.Pipeline(ATTENTION, **{name: 0})


@pytest.mark.full
async def test_a_batch_that_fails_after_taking_its_state_gives_the_real_cause(monkeypatch):
    def fail_once(results):
        monkeypatch.undo()
        raise MemoryError("the device is full")

    async def talk(xs):
        async with pipe.sequence() as seq:
            try:
                assert_close([await seq(x) for x in xs], alone(xs), atol=1e-5)
            except pa.StageError as error:
                errors.append(error)
                with pytest.raises(pa.PipelineError, match="start a new sequence"):
                    await seq(xs[0])

    monkeypatch.setattr(batch_programs, "awaited", fail_once)
    errors = []
    async with in_process(ATTENTION, stages=1) as pipe, asyncio.timeout(20):
        while not errors:
            await asyncio.gather(*(talk(XS[i : i + 4]) for i in range(8)))
        assert_close(await converse(pipe, XS[:3]), alone(XS[:3]), atol=1e-5)
    assert len(errors) > 1
    assert {repr(error.__cause__) for error in errors} == {"MemoryError('the device is full')"}


async def test_calls_go_on_while_a_size_compiles_and_after_it_has_failed(monkeypatch, caplog):
    compiling, release, compile = (
        threading.Event(),
        threading.Event(),
        batch_programs.CallKind.compile,
    )

    def slow(kind, size, shapes):
        compiling.set()
        assert release.wait(60)
        if size > 2:
            raise MemoryError("too large")
        return compile(kind, size, shapes)

    async def round():
        assert await asyncio.gather(*map(pipe, np.float32(range(16)))) == list(range(1, 17))

    monkeypatch.setattr(batch_programs.CallKind, "compile", slow)
    async with in_process([pa.Layer(lambda _, x: x + 1)]) as pipe:
        while not compiling.is_set():
            await round()
        await round()
        release.set()
        with caplog.at_level(logging.WARNING):
            await until_batched(pipe, round, mean=1.5)
    assert "calls at once: too large" in caplog.text


@pytest.mark.parametrize("lengths", [5, pytest.param(50, marks=pytest.mark.full)])
@pytest.mark.full
async def test_many_lengths_keep_a_bounded_number_of_programs(monkeypatch, lengths):
    def programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    async def round():
        xs = np.arange(4 * length, dtype=np.float32).reshape(4, length)
        assert await asyncio.gather(*map(pipe, xs)) == list(xs.sum(1))

    monkeypatch.setattr(batch_programs, "_PROGRAMS_KEPT", 2)
    async with in_process([pa.Layer(lambda _, x: x.sum())], max_batch=2) as pipe:
        before = programs()
        for length in range(1, lengths + 1):  # noqa: B007
            await until_batched(pipe, round, mean=1.3)
        assert programs() - before <= lengths + 2


async def test_past_the_limits_a_sequence_waits_or_is_refused(monkeypatch):
    async with in_process(ATTENTION, stages=1, max_sequences=1, timeout=30) as pipe:
        async with pipe.sequence() as seq:
            gives_up, waits = (asyncio.create_task(converse(pipe, XS[:2])) for _ in range(2))
            await seq(XS[5])
            assert not waits.done()
            gives_up.cancel()
        assert_close(await waits, alone(XS[:2]), atol=1e-5)
        async with pipe.sequence():
            waits = asyncio.create_task(converse(pipe, XS[:2]))
            await pipe(XS[0])
            await pipe.aclose()
            with pytest.raises(pa.PipelineClosed):
                await waits

    monkeypatch.setattr(memory, "usable_bytes", lambda *_: 3 * 2 * CAPACITY * WIDTH * 4)
    async with in_process(ATTENTION, stages=1) as pipe:
        async with pipe.sequence() as first, pipe.sequence() as second:
            await asyncio.gather(first(XS[0]), second(XS[0]))
            with pytest.raises(pa.StageError, match="max_sequences=2"):
                await converse(pipe, XS[:1])
            assert_close(await first(XS[1]), alone(XS[:2])[1], atol=1e-5)
        assert_close(await converse(pipe, XS[:2]), alone(XS[:2]), atol=1e-5)


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("sequences", [10, pytest.param(2000, marks=pytest.mark.full)])
async def test_many_sequences_some_cancelled_or_failing_leave_nothing_behind(sequences):
    """With --full, these are over 100,000 calls."""
    length, numbers = 60, iter(range(sequences))
    expected = [np.stack(alone(XS[start : start + length])) for start in range(4)]
    answered, sizes = 0, []

    async def one(number):
        nonlocal answered
        async with pipe.sequence() as seq:
            for i, x in enumerate(XS[number % 4 :][:length]):
                if number % 10 == 3 and i == number % length:
                    with pytest.raises(pa.StageError):
                        await seq(x[:3])
                    return
                call = asyncio.create_task(seq(x))
                if number % 10 == 7 and i == number % length:
                    await asyncio.sleep(0)
                    call.cancel()
                    return
                assert np.allclose(await call, expected[number % 4][i], atol=1e-4)
                answered += 1

    async def client():
        for number in numbers:
            await one(number)
            if number in (sequences // 2, sequences - 1):
                pids = [None, *(worker.pid for worker in pipe.workers)]
                sizes.append(np.array([psutil.Process(pid).memory_info().rss for pid in pids]))

    async with pa.Pipeline(ATTENTION, stages=2, max_batch=8) as pipe:
        await asyncio.gather(*(client() for _ in range(16)))
        await pipe.params()  # it waits for the cancelled calls
        assert [(rank.sequences, rank.bytes_pinned) for rank in await pipe.stats()] == [(0, 0)] * 2
    assert answered >= 48 * sequences
    print(answered, "calls; MiB in the caller and the stages:", [size >> 20 for size in sizes])
    if sequences > 1000:  # a short run is still compiling
        assert (sizes[1] - sizes[0]).max() < 8 << 20
