"""Whatever goes wrong, the folder holds a whole checkpoint and the trainer is as it was."""

import asyncio
import contextlib
import gc
import json
import os
import shutil
from pathlib import Path

import numpy as np
import optax
import psutil
import pytest

import pipeactor as pa
from pipeactor.checkpoint.format import manifest, revisions, zarr
from tests.checkpoint import toy
from tests.scale import isolation
from tests.support import assert_same_bits, eventually, finished, python, script

FIXTURE = Path(__file__).parent / "format-1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_only_a_checkpoint(folder):
    assert sorted(os.listdir(folder)) == [manifest.read(folder).revision, "pipeactor.json"]


@pytest.mark.parametrize("name", ["format-4", pytest.param("format-1", marks=pytest.mark.full)])
async def test_a_damaged_file_is_named_and_changes_nothing(tmp_path, name):
    folder = Path(shutil.copytree(FIXTURE.with_name(name), tmp_path / "copy"))
    async with toy.trainer(toy.layers(draw=1)) as trainer:
        await toy.train(trainer, 1)
        before = await trainer.params(), await trainer.value_and_grad(*toy.batch(1))
        for number, (path, data) in enumerate(sorted(contents(folder).items())):
            middle = len(data) // 2
            altered = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
            damages = [None, data[:-1], altered, data + b" "]
            for damaged in damages if path.parent == folder else [damages[number % 4]]:
                path.unlink() if damaged is None else path.write_bytes(damaged)
                with pytest.raises(pa.CheckpointError) as caught:
                    await trainer.restore(folder)
                assert str(path) in str(caught.value)
                path.write_bytes(data)

        index = folder / "pipeactor.json"
        index.write_text(json.dumps({**json.loads(index.read_text()), "format": 5}))
        for operation in (trainer.restore, trainer.save):
            with pytest.raises(pa.CheckpointError, match=r"pipeactor\.json has the newer format 5"):
                await operation(folder)

        assert trainer.step_count == 1
        after = await trainer.params(), await trainer.value_and_grad(*toy.batch(1))
        assert_same_bits(after, before)


def changed(index, **options):
    layers = toy.layers()
    old = layers[index]
    layers[index] = pa.Layer(old.fn, **{"params": old.params, "state": old.state, **options})
    return layers


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (toy.layers(width=4), r"params\['table'\] of layer 0.*\[12, 8\] there.*\[12, 4\] here"),
        (toy.layers()[:3], "it has 4 layers, and this one 3"),
        (toy.layers(tied=False), r"of layer 3.* tied to params\['table'\] of layer 0 there"),
        (changed(2, params=np.ones(8, np.float16)), "float32.* there, but float16"),
        (changed(2, params={"scale": np.ones(8)}), r"params\['scale'\] of layer 2.* absent there"),
        (changed(2, state=None), r"state\['mean'\] of layer 2.* absent here"),
        (changed(2, state={"mean": np.zeros(3), "count": 0}), r"state\['mean'\].*\[3\] here"),
        (changed(1, state="text"), "only one has the state of layer 1"),
    ],
)
async def test_another_model_is_refused_with_the_leaf(layers, message):
    async with pa.Pipeline(layers, stages=2, launcher=pa.InProcess()) as pipe:
        before = await pipe.params()
        with pytest.raises(pa.CheckpointError, match=message):
            await pipe.restore(FIXTURE)
        assert_same_bits(await pipe.params(), before)


async def test_another_optimizer_is_refused_with_the_leaf():
    async with toy.trainer(optimizer=optax.sgd(0.1, momentum=0.9), stages=1) as trainer:
        with pytest.raises(pa.CheckpointError, match=r"another optimizer.*\.trace\[0\]\['table'\]"):
            await trainer.restore(FIXTURE)


def tiny(launcher=None, size=2, **options):
    """After n steps on `ONE`, every parameter is exactly -n."""
    layers = [pa.Layer(lambda p, x: x + p.sum(), np.zeros(size, np.float32))] * 2
    launcher = launcher or pa.InProcess()
    return pa.Trainer(
        layers, lambda y, _: y.mean(), optax.sgd(1.0), stages=2, launcher=launcher, **options
    )


ONE = (np.zeros(1, np.float32), None)


async def assert_at_step(trainer, step):
    assert trainer.step_count == step
    assert {float(x) for leaf in await trainer.params() for x in np.unique(leaf)} == {-step}


