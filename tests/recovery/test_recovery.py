"""With `restarts`, a lost stage costs a pause and nothing else."""

import asyncio
import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import optax
import psutil
import pytest

import pipeactor as pa
from pipeactor.checkpoint.format import manifest
from pipeactor.recovery import snapshots
from tests.checkpoint import toy
from tests.support import (
    Losable,
    assert_same_bits,
    eventually,
    finished,
    is_running,
    python,
    reserved_port,
)

ONE = (np.zeros(1, np.float32), None)


def restarts_logged(caplog):
    return [record.getMessage() for record in caplog.records if "restarting" in record.getMessage()]


def kill(pipe, rank):
    os.kill(pipe.workers[rank].pid, signal.SIGKILL)


def counter(fn=lambda p, x: x + p, **options):
    """After n steps on `ONE`, its parameter is exactly -n."""
    layers = [pa.Layer(fn, np.float32(0))]
    options = {"launcher": pa.InProcess(), "restarts": 1, **options}
    return pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(1.0), stages=1, **options)


async def test_a_replay_gives_the_plain_layers_the_rows_as_they_first_got_them(caplog):
    def centre(_, x):
        return np.tile(x - x.mean(), (1, 1 + int(x.max() > 50)))

    layers = [pa.Layer(centre, jit=False), pa.Layer(lambda w, x: w * x, np.float32(1))]
    options = {"stages": 1, "microbatches": 2, "restarts": 1, "launcher": (launcher := Losable())}
    async with pa.Trainer(layers, lambda y, _: (y**2).mean(), optax.sgd(1e-4), **options) as t:
        for last in (9, 99):
            await t.step(np.float32([[1], [2], [5], [last]]), None)
        assert "they get each batch whole" in caplog.text
        before = await t.params()
        await launcher.lose()
        assert_same_bits(await t.params(), before)
    assert len(restarts_logged(caplog)) == 1


@pytest.mark.full
async def test_kills_at_any_moment_leave_the_bits_of_an_undisturbed_run(tmp_path, caplog):
    options = {"restarts": 5, "snapshot_every": 4, "launcher": pa.Local(), "seed": 1}
    async with toy.trainer(seed=7) as calm:
        await toy.train(calm, 1)
        await calm.save(tmp_path / "start")
        expected, final = await toy.train(calm, 15), await calm.params()

    async with toy.trainer(toy.layers(draw=1), **options) as trainer:
        await trainer.restore(tmp_path / "start")
        shutil.rmtree(tmp_path / "start")
        losses = await toy.train(trainer, 3)

        # At a random moment of several steps that are all waiting in line.
        steps = asyncio.gather(*(trainer.step(*toy.batch(step)) for step in range(3, 8)))
        await asyncio.sleep(np.random.default_rng(0).uniform(0, 0.01))
        kill(trainer, 1)
        assert [result.step for result in await steps] == [4, 5, 6, 7, 8]
        losses += [result.loss for result in steps.result()]
        await trainer.params()

        # As the caller acknowledges a step, whose update the ranks have yet to apply.
        losses += await toy.train(trainer, 9)
        kill(trainer, 0)
        losses += await toy.train(trainer, 11)

        # During a save, and then again during that recovery.
        known = set(psutil.Process().children())
        saving = asyncio.ensure_future(trainer.save(tmp_path / "middle"))
        await eventually((tmp_path / "middle").exists)
        kill(trainer, 1)
        await eventually(lambda: set(psutil.Process().children()) - known)
        (replacement,) = set(psutil.Process().children()) - known
        await eventually(lambda: any(c.laddr for c in replacement.net_connections("unix")))
        replacement.kill()
        await saving
        losses += await toy.train(trainer, 15)

        assert losses == expected
        assert_same_bits(await trainer.params(), final)
        assert len(os.listdir(tmp_path / "middle")) == 2
        await trainer.restore(tmp_path / "middle")
        assert await toy.train(trainer, 15) == expected[-4:]
    assert [line[-8:] for line in restarts_logged(caplog)] == [f"({n} of 5)" for n in (1, 2, 3, 4)]


