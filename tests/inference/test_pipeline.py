"""Inference: one suite for every launcher, and then what only real processes can show."""

import asyncio
import collections
import contextlib
import dataclasses
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import pipeactor as pa
from tests.support import assert_close, assert_same_bits, eventually, python, reserved_port

IDENTITY = pa.Layer(lambda p, x: x)


@pytest.fixture(params=["local", "in process", "external"])
def three_stages(request):
    with contextlib.ExitStack() as stack:
        launcher = pa.Local() if request.param == "local" else pa.InProcess()
        if request.param == "external":
            address = f"127.0.0.1:{stack.enter_context(reserved_port())}"
            launcher = pa.External(address)
            for rank in range(3):
                options = ("--rank", rank, "--coordinator", address)
                stack.enter_context(python("-m", "pipeactor.stage", *options))
        yield {"stages": 3, "launcher": launcher}


async def nothing_is_pinned(pipe):
    async with asyncio.timeout(20):
        while any(rank.bytes_pinned or rank.sequences for rank in await pipe.stats()):
            pass
    return True


@pytest.mark.sample("local", "in process")
async def test_every_launcher_keeps_the_promise(three_stages):
    Pair = collections.namedtuple("Pair", "left right")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        value: object
        label: str = dataclasses.field(metadata={"static": True})

    def middle(_, x):
        if isinstance(x, str) and x == "raise":
            raise KeyError("no such thing")
        return x

    layers = [IDENTITY, pa.Layer(middle, jit=False), IDENTITY]
    async with pa.Pipeline(layers, **three_stages) as pipe:
        assert [(w.rank, w.stage, w.layers) for w in pipe.workers] == [
            (i, i, [i]) for i in range(3)
        ]

        arrays = {
            "mask": np.array([True, False]),
            "ids": np.arange(5, dtype=np.int32),
            "half": np.linspace(0, 1, 7).astype(jnp.bfloat16),
            "zero-d": np.array(2.5, np.float32),
            "empty": np.zeros((0, 3), np.float32),
            "bulk": np.arange(1 << 20, dtype=np.float32),
        }
        key = jax.random.key(3)
        y = await pipe((arrays, None, "text", b"bytes", {2: Pair(key, ()), 1: Box([], "box")}))
        assert type(y) is tuple and y[1:4] == (None, "text", b"bytes")
        assert list(y[0]) == list(arrays) and list(y[4]) == [2, 1]
        assert all(type(a) is np.ndarray and a.flags.writeable for a in y[0].values())
        assert_same_bits(y[0], arrays)
        assert y[4][1] == Box([], "box")
        assert type(y[4][2]) is Pair and y[4][2].left == key

        stats = await pipe.stats()
        # On an accelerator the few small arrays are pulled as well.
        assert [rank.bytes_pulled >> 10 for rank in stats] == [0, 4 << 10, 4 << 10]
        assert all(rank.bytes_inline < 1000 for rank in stats)

        grid = np.arange(600 * 600, dtype=np.float32).reshape(600, 600)
        frozen = grid.copy()
        frozen.flags.writeable = False
        for odd in (grid.T, grid[::3, 1::2], grid[:4, ::-1], frozen, grid.astype(">f4")):
            np.testing.assert_array_equal(await pipe(odd), odd)
        for length in (5, 9, 5, 300):
            assert_same_bits(await pipe([np.ones(length, "f4")]), [np.ones(length, "f4")])

        inputs = ["raise" if i == 7 else np.full(3, i, "i4") for i in range(20)]
        results = await asyncio.gather(*map(pipe, inputs), return_exceptions=True)
        error = results.pop(7)
        assert isinstance(error, pa.StageError)
        assert (error.rank, error.stage, error.layer) == (1, 1, 1)
        assert 'raise KeyError("no such thing")' in str(error)
        assert isinstance(error.__cause__, KeyError)
        assert_same_bits(results, inputs[:7] + inputs[8:])

        for bad, words in [(np.array([{}]), "object array"), (threading.Lock(), "pickled")]:
            with pytest.raises(TypeError, match=words):
                await pipe(bad)

        calls = [asyncio.create_task(pipe(grid + i)) for i in range(50)]
        await calls[0]
        for call in calls[1::2]:
            call.cancel()
        for i, y in enumerate(await asyncio.gather(*calls[::2])):
            np.testing.assert_array_equal(y, grid + 2 * i)
        assert await pipe(1) == 1
        assert await nothing_is_pinned(pipe)
    with pytest.raises(pa.PipelineClosed):
        await pipe(1)