async def test_save_deletes_nothing_that_it_did_not_write(tmp_path):
    async with tiny() as trainer:
        await trainer.save(tmp_path / "used")
        inside = f"{manifest.read(tmp_path / 'used').revision}/arrays/notes.txt"
        for folder, name in [
            ("a", "notes.txt"),
            ("b", "pipeactor-mine/notes.txt"),
            ("c", "pipeactor.json"),
            ("used", ".hidden"),
            ("used", inside),
        ]:
            (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("mine")
            before = contents(tmp_path)
            with pytest.raises(pa.CheckpointError, match=f"holds {name.partition('/')[0]}"):
                await trainer.save(tmp_path / folder)
            assert contents(tmp_path) == before
            path.unlink()

        (tmp_path / "file").write_text("mine")
        with pytest.raises(pa.CheckpointError, match=r"cannot write .*file"):
            await trainer.save(tmp_path / "file")
        assert (tmp_path / "file").read_text() == "mine"

        (tmp_path / "used" / "pipeactor.json").write_text("{")
        await trainer.save(tmp_path / "used", "repaired")
        assert await trainer.restore(tmp_path / "used") == "repaired"
        assert_only_a_checkpoint(tmp_path / "used")


async def test_paths_extra_and_order(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "target").mkdir()
    (tmp_path / "link").symlink_to("target")
    async with tiny() as trainer:
        extra = {"at": np.int64(2**40), "best": float("inf"), "名前": [None, 0.1, "\n"]}
        for given, place in [
            ("my runs/é #1?", "my runs/é #1?"),
            ("~/b", "b"),
            ("b/../link", "target"),
        ]:
            await trainer.save(given, extra)
            assert await trainer.restore(tmp_path / place) == extra

        position = [1]
        started = [trainer.step(*ONE), trainer.save("b", position), trainer.step(*ONE)]
        tasks = [asyncio.ensure_future(operation) for operation in started]
        await asyncio.sleep(0)
        position[0] = 2  # the save is still waiting in line
        assert await trainer.restore("b") == [1]
        assert [task.result().step for task in tasks[::2]] == [1, 2]
        await assert_at_step(trainer, 1)

        (circle := []).append(circle)
        for folder, bad, error, message in [
            (None, None, TypeError, "folder must be a str or a Path"),
            ("", None, ValueError, "folder must be a path"),
            ("ftp://host/run", None, ValueError, "or a URL with one of"),
            ("new", {"w": np.zeros(2)}, TypeError, "extra must be JSON data: it holds a ndarray"),
            ("new", [{1: 2}], TypeError, "the key 1 is not a str"),
            ("new", circle, ValueError, "extra must be JSON"),
            ("new", "x" * 2**21, ValueError, "at most"),
        ]:
            with pytest.raises(error, match=message):
                await trainer.save(folder, bad)
        with pytest.raises(pa.CheckpointError, match=r"new/pipeactor\.json: No such file"):
            await trainer.restore("new")
    with pytest.raises(pa.PipelineClosed):
        await trainer.save("new")
    with pytest.raises(TypeError, match="snapshot_dir must be a str or a Path"):
        tiny(snapshot_dir=3)


async def test_a_cancelled_save_or_restore_happens_entirely_or_not_at_all(tmp_path):
    async def cancelled(operation, after):
        task = asyncio.ensure_future(operation)
        await asyncio.wait([task], timeout=after)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    async with tiny() as trainer:
        await trainer.save(tmp_path, 0)
        interrupted = 0
        for delay in (0, 0.001, 0.004, 0.015, 0.05, 0.15):
            await trainer.step(*ONE)
            interrupted += await cancelled(trainer.save(tmp_path, trainer.step_count), delay)
            step = (await trainer.step(*ONE)).step
            assert_only_a_checkpoint(tmp_path)
            await cancelled(trainer.restore(tmp_path), delay)
            await assert_at_step(trainer, outcome := trainer.step_count)
            await assert_at_step(trainer, saved := await trainer.restore(tmp_path))
            assert outcome in ((step, saved) if delay else (step,))
        assert interrupted

        await trainer.step(*ONE)
        restoring = asyncio.ensure_future(trainer.restore(tmp_path))
        while trainer.step_count != saved:  # until it is decided, but the ranks have yet to hear
            assert not restoring.done(), restoring.exception()
            await asyncio.sleep(0)
        restoring.cancel()
        with pytest.raises(asyncio.CancelledError):
            await restoring
        await assert_at_step(trainer, saved)


def test_a_save_that_was_overtaken_can_do_no_harm(tmp_path):
    slow, quick = (manifest.Manifest(revisions.new_name(), 0, n, 0, None, {}) for n in (1, 2))
    revisions.begin(tmp_path, slow.revision)
    revisions.begin(tmp_path, quick.revision)
    revisions.commit(tmp_path, quick)
    with pytest.raises(pa.CheckpointError, match="overtaken"):
        revisions.commit(tmp_path, slow)
    revisions.discard(tmp_path, [slow.revision, quick.revision])
    assert manifest.read(tmp_path) == quick
    assert_only_a_checkpoint(tmp_path)


AT_EXIT = """
import atexit, pathlib, sys
import numpy as np
from pipeactor.checkpoint.format import locations, zarr

@atexit.register
def write_and_remove():
    folder = pathlib.Path(sys.argv[1], "arrays")
    print(len(zarr.write(folder, [zarr.NamedArray("w", np.ones(2))])["files"]), end=" ")
    locations.remove_tree(folder)
    print(folder.exists())
"""


async def test_files_are_written_and_removed_while_the_interpreter_exits(tmp_path):
    with python(script(tmp_path, AT_EXIT), tmp_path) as process:
        assert await finished(process) == (0, "2 False\n", "")


SAVING_FOR_EVER = """
import asyncio, os, sys
from tests.checkpoint.test_all_or_nothing import ONE, tiny

async def main():
    async with tiny(size=100_000) as trainer:
        for _ in range(2000):
            step = (await trainer.step(*ONE)).step
            await trainer.save(f"{sys.argv[1]}/steps", step, keep=1, wait=False)
            await trainer.step(*ONE)
            await trainer.saved()
            os.mkdir(f"{sys.argv[1]}/finished-{step}")
            await trainer.save(f"{sys.argv[1]}/only", step + 1)

asyncio.run(main())
"""


@pytest.mark.full
async def test_sigkill_while_rotating_or_saving_over_the_only_checkpoint(tmp_path):
    """A stopped process leaves on disk what a killed one would, so one gives many moments."""
    run, rng, remains = tmp_path / "run", np.random.default_rng(0), []
    folder = run / "only"
    with python(script(tmp_path, SAVING_FOR_EVER), run) as saver:
        await eventually((folder / "pipeactor.json").exists, 150)
        process = psutil.Process(saver.pid)
        for moment in range(25):
            await asyncio.sleep(rng.uniform(0, 0.04))
            process.suspend()
            await eventually(lambda: has_stopped(process))
            remains.append(shutil.copytree(run, tmp_path / str(moment)))
            process.resume()
        await eventually(lambda: len(os.listdir(folder)) > 2)
        saver.kill()
    assert any(len(os.listdir(remain / "only")) > 2 for remain in remains)
    assert any(len(os.listdir(remain / "steps")) > 1 for remain in remains)
    async with tiny(size=100_000) as trainer:
        for remain in [*remains, run]:
            await assert_at_step(trainer, await trainer.restore(remain / "only"))
            await assert_at_step(trainer, step := await trainer.restore(remain / "steps"))
            assert step >= max(int(path.name[9:]) for path in remain.glob("finished-*"))
        await trainer.save(folder)
    assert_only_a_checkpoint(folder)


def has_stopped(process):
    with contextlib.suppress(psutil.NoSuchProcess):  # a thread has just ended
        return {psutil.Process(t.id).status() for t in process.threads()} == {psutil.STATUS_STOPPED}


async def fill_the_disk(folder):
    isolation.shell(f"mount -t tmpfs -o size=3m none {folder}")
    disk = Path(folder)
    async with tiny(size=100_000) as trainer:
        await trainer.save(disk / "run", 0)
        for room in (0, 8_000, 500_000):
            await trainer.step(*ONE)
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
            with pytest.raises(pa.CheckpointError, match="No space left"):
                await trainer.save(disk / "run", 1)
            assert_only_a_checkpoint(disk / "run")
            await assert_at_step(trainer, await trainer.restore(disk / "run"))
            (disk / "filler").unlink()
        await trainer.save(disk / "run", 0)

        shutil.rmtree(disk / "run")
        await trainer.save(disk / "run", 0, keep=1)
        await trainer.step(*ONE)
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 500_000))
        await trainer.save(disk / "run", 1, keep=1, wait=False)
        with pytest.raises(pa.CheckpointError, match="No space left"):
            await trainer.saved()
        assert os.listdir(disk / "run") == ["step-00000000"]
        await assert_at_step(trainer, await trainer.restore(disk / "run"))


@pytest.mark.privileged
def test_a_full_disk_leaves_the_old_checkpoint(tmp_path):
    isolation.run(fill_the_disk, tmp_path)


async def write_many_leaves_to_a_nearly_full_disk(folder):
    isolation.shell(f"mount -t tmpfs -o size=3m none {folder}")
    disk = Path(folder)
    leaves = [zarr.NamedArray(f"w{i}", np.full(50_000, i, "f4")) for i in range(12)]
    for room in (0, 4_096, 8_192, 16_384, 300_000, 1_000_000, 2_000_000):
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
        with pytest.raises(pa.CheckpointError, match="No space left"):
            await asyncio.to_thread(zarr.write, disk / "part", leaves)
        (disk / "filler").unlink()
        for path in disk.iterdir():
            shutil.rmtree(path)
    gc.collect()  # a future that nobody awaited is reported as it goes


@pytest.mark.privileged
def test_a_full_disk_gives_its_error_and_prints_nothing(tmp_path):
    assert isolation.run(write_many_leaves_to_a_nearly_full_disk, tmp_path) == ""