@pytest.mark.full
async def test_calls_are_retried_on_the_restored_weights_until_no_restart_is_left(tmp_path):
    def add(p, x, *, state):
        return x + p + state, state + 1

    def layers(value):
        state = np.float32(0)
        return [
            pa.Layer(np.multiply, np.float32(value), jit=False),
            pa.Layer(add, state + value, state=state),
        ]

    source = pa.Trainer(layers(3), lambda y, _: y.mean(), optax.sgd(0.1), launcher=pa.InProcess())
    async with source:
        await source.save(tmp_path / "weights")

    async with pa.Pipeline(layers(1), stages=2, restarts=2) as pipe:
        await pipe.restore(tmp_path / "weights")
        shutil.rmtree(tmp_path / "weights")
        async with pipe.sequence() as sequence:
            assert await sequence(np.float32(1)) == 6
            kill(pipe, 0)  # it holds no state
            outputs = await asyncio.gather(*(pipe(np.float32(x)) for x in range(20)))
            assert outputs == [3 * x + 3 for x in range(20)]
            assert await sequence(np.float32(1)) == 7
            kill(pipe, 1)
            assert await pipe(np.float32(1)) == 6
            with pytest.raises(pa.StageLost, match="signal 9") as caught:
                await sequence(np.float32(1))
            assert caught.value.rank == 1
        kill(pipe, 0)
        for _ in range(2):
            with pytest.raises(pa.StageLost, match="signal 9"):
                await pipe(np.float32(1))


@pytest.mark.full
async def test_a_frozen_stage_that_wakes_after_its_replacement_is_ignored_and_ends(caplog):
    with reserved_port() as port, contextlib.ExitStack() as processes:
        address = f"127.0.0.1:{port}"

        def stage():
            arguments = ("-m", "pipeactor.stage", "--rank", 0, "--coordinator", address)
            return processes.enter_context(python(*arguments))

        sleeper = stage()
        async with counter(launcher=pa.External(address), heartbeat_timeout=2.0) as trainer:
            await trainer.step(*ONE)
            sleeper.send_signal(signal.SIGSTOP)
            # The sleeper finds this step on waking. It is more than its socket can buffer.
            step = asyncio.ensure_future(trainer.step(np.zeros(2**22, np.float32), None))
            await eventually(lambda: restarts_logged(caplog))
            replacement = stage()
            assert (await step).step == 2
            sleeper.send_signal(signal.SIGCONT)
            while is_running(sleeper.pid):
                await trainer.step(*ONE)
            assert trainer.workers[0].pid == replacement.pid
            assert await trainer.params() == [-trainer.step_count]
            assert len(restarts_logged(caplog)) == 1
        assert (await finished(sleeper))[0] != 0
        assert (await finished(replacement))[0] == 0


async def test_replicas_are_brought_back_alike():
    async with counter(replicas=2, launcher=(ranks := Losable())) as trainer:
        for _ in range(2):
            await trainer.step(np.zeros(2, np.float32), None)
        await ranks.lose()
        assert [await trainer(np.float32(0)) for _ in range(2)] == [-2, -2]