async def test_requests_overlap(signal_named):
    """Stage 1 is at request 0 while stage 0 is at request 1 and request 2 arrives there."""
    first, second, go = map(signal_named, ("first", "second", "go"))

    def early(_, x):
        if x[0] == 2:
            second.set()
            go.wait()
        return x

    def late(_, x):
        if x[0] == 0:
            first.set()
            go.wait()
        return x

    layers = [pa.Layer(early, jit=False), pa.Layer(late, jit=False)]
    async with pa.Pipeline(layers, stages=2) as pipe:
        calls = asyncio.gather(*(pipe(np.full(1 << 20, i, "i4")) for i in range(3)))
        await eventually(lambda: first.is_set() and second.is_set())
        async with asyncio.timeout(30):  # request 1 is pulled while request 0 is still computed
            while (await pipe.stats())[1].bytes_pulled < 8 << 20:
                pass
        go.set()
        assert [y[0] for y in await calls] == [0, 1, 2]


@pytest.mark.full
async def test_ten_thousand_requests_leave_every_process_level():
    def usage():
        processes = [psutil.Process(pid) for pid in (os.getpid(), *(w.pid for w in pipe.workers))]
        return np.array([(p.memory_info().rss, p.num_threads(), p.num_fds()) for p in processes])

    async def flood(count):
        xs = [np.full(100_000 if i % 50 == 0 else 256, i, "f4") for i in range(count)]
        ys = await asyncio.gather(*map(pipe, xs))
        assert [y[-1] for y in ys] == [i + 2 for i in range(count)]

    async with pa.Pipeline([pa.Layer(lambda p, x: x + 1)] * 2, stages=2) as pipe:
        await flood(5000)
        before = usage()
        await flood(5000)
        await flood(5000)
        growth = usage() - before
    assert (growth[:, 0] < [64 << 20, 16 << 20, 16 << 20]).all(), growth
    assert (growth[:, 1:] <= 0).all(), growth


@pytest.mark.full
async def test_four_pipelines_start_at_once_under_a_long_tmpdir(tmp_path, monkeypatch):
    folder = tmp_path / ("x" * 150)
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    jnp.ones(3).block_until_ready()  # JAX has threads by now, so a fork would be unsafe

    async def run(n):
        async with pa.Pipeline([pa.Layer(lambda p, x: x * n)]) as pipe:
            return await pipe(2)

    assert await asyncio.gather(*map(run, range(4))) == [0, 2, 4, 6]


@pytest.mark.full
async def test_stages_inherit_the_settings_that_change_numbers():
    def settings(_, x, *, key):
        return x / 3, jax.config.jax_default_matmul_precision, str(jax.random.key_impl(key))

    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.default_prng_impl("rbg"),
    ):
        pipe = await pa.Pipeline([pa.Layer(settings)]).start()
    try:
        third, precision, generator = await pipe(np.float64(1))
    finally:
        await pipe.aclose()
    assert (third.dtype, precision, generator) == (np.float64, "highest", "rbg")
    assert_close(third, 1 / 3, rtol=1e-15, atol=0)


async def test_a_pipeline_is_used_only_between_start_and_close_on_its_own_loop():
    pipe = pa.Pipeline([IDENTITY], launcher=pa.InProcess())
    with pytest.raises(pa.PipelineClosed, match="not started"):
        await pipe(1)
    async with pipe:
        with pytest.raises(pa.PipelineError, match="already been started"):
            await pipe.start()
        with pytest.raises(pa.PipelineError, match="event loop"):
            await asyncio.to_thread(asyncio.run, pipe(1))
    await pipe.aclose()
    with pytest.raises(pa.PipelineClosed):
        await pipe.start()
