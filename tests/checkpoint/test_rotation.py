"""`keep`, `wait=False` and `missing_ok`: a folder of steps, which always holds a whole one."""

import os
import shutil
import threading

import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.checkpoint.format import files, manifest
from tests.checkpoint import toy_model
from tests.checkpoint.stored import read_with_tensorstore
from tests.checkpoint.test_all_or_nothing import ONE, assert_at_step, contents, tiny
from tests.checkpoint.toy_model import ROWS
from tests.support import assert_same_bits


def steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("step-*[0-9]/pipeactor.json"))


async def advance(trainer, step):
    while trainer.step_count < step:
        await trainer.step(*ONE)


async def test_steps_rotate_by_number_and_the_users_files_stay(tmp_path, caplog):
    run = tmp_path / "run"
    async with tiny() as trainer:
        assert await trainer.restore(run, missing_ok=True) is None
        assert not run.exists()
        await trainer.save(run, "first", keep=2)
        shutil.copytree(run / "step-00000000", run / "step-00000000-best")
        (run / "step-00000001").symlink_to("step-00000000-best")
        half = shutil.copytree(run / "step-00000000", run / "step-00000099")
        (half / "pipeactor.json").rename(half / f"{manifest.read(half).revision}.saving")
        data = f"step-00000000/{manifest.read(run / 'step-00000000').revision}"
        mine = ["log.txt", "step-00000002", "step-00000000/eval.json", f"{data}/arrays/.DS_Store"]
        for name in mine:
            (run / name).write_text("mine")
        kept = contents(run / "step-00000000-best") | {run / name: b"mine" for name in mine}
        assert await trainer.restore(run) == "first"

        for step in (8, 9, 10):
            await advance(trainer, step)
            await trainer.save(run, f"old {step}", keep=2)
        assert steps(run) == [1, 9, 10]  # the first is the user's link
        assert not half.exists() and not (run / "step-00000008").exists()
        assert await trainer.restore(run) == "old 10"

        # Back to an older step: what has just been saved stays, and so does the later step.
        await assert_at_step(trainer, int((await trainer.restore(run / "step-00000009"))[4:]))
        await trainer.save(run, "new 9", keep=1)
        assert steps(run) == [1, 9, 10]
        assert await trainer.restore(run / "step-00000009") == "new 9"
        (run / "step-00000010" / "Thumbs.db").write_text("")
        (run / "step-00000010" / "eval.json").write_text("mine")
        await advance(trainer, 10)
        await trainer.save(run, "new 10", keep=1)
        assert steps(run) == [1, 10] and await trainer.restore(run) == "new 10"
        assert len(os.listdir(run / "step-00000010")) == 4
        await assert_at_step(trainer, 10)
        assert kept.items() <= contents(run).items()

        # A damaged newest step is an error, and is not a reason to start again.
        (run / "step-00000010" / "pipeactor.json").write_text("{")
        for folder, message in [(run, "00010/pipeactor.json is damaged"), (run / mine[0], "Not a")]:
            with pytest.raises(pa.CheckpointError, match=message):
                await trainer.restore(folder, missing_ok=True)
        with pytest.raises(pa.CheckpointError, match="pass keep="):
            await trainer.save(run)
        with pytest.raises(pa.CheckpointError, match="saved without keep="):
            await trainer.save(run / "step-00000000-best", keep=1)
    assert "saved step 9, but a restore" in caplog.text


@pytest.mark.parametrize("place", ["disk", "store"])
async def test_every_moment_of_a_rotating_save_restores(tmp_path, monkeypatch, store, place):
    """Before each change to the folder, a copy of it is what a kill at that moment would leave."""
    run = tmp_path / "run" if place == "disk" else "az://bucket/run"
    moments, finished, lock = [], None, threading.RLock()

    def note(*_):
        if place == "store":
            files = {n.removeprefix("bucket/run/"): data for n, data in dict(store.objects).items()}
        else:
            files = {str(path.relative_to(run)): data for path, data in contents(run).items()}
        if not moments or moments[-1][1] != files:
            moments.append((finished, files))

    def noting(change):
        def noted(*args, **options):
            with lock:
                note()
                return change(*args, **options)

        return noted

    # With one rank and one leaf, nothing is deleted while the folder is being copied.
    model = pa.Model(lambda p, x: x + p.sum(), np.zeros(2, np.float32))
    options = {"stages": 1, "launcher": pa.InProcess(), "example": ONE[0]}
    async with pa.Trainer(model, lambda y, _: y.mean(), optax.sgd(1.0), **options) as trainer:
        with monkeypatch.context() as patch:
            store.before_change = note
            for name in ("unlink", "replace", "fsync") if place == "disk" else ():
                patch.setattr(os, name, noting(getattr(os, name)))
            for number, step in enumerate([1, 2, 2, 3]):
                await advance(trainer, step)
                await trainer.save(run, [number, step], keep=1, wait=number % 2 == 0)
                await trainer.saved()
                finished = number
            store.before_change = None
        assert len(moments) > 15

        for index, (last, remains) in enumerate(moments):
            # What a store holds is also restored from a copy on disk.
            folder = (
                f"az://bucket/{index}" if place == "store" and index % 2 else tmp_path / f"{index}"
            )
            for name, data in remains.items():
                if isinstance(folder, str):
                    store.objects[f"bucket/{index}/{name}"] = data
                else:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(data)
            found = await trainer.restore(folder, missing_ok=last is None)
            if found is not None:
                assert found[0] >= (last or 0)
                await assert_at_step(trainer, found[1])
            await advance(trainer, 4)
            await trainer.save(folder, keep=1)  # which removes all that the killed one left
            names = [n.removeprefix(f"bucket/{index}/") for n in store.objects if f"/{index}/" in n]
            names = names or [str(path.relative_to(folder)) for path in contents(folder)]
            assert len(names) == 3 and {name[:13] for name in names} == {"step-00000004"}


def counting(params, x, *, state):
    state["seen"] += 1  # in place, as a plain layer may
    return x, state


def with_plain_state():
    first = pa.Layer(counting, state={"seen": np.zeros(2)}, jit=False)
    model = [first, pa.Layer(toy_model.scaled, {"w": np.ones((2, 3), "f4")}, state={"calls": 0.0})]
    return toy_model.small(model)


def sharded_optimizer():
    return toy_model.small(replicas=2, shard_optimizer=True)


@pytest.mark.parametrize(
    "make",
    [with_plain_state, toy_model.small, pytest.param(sharded_optimizer, marks=pytest.mark.full)],
)
async def test_a_background_save_has_nothing_of_the_steps_during_it(tmp_path, monkeypatch, make):
    go_on, write = threading.Event(), files.write
    async with make() as trainer:
        await trainer.step(ROWS, None)
        await trainer.save(tmp_path / "waited")
        monkeypatch.setattr(files, "write", lambda *args: go_on.wait(100) and write(*args))
        try:
            await trainer.save(tmp_path, keep=1, wait=False)
            losses = [(await trainer.step(ROWS, None)).loss for _ in range(2)]
            assert steps(tmp_path) == []
        finally:
            go_on.set()
        await trainer.saved()
        assert_same_bits(
            *(read_with_tensorstore(tmp_path / n) for n in ("step-00000001", "waited"))
        )
        await trainer.restore(tmp_path)
        assert [(await trainer.step(ROWS, None)).loss for _ in range(2)] == losses