async def test_trainers_share_a_snapshot_dir_and_leave_it_clean(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    options = {"snapshot_dir": tmp_path, "snapshot_every": 2, "launcher": (ranks := Losable())}
    async with counter(**options) as first, counter(**options) as second:
        for fleet, (trainer, steps) in enumerate([(first, 3), (second, 5)]):
            for _ in range(steps):
                await trainer.step(*ONE)
            await ranks.lose(fleet=fleet)
            assert await trainer.params() == [-steps]
        assert sorted(manifest.read(path).step for path in tmp_path.glob("snapshots-*")) == [2, 4]
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.full
async def test_the_snapshot_outlives_the_final_loss_and_can_be_restored(tmp_path, caplog):
    async with counter(snapshot_dir=tmp_path, snapshot_every=2, launcher=pa.Local()) as trainer:
        kill(trainer, 0)
        for _ in range(3):
            await trainer.step(*ONE)
        kill(trainer, 0)
        with pytest.raises(pa.StageLost):
            await trainer.step(*ONE)
    (kept,) = tmp_path.iterdir()
    assert f"kept the snapshot of step 2 in {kept}" in caplog.text
    async with counter(restarts=0) as heir:
        await heir.restore(kept)
        assert (heir.step_count, await heir.params()) == (2, [-2])


async def test_large_batches_bring_the_snapshot_forward(monkeypatch):
    temporary = tempfile.TemporaryDirectory(dir="/tmp")
    monkeypatch.setattr(tempfile, "tempdir", temporary.name)
    monkeypatch.setattr(snapshots, "LOG_BYTES", 100_000)
    with temporary:
        async with counter() as trainer:
            for _ in range(4):
                await trainer.step(np.zeros(10_000, np.float32), None)
            (index,) = Path(temporary.name).rglob("pipeactor.json")
            assert manifest.read(index.parent).step >= 2  # the log never holds more than 3
        assert not os.listdir(temporary.name)


async def test_steps_are_refused_while_snapshots_fail(tmp_path, caplog):
    async with counter(
        snapshot_dir=tmp_path, snapshot_every=2, launcher=(ranks := Losable())
    ) as trainer:
        (folder,) = tmp_path.iterdir()
        (folder / "obstacle").touch()
        for _ in range(2):
            await trainer.step(*ONE)
        with pytest.raises(pa.CheckpointError, match=r"restarts need a snapshot.*obstacle"):
            await trainer.step(*ONE)
        assert "restarts need a snapshot" in caplog.text
        await ranks.lose()
        assert await trainer.params() == [-2]
        (folder / "obstacle").unlink()
        assert (await trainer.step(*ONE)).step == 3

    (tmp_path / "file").touch()
    with pytest.raises(pa.CheckpointError, match="snapshot_dir"):
        await counter(snapshot_dir=tmp_path / "file").start()


async def test_a_recovery_without_its_snapshot_is_a_final_loss(tmp_path):
    async with counter(snapshot_dir=tmp_path, restarts=3, launcher=(ranks := Losable())) as trainer:
        await trainer.step(*ONE)
        shutil.rmtree(next(tmp_path.iterdir()))
        await ranks.lose()
        with pytest.raises(pa.StageLost, match="The recovery failed: no checkpoint can be read"):
            await trainer.step(*ONE)


async def test_a_replacement_does_not_take_weights_that_were_changed_in_place():
    layers = [pa.Layer(lambda p, x: x + p, weights := np.ones(3, np.float32))]
    async with pa.Pipeline(layers, launcher=(ranks := Losable()), restarts=2) as pipe:
        await ranks.lose()
        assert list(await pipe(np.float32(0))) == [1, 1, 1]
        weights[0] = 2
        await ranks.lose()
        with pytest.raises(pa.StageLost, match="were changed in place after the start"):
            await pipe(np.float32(0))


async def test_a_replacement_whose_init_gives_other_weights_is_not_used():
    draws = iter(np.arange(9, dtype=np.float32))
    layers = [pa.Layer(lambda p, x: x + p, init=lambda key: next(draws))]
    async with pa.Pipeline(layers, launcher=(ranks := Losable()), restarts=1) as pipe:
        await ranks.lose()
        with pytest.raises(pa.StageLost, match="must depend on its key alone"):
            await pipe(np.float32(0))


async def test_ranks_on_other_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    with pytest.raises(ValueError, match="give snapshot_dir"):
        await counter().start()

    layers = [pa.Layer(lambda p, x: x + p, np.float32(5))]
    pipe = pa.Pipeline(layers, launcher=(ranks := Losable()), restarts=2)
    async with counter(restarts=0) as trainer, pipe:
        await trainer.step(*ONE)
        await trainer.save(tmp_path)
        await pipe.restore(tmp_path)
        await ranks.lose()
        assert await pipe.params() == [-1]  # it has read the folder again
        await trainer.save(tmp_path)
        await ranks.lose()
        with pytest.raises(pa.StageLost, match="has been replaced by another"):
            await pipe.params()
