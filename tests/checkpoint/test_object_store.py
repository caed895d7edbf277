"""Checkpoints at a URL: in a store in memory, and through gcsfs and s3fs to local servers."""

import asyncio
import os
import socket
import tempfile
import threading
from pathlib import Path

import pytest

import pipeactor as pa
from pipeactor.checkpoint import arguments
from pipeactor.checkpoint.format import locations, manifest, revisions
from tests.checkpoint import fake_gcs
from tests.checkpoint.test_all_or_nothing import ONE, assert_at_step, tiny
from tests.scale import isolation


@pytest.mark.quick
async def test_layers_in_a_store_that_fails_and_is_damaged(store, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    url = "az://bucket/my run/"
    async with tiny() as trainer:
        assert await trainer.restore(url, missing_ok=True) is None
        for _ in range(2):
            await trainer.save(url, (await trainer.step(*ONE)).step)
        before = dict(store.objects)
        assert len({name.split("/")[2] for name in before}) == 2  # a manifest and its data
        current = manifest.read(locations.locate(url)).revision
        await trainer.step(*ONE)

        for suffix in ("zarr.json", ".draft", "pipeactor.json"):

            def refuse(name, suffix=suffix):
                if name.endswith(suffix) and current not in name:
                    store.before_change = None
                    raise RuntimeError("403 quota exceeded")

            store.before_change = refuse
            with pytest.raises(pa.CheckpointError, match=r"az://bucket/my run.*quota exceeded"):
                await trainer.save(url)
            await assert_at_step(trainer, await trainer.restore(url))
            assert before.items() <= store.objects.items()

        store.unreachable = True
        with pytest.raises(pa.CheckpointError, match="503"):
            await trainer.restore(url, missing_ok=True)
        store.unreachable = False

        name = max(before, key=len)
        store.objects[name] += b" "
        with pytest.raises(pa.CheckpointError, match=f"az://{name} is damaged"):
            await trainer.restore(url)
        store.objects["bucket/my run/notes.txt"] = b"mine"
        with pytest.raises(pa.CheckpointError, match=r"holds notes\.txt"):
            await trainer.save(url)
    assert not list(tmp_path.glob("pipeactor-staging-*"))
    store.objects["bucket/my run 2/notes.txt"] = b"mine"
    arguments.remove(arguments.join("az://bucket/", "my run"))
    assert list(store.objects) == ["bucket/my run 2/notes.txt"]


async def test_a_store_is_reached_in_the_same_way_where_tensorflow_is_installed(
    store, tmp_path, monkeypatch
):
    (tmp_path / "tensorflow.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    epath = pytest.importorskip("etils.epath")
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: True)
    url = epath.Path("az://bucket/run")
    async with tiny() as trainer:
        assert await trainer.restore(url, missing_ok=True) is None
        await trainer.save(url, (await trainer.step(*ONE)).step, keep=1)
        await trainer.step(*ONE)
        await assert_at_step(trainer, await trainer.restore(url))


@pytest.mark.parametrize("deletes_folders", [True, False])
async def test_folders_that_a_store_keeps_mislead_nothing(store, deletes_folders):
    store.folders, store.deletes_folders, url = set(), deletes_folders, "az://bucket/run"

    def steps(names):
        return sorted({name.split("/")[2][-1] for name in names if name.count("/") > 1})

    async with tiny() as trainer:
        for _ in range(4):
            await trainer.save(url, (await trainer.step(*ONE)).step, keep=2)
        assert steps(store.objects) == ["3", "4"]
        assert steps(store.folders) == list("34" if deletes_folders else "1234")
        arguments.remove(f"{url}/step-00000004")
        await assert_at_step(trainer, await trainer.restore(url))
        assert trainer.step_count == 3

        store.objects.clear()  # as the store's own tools delete a run
        assert await trainer.restore(url, missing_ok=True) is None
        await trainer.save(url, 3)
        await trainer.step(*ONE)
        await assert_at_step(trainer, await trainer.restore(url))


async def test_the_loop_runs_while_the_snapshots_are_deleted(store, monkeypatch):
    loop, answered, remove = asyncio.get_running_loop(), [], arguments.remove

    def remove_once_the_loop_answers(folder):
        loop.call_soon_threadsafe((event := threading.Event()).set)
        answered.append(event.wait(20))
        remove(folder)

    async with tiny(restarts=1, snapshot_dir="az://bucket/snapshots") as trainer:
        await trainer.step(*ONE)
        assert store.objects
        monkeypatch.setattr(arguments, "remove", remove_once_the_loop_answers)
    assert answered and all(answered) and not store.objects


@pytest.mark.parametrize("finishes", [True, False])
@pytest.mark.parametrize("moment", range(5))
def test_a_save_that_freezes_while_it_commits_can_do_no_harm(store, moment, finishes):
    """It freezes before one of its requests, while another save begins and maybe finishes."""
    folder, requests = locations.locate("az://bucket/run"), []
    old, slow, quick = (manifest.Manifest(revisions.new_name(), 0, n, 0, 0, {}) for n in range(3))
    part = {"all": {"files": {"data": [0, ""]}}}
    old, slow, quick = (each._replace(parts=part) for each in (old, slow, quick))

    def fill(new):
        revisions.begin(folder, new.revision)
        store.objects[f"bucket/run/{new.revision}/all/data"] = b""

    def overtake(name):
        requests.append(name)
        if len(requests) > moment:
            store.before_change = None
            fill(quick)
            if finishes:
                revisions.commit(folder, quick)

    fill(old)
    revisions.commit(folder, old)
    fill(slow)
    store.before_change = overtake
    try:
        revisions.commit(folder, slow)
        expected = slow
    except pa.CheckpointError as error:
        assert "overtaken" in str(error)
        revisions.discard(folder, [slow.revision])
        expected = old
    assert store.before_change is None
    assert manifest.read(folder) == (expected := quick if finishes else expected)
    assert f"bucket/run/{expected.revision}/all/data" in store.objects


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("https://host/run", "a URL with one of gs://"),
        (Path("gs://bucket/run"), "pass the URL as a str"),
        ("gs://", "must name a bucket"),
        ("s3://bucket/run[1]", r"hold no \* \? \["),
        ("gs://bucket/a/../b", "hold no"),
    ],
)
def test_a_url_that_could_mean_something_else_is_refused(folder, message):
    with pytest.raises(ValueError, match=message):
        arguments.folder("folder", folder)


@pytest.mark.full
@pytest.mark.privileged
def test_stage_processes_reach_a_server_through_gcsfs():
    isolation.run(fake_gcs.run)  # cloud clients look for outside hosts


async def through_s3fs():
    import s3fs
    from moto.server import ThreadedMotoServer

    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    os.environ |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "testing")
    (client := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bucket")
    for name, data in fake_gcs.FILES_OF_THE_USER.items():
        client.call_s3("put_object", Bucket="bucket", Key=name, Body=data)
    await fake_gcs.use(
        "s3://bucket",
        lambda: [name.removeprefix("bucket/") for name in client.find("bucket")],
    )


@pytest.mark.full
@pytest.mark.privileged
def test_stage_processes_reach_a_server_through_s3fs():
    isolation.run(through_s3fs)
