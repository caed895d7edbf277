"""Going on with another number of stages, against plain JAX in one process."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest

import pipeactor as pa
from pipeactor.checkpoint.format import manifest
from pipeactor.checkpoint.stage.checkpointer import StageCheckpointer
from pipeactor.launch import local, resources
from tests import oracle
from tests.support import Losable, assert_close, eventually, finished, python, reserved_port

PARAMS, (X, TARGETS) = oracle.dense_params(4), oracle.batch(8)
LAYERS = [pa.Layer(oracle.dense, params) for params in PARAMS]
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.05))


def undisturbed(steps):
    def gradient(params):
        return oracle.value_and_grad([oracle.dense] * 4, params, oracle.squared_error, X, TARGETS)

    losses, _, params = oracle.train(gradient, PARAMS, OPTIMIZER, steps)
    return losses, params


def shrinks(caplog):
    lines = (r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)
    return [line.rpartition("; ")[2] for line in lines if "going on" in line]


@contextlib.contextmanager
def external():
    """A launcher, and a function that starts a rank for it."""
    with reserved_port() as port, contextlib.ExitStack() as stack:
        address = f"127.0.0.1:{port}"

        def start(rank):
            options = "--rank", rank, "--coordinator", address
            return stack.enter_context(python("-m", "pipeactor.stage", *options))

        yield pa.External(address), start


def counters(count, **options):
    """After n steps on zeros, each of its parameters is exactly -n."""
    layers = options.pop("layers", None) or [pa.Layer(lambda p, x: x + p, np.float32(0))] * count
    options = {"launcher": pa.InProcess(), "stages": count, "microbatches": 1} | options
    return pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(1.0), **options)


async def count(trainer):
    return (await trainer.step(np.zeros(2, np.float32), None)).step


@pytest.mark.full
async def test_four_stages_lose_two_for_good_and_end_on_the_two_processes_left(caplog):
    with external() as (launcher, start):
        processes = list(map(start, range(4)))
        options = {"stages": 4, "min_stages": 2, "microbatches": 2, "launcher": launcher}
        async with pa.Trainer(LAYERS, oracle.squared_error, OPTIMIZER, **options) as trainer:
            results = [await trainer.step(X, TARGETS) for _ in range(2)]
            for victim in (1, 0):
                steps = asyncio.gather(*(trainer.step(X, TARGETS) for _ in range(2)))
                processes[victim].kill()
                results += await steps
            assert [worker.pid for worker in trainer.workers] == [p.pid for p in processes[2:]]
            losses, params = undisturbed(6)
            assert [result.step for result in results] == [1, 2, 3, 4, 5, 6]
            assert_close([result.loss for result in results], losses, 1e-4)
            assert_close(await trainer.params(), params, 1e-4, 1e-5)
            assert shrinks(caplog) == ["going on with 3 stages", "going on with 2 stages"]
            processes[2].kill()
            with pytest.raises(pa.StageLost, match="rank 0"):
                await trainer.step(X, TARGETS)
        assert (await finished(processes[3]))[0] == 0


@pytest.mark.full
async def test_external_ranks_are_waited_for_and_the_others_are_not_lost_meanwhile(caplog):
    with external() as (launcher, start):
        processes = list(map(start, range(2)))
        options = {"launcher": launcher, "restarts": 3, "min_stages": 1, "start_timeout": 20}
        async with counters(2, **options) as trainer:
            await count(trainer)
            processes[0].kill()
            assert (await count(trainer), shrinks(caplog)) == (2, ["going on with 1 stage"])
            growing = asyncio.create_task(trainer.resize(2))
            await eventually(lambda: "someone to start ranks [1]" in caplog.text)
            newcomer = start(1)
            await growing
            assert [worker.pid for worker in trainer.workers] == [processes[1].pid, newcomer.pid]
            await trainer.resize(1)
            assert (await finished(newcomer))[0] == 0
            assert (await count(trainer), await trainer.params()) == (3, [-3, -3])


@pytest.mark.full
async def test_replicas_of_shards_shrink_by_whole_stages():
    with external() as (launcher, start):
        processes = list(map(start, range(4)))
        async with counters(2, launcher=launcher, shards=2, min_stages=1) as trainer:
            await count(trainer)
            processes[1].kill()
            assert (await count(trainer), await trainer.params()) == (2, [-2, -2])
            assert [worker.pid for worker in trainer.workers] == [p.pid for p in processes[2:]]


async def test_a_model_is_resized_both_ways_between_steps_and_calls_that_wait():
    def forward(params, x):
        h = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x["h"] @ params["tied"], params["w"])
        return h[0] @ params["tied"].T + x["late"]

    def loss(params):
        return oracle.squared_error(forward(params, x), TARGETS)

    params = {"tied": PARAMS[0]["w"], "w": np.stack([each["w"] for each in PARAMS])}
    x, buffer = {"h": X, "late": X[::-1]}, {"h": X.copy(), "late": X[::-1].copy()}
    losses, _, expected = oracle.train(jax.jit(jax.value_and_grad(loss)), params, OPTIMIZER, 3)
    options = {"stages": 1, "microbatches": 1, "example": x, "launcher": pa.InProcess()}
    model = pa.Model(forward, params)
    async with pa.Trainer(model, oracle.squared_error, OPTIMIZER, **options) as trainer:
        with pytest.raises(ValueError, match="stages"):
            await trainer.resize(50)
        work = [trainer.step(x, TARGETS), trainer.resize(2), trainer.step(buffer, TARGETS)]
        tasks = list(map(asyncio.create_task, work))
        await asyncio.sleep(0)
        buffer["h"][:] = np.nan  # the step has its own copy
        first, _, second = await asyncio.gather(*tasks)
        assert len(trainer.workers) == 2
        third = await trainer.step(x, TARGETS)

        async def mapped():
            return [y async for y in trainer.map([x, x])]

        _, ys = await asyncio.gather(trainer.resize(stages=1), mapped())
        assert (len(trainer.workers), trainer.step_count) == (1, 3)
        assert_close([first.loss, second.loss, third.loss], losses, 1e-4)
        assert_close(await trainer.params(), expected, 1e-4, 1e-5)
        assert_close(ys, [forward(expected, x)] * 2, 1e-4, 1e-5)


async def test_a_resize_that_does_not_fit_goes_back_and_a_shrink_keeps_the_snapshot(tmp_path):
    loaded = {}

    def init(key):
        loaded[threading.current_thread()] = held = loaded.get(threading.current_thread(), 0) + 1
        if held > 1:
            raise MemoryError("two layers do not fit")
        return np.float32(0)

    layers, launcher = [pa.Layer(lambda p, x: x + p, init=init)] * 2, Losable()
    options = {"layers": layers, "launcher": launcher, "min_stages": 1, "snapshot_dir": tmp_path}
    async with counters(2, **options) as trainer:
        await count(trainer)
        with pytest.raises(pa.PipelineError, match=r"(?s)goes on with 2.*two layers do not fit"):
            await trainer.resize(1)
        assert (await count(trainer), len(trainer.workers)) == (2, 2)
        await launcher.lose(1)
        with pytest.raises(pa.StageLost, match=r"(?s)rank 1.*stages=1 failed.*do not fit"):
            await count(trainer)
    async with counters(2) as heir:
        await heir.restore(*tmp_path.iterdir())
        assert (heir.step_count, await heir.params()) == (1, [-1, -1])


async def test_a_failed_resize_goes_back_to_the_very_cut_that_was_given():
    seen = {}

    def init(name, key):
        seen.setdefault(threading.current_thread(), []).append(name)
        if seen[threading.current_thread()][:2] == [0, 1]:
            raise MemoryError("these do not fit together")
        return np.float32(0)

    layers = [pa.Layer(lambda p, x: x + p, init=functools.partial(init, i)) for i in range(3)]
    async with counters(2, layers=layers, stages=[1, 2]) as trainer:
        with pytest.raises(pa.PipelineError, match="goes on with 2"):
            await trainer.resize([2, 1])
        assert (await count(trainer), trainer.workers[0].layers) == (1, [0])


async def test_local_ranks_keep_off_the_gpus_of_those_that_are_gone():
    hardware = resources.Hardware("gpu", [0], 1, list("0123"), [])
    fleet = local._LocalFleet(pa.Local(), pa.Topology(4), 1, hardware)
    try:
        for stages, gone, gpus in ((3, [0], "123"), (2, [2], "12"), (4, [], "0123")):
            await fleet.resize(pa.Topology(stages), {}, gone)
            assert [each.gpus for each in fleet._assignments] == [(gpu,) for gpu in gpus]
    finally:
        await fleet.close(0)


@pytest.mark.full
async def test_a_rank_is_lost_for_good_during_a_resize(caplog):
    async with counters(3, stages=1, min_stages=1, launcher=pa.Local()) as trainer:
        await count(trainer)
        before = children()
        resizing = asyncio.create_task(trainer.resize([1, 2]))
        await eventually(lambda: len(children() - before) == 2)
        os.kill(min(children() - before), signal.SIGKILL)
        await resizing
        assert shrinks(caplog) == ["going on with 1 stage"]
        assert (await count(trainer), await trainer.params()) == (2, [-2, -2, -2])


def children():
    return {child.pid for child in psutil.Process().children()}


@pytest.fixture
def slow_disk(monkeypatch):
    """While it is clear, background saves do not finish."""
    works, capture = threading.Event(), StageCheckpointer.capture

    def slowly(self, *args):
        write = capture(self, *args)
        return lambda: works.wait(60) and write()

    monkeypatch.setattr(StageCheckpointer, "capture", slowly)
    yield works
    works.set()


async def test_a_background_save_that_loses_a_rank_still_holds_its_own_step(tmp_path, slow_disk):
    launcher = Losable()
    async with counters(2, launcher=launcher, min_stages=1) as trainer:
        await count(trainer)
        await trainer.save(tmp_path, "first", wait=False)
        assert await count(trainer) == 2
        await launcher.lose(1)
        slow_disk.set()
        assert (await count(trainer), len(trainer.workers)) == (3, 1)
        await trainer.saved()
        assert await trainer.restore(tmp_path) == "first"
        assert (trainer.step_count, await trainer.params()) == (1, [-1, -1])


async def test_snapshots_are_written_beside_the_steps_within_their_bound(tmp_path, slow_disk):
    launcher = Losable()
    options = {"launcher": launcher, "restarts": 1, "snapshot_every": 8, "snapshot_dir": tmp_path}
    async with counters(1, **options) as trainer:
        (folder,) = tmp_path.iterdir()
        assert [await count(trainer) for _ in range(8)] == list(range(1, 9))
        ninth = asyncio.create_task(count(trainer))
        await trainer.stats()
        assert (manifest.read(folder).step, ninth.done()) == (0, False)
        slow_disk.set()
        assert (await ninth, manifest.read(folder).step) == (9, 6)
        await launcher.lose(0)
        assert (await count(trainer), await trainer.params()) == (10, [-10])


async def test_a_resumed_run_saves_in_the_background_too(tmp_path, slow_disk):
    async with counters(1) as trainer:
        await trainer.save(tmp_path)
        await trainer.restore(tmp_path)
        await trainer.save(tmp_path, "later", wait=False)
        assert (await count(trainer), manifest.read(tmp_path).extra) == (1, None)
        slow_disk.set()
    assert manifest.read(tmp_path).extra == "later"


def test_bad_values_are_refused():
    for value, error in ((0, ValueError), (3, ValueError), ("2", TypeError)):
        with pytest.raises(error, match="min_stages"):
            counters(2, min_stages=value)
