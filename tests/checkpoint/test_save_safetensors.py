"""`save_safetensors` writes what `convert(params)` gives in one process, a piece at a time."""

import asyncio
import errno
import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import pipeactor as pa
from pipeactor.checkpoint.format import files
from pipeactor.checkpoint.safetensors.writer import SafetensorsWriter
from pipeactor.params import conversion, remote_arrays
from tests.support import Losable, assert_close, assert_same_bits

L, D, V = 6, 8, 32
INDEX = "model.safetensors.index.json"
X = np.arange(8).reshape(4, 2)
HERE = pa.InProcess()


def drawn():
    def draw(*shape):
        return (random.normal(size=shape) / 3).astype(np.float32)

    random = np.random.default_rng(0)
    blocks = {"w": draw(L, D, D).astype(jnp.bfloat16), "a": draw(L, D, 2), "b": draw(L, 2, D)}
    return {"table": draw(V, D), "blocks": blocks, "gain": draw()}


def predict(params, ids):
    def block(x, own):
        return x + jnp.tanh(x @ own["w"] + x @ own["a"] @ own["b"]), None

    x, _ = jax.lax.scan(block, params["table"][ids], params["blocks"])
    return params["gain"] * x @ params["table"].T


def loss(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def trainer_of(init=None, specs=None, **options):
    trainable = {"table": True, "gain": True, "blocks": {"w": False, "a": True, "b": True}}
    model = pa.Model(
        predict, None if init else drawn(), init=init, trainable=trainable, specs=specs
    )
    options = {"stages": 3, "launcher": HERE, "microbatches": 1, **options}
    return pa.Trainer(model, loss, optax.sgd(0.5), example=X, example_targets=X, **options)


def pipeline_of(params=None):
    return pa.Pipeline(pa.Model(predict, params or drawn()), stages=3, example=X, launcher=HERE)


def dotted(params):
    blocks = {f"blocks.{name}": array for name, array in params["blocks"].items()}
    return blocks | {"table": params["table"], "gain": params["gain"]}


def merged(params):
    w, a, b = (params["blocks"][name] for name in "wab")
    return {f"h.{i}": (w + a @ b)[i].T for i in range(L)} | {"head": params["table"].T}


def load(folder):
    """As `transformers` does it."""
    if (folder / "model.safetensors").is_file():
        return load_file(folder / "model.safetensors")
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    shards = {file: load_file(folder / file) for file in set(places.values())}
    assert places == {name: file for file, tensors in shards.items() for name in tensors}
    return {name: shards[file][name] for name, file in places.items()}


@pytest.fixture
def fetches(monkeypatch):
    """The bytes that each request brings to the caller, with pieces as small as the model is."""
    found, fetch = [], remote_arrays.fetch_slices

    async def noted(*args):
        arrays = await fetch(*args)
        found.append(sum(array.nbytes for array in arrays))
        return arrays

    monkeypatch.setattr(remote_arrays, "fetch_slices", noted)
    monkeypatch.setattr(conversion, "PIECE_BYTES", 4 * D * D)
    monkeypatch.setattr(files, "_BATCH_BYTES", 1)
    return found


def by_layer(fn):
    return lambda params: {f"h.{i}": fn(params["blocks"], i) for i in range(L)}


CONVERSIONS = {
    "default": None,
    "merged": merged,
    "jitted": jax.jit(merged),
    "merged by layer": by_layer(lambda p, i: p["w"][i] + p["a"][i] @ p["b"][i]),
    "merged and stacked": lambda p: {"w": p["blocks"]["w"] + p["blocks"]["a"] @ p["blocks"]["b"]},
    "mapped": by_layer(lambda p, i: jax.lax.map(lambda own: own["a"] @ own["b"], p)[i]),
    "two axes": by_layer(lambda p, i: p["w"][i - L, ::2, 3:]),
    "a range across stages": lambda p: {"w": p["blocks"]["w"][1:5].astype("f2")},
    "iterated": lambda p: {str(i): w.T for i, w in enumerate(p["blocks"]["w"].astype("f4"))},
    "split": by_layer(lambda p, i: jnp.split(p["w"], 2, -1)[1][i]),
    "heads permuted": by_layer(lambda p, i: p["w"].reshape(L, 2, -1, D).swapaxes(1, 2)[i].ravel()),
    "joined": by_layer(lambda p, i: jnp.concatenate([p["a"].mT, p["b"]], 1)[i]),
    "taken": by_layer(lambda p, i: jnp.take(p["w"], i, 0)),
    "dynamic index": by_layer(lambda p, i: jax.lax.dynamic_index_in_dim(p["w"], i, 0, False)),
    "rows permuted": by_layer(lambda p, i: p["w"][i][np.arange(D)[::-1]]),
    "padded": lambda p: {"table": jnp.concatenate([p["table"], jnp.zeros((3, D))])},
    "tied and constant": lambda p: {
        "a": p["table"],
        "b": p["table"],
        "c": np.arange(3, dtype="i2"),
    },
}


@pytest.mark.parametrize("names", [list(CONVERSIONS)[:3], list(CONVERSIONS)[3:]], ids=["a", "b"])
@pytest.mark.sample("a")
@pytest.mark.quick
async def test_each_tensor_is_made_from_little_more_than_its_own_slices(names, tmp_path, fetches):
    params = jax.tree.map(jnp.asarray, drawn())
    async with pipeline_of() as pipe:
        for name in names:
            fetches.clear()
            await pipe.save_safetensors(tmp_path, convert := CONVERSIONS[name])
            expected, actual = dict((convert or dotted)(params)), load(tmp_path)
            assert_close(actual, expected)
            assert {n: a.dtype for n, a in actual.items()} == {
                n: a.dtype for n, a in expected.items()
            }
            assert max(fetches) <= 4 * D * D, name  # which is a tenth of the model


async def test_what_cannot_be_divided_is_fetched_once(tmp_path, fetches):
    def convert(params):
        return {str(i): params["blocks"]["w"][i, np.arange(D)[::-1]] for i in range(L)}

    async with pipeline_of() as pipe:
        await pipe.save_safetensors(tmp_path, convert)
    assert_same_bits(load(tmp_path), convert(drawn()))
    assert fetches == [drawn()["blocks"]["w"].nbytes]


SPECS = {"table": jax.P("model"), "gain": None, "blocks": jax.P(None, "model")}
GRIDS = {
    "replicas": {"replicas": 2, "stages": 2, "shard_optimizer": True},
    "mesh": {"devices": 2, "stages": 2, "specs": SPECS},
    "chunks": {"stages": 2, "schedule": "zb-v", "microbatches": 4},
    "shards": {"shards": 2, "stages": 2, "specs": SPECS, "launcher": pa.Local()},
}


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.full
async def test_it_has_the_weights_between_the_steps_around_it(grid, tmp_path, fetches):
    params = drawn()
    grads = jax.jit(jax.grad(lambda params: loss(predict(params, X), X)))(params)
    trained = jax.tree.map(lambda p, g: p - 0.5 * g if p.dtype == "f4" else p, params, grads)
    async with trainer_of(**GRIDS[grid]) as trainer:
        export = trainer.save_safetensors(tmp_path, merged, max_shard_size="600B")
        await asyncio.gather(trainer.step(X, X), export, trainer.step(X, X))
    assert_close(load(tmp_path), merged(trained), atol=1e-5)
    assert json.loads((tmp_path / INDEX).read_text())["metadata"]["total_size"] == 4 * D * (
        L * D + V
    )


def test_a_list_of_layers_without_await(tmp_path, fetches):
    table, ids = drawn()["table"], np.array([2**40, 1])
    layers = [
        pa.Layer(lambda _, x: x, {"ids": ids, "words": ["a"]}, jit=False),
        pa.Layer(lambda p, x: p[0][x], (pa.Shared("table", table), jax.random.key(3), 2.0)),
        pa.Layer(lambda _, x: x),
        pa.Layer(lambda p, x: x @ p.T, pa.Shared("table", table), trainable=True),
    ]
    with pa.blocking.Pipeline(layers, stages=2, launcher=HERE) as pipe:
        pipe.save_safetensors(tmp_path / "new" / "folder")
        pipe.save_safetensors(tmp_path / "one.safetensors", lambda p: {"t": p[3] * p[1][2]})
    key = jax.random.key_data(jax.random.key(3))
    expected = {"0.ids": ids, "1.0": table, "1.1": key, "3": table}
    assert_same_bits(load(tmp_path / "new" / "folder"), expected)
    assert_same_bits(load_file(tmp_path / "one.safetensors"), {"t": 2 * table})


@pytest.mark.full
async def test_an_nnx_module_has_its_batch_statistics(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    x = X.astype(np.float32)
    options = {"stages": 2, "example": x, "launcher": HERE, "microbatches": 1}
    async with pa.Trainer(pa.Model(module), lambda y, _: y.mean(), optax.sgd(0), **options) as t:
        await t.step(x, None)
        await t.save_safetensors(tmp_path)
    module(x)
    state = nnx.to_flat_state(nnx.state(module))
    assert_close(load(tmp_path), {".".join(map(str, path)): v[...] for path, v in state})


async def test_a_convert_that_does_not_fit_is_refused_and_nothing_is_written(tmp_path):
    async with pipeline_of() as pipe:
        for convert, error, message in [
            (lambda p: p, TypeError, "an array for each name, but 'blocks' is a dict"),
            (lambda p: [p["table"]], TypeError, "must return a dict of arrays, not list"),
            (lambda p: {0: p["table"]}, TypeError, "with a str, not with 0"),
            (lambda p: {}, ValueError, "no tensor to save"),
            (lambda p: {"t": p["tabel"]}, KeyError, "tabel"),
            (lambda p: {"t": np.asarray(p["table"])}, TypeError, "must use jax.numpy"),
            (lambda p: {"t": p["table"].astype("int4")}, TypeError, "t has the dtype int4"),
            (lambda p: {"__metadata__": p["table"]}, ValueError, "keeps the name"),
            ({}, TypeError, "convert must be"),
        ]:
            with pytest.raises(error, match=message):
                await pipe.save_safetensors(tmp_path / "model", convert)
        with pytest.raises(ValueError, match="must be on a file system"):
            await pipe.save_safetensors("s3://bucket/model")
        assert not list(tmp_path.iterdir())
        (tmp_path / "file").touch()
        with pytest.raises(pa.CheckpointError, match=r"cannot write .*file"):
            await pipe.save_safetensors(tmp_path / "file")


def tensors_of(value):
    return {name: np.full(4, value, np.float32) for name in "abcdef"}


def write(folder, value, shards):
    writer = SafetensorsWriter(folder, tensors := tensors_of(value), 96 // shards)
    try:
        writer.begin()
        for name, array in tensors.items():
            writer.write(name, 0, array)
        writer.publish()
    finally:
        writer.close()


@pytest.mark.parametrize(("before", "after"), [*itertools.product([1, 2, 3], repeat=2)])
def test_a_reader_finds_the_old_or_the_new_model_wherever_the_writer_is_killed(
    before, after, tmp_path, monkeypatch
):
    folder, moments = tmp_path / "model", []
    write(folder, 1, before)
    (folder / "config.json").write_text("{}")
    save_file(tensors_of(0), folder / "adapter.safetensors")

    def after_a_copy(change):
        def run(*args, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return change(*args, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "hardlink_to"):
            patch.setattr(Path, name, after_a_copy(getattr(Path, name)))
        write(folder, 2, after)
    found = [{float(x) for a in load(each).values() for x in a} for each in [*moments, folder]]
    assert found == [{1}] * found.count({1}) + [{2}] * found.count({2}) and found[0] != found[-1]
    shards = [f"model-0000{i + 1}-of-0000{after}.safetensors" for i in range(after)]
    own = [*shards, INDEX] if after > 1 else ["model.safetensors"]
    for each in [*moments, folder]:  # the next export leaves nothing of the one that was killed
        write(each, 3, after)
        assert_same_bits(load(each), tensors_of(3))
        assert sorted(os.listdir(each)) == ["adapter.safetensors", "config.json", *own]


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    for value in (1, 2):
        write(tmp_path, value, 2)
        assert_same_bits(load(tmp_path), tensors_of(value))
        assert len(os.listdir(tmp_path)) == 3


def test_links_into_the_hubs_cache_are_replaced_and_their_targets_stay(tmp_path):
    write(tmp_path / "blobs", 1, 2)
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in (tmp_path / "blobs").iterdir():
        (snapshot / file.name).symlink_to(file)
    write(snapshot, 2, 2)
    assert_same_bits([load(tmp_path / "blobs"), load(snapshot)], [tensors_of(1), tensors_of(2)])


@pytest.mark.parametrize("fault", ["full disk", "cancelled", "lost stage", "another export"])
async def test_the_earlier_export_is_whole_after_a_failure(fault, tmp_path, fetches, monkeypatch):
    write(tmp_path, 1, 2)
    listing, launcher, real = sorted(os.listdir(tmp_path)), Losable(), SafetensorsWriter.write
    halfway, resume = threading.Event(), threading.Event()

    def write_rows(writer, name, *rows):
        if name == "table":
            halfway.set()
            assert resume.wait(60)
            if fault == "full disk":
                writer._places[name] = Path("/dev/full"), 0
        real(writer, name, *rows)

    monkeypatch.setattr(SafetensorsWriter, "write", write_rows)
    model = pa.Model(predict, drawn())
    async with pa.Pipeline(model, stages=2, example=X, launcher=launcher) as pipe:
        export = asyncio.create_task(pipe.save_safetensors(tmp_path))
        assert await asyncio.to_thread(halfway.wait, 60)
        if fault == "another export":
            with pytest.raises(pa.CheckpointError, match="another export is writing"):
                write(tmp_path, 2, 2)
        if fault == "lost stage":
            await launcher.lose(1)
        elif fault != "full disk":
            export.cancel()
        resume.set()
        errors = {"full disk": pa.CheckpointError, "lost stage": pa.StageLost}
        with pytest.raises(errors.get(fault, asyncio.CancelledError)):
            await export
        assert sorted(os.listdir(tmp_path)) == listing
        assert_same_bits(load(tmp_path), tensors_of(1))
        if fault != "lost stage":
            assert_close(await pipe(X), predict(drawn(), X))


@pytest.mark.parametrize("options", [{"restarts": 2}, {"min_stages": 1}], ids=["restart", "fewer"])
@pytest.mark.full
async def test_a_recovery_during_and_after_an_export_into_the_source(
    options, tmp_path, fetches, monkeypatch
):
    save_file(jax.tree.map(np.asarray, dotted(drawn())), tmp_path / "model.safetensors")
    weights, launcher, real = pa.open_safetensors(tmp_path), Losable(), SafetensorsWriter.write
    halfway, resume = threading.Event(), threading.Event()

    def init(key):
        blocks = {name: weights[f"blocks.{name}"] for name in "wab"}
        return {"table": weights["table"], "gain": weights["gain"], "blocks": blocks}

    def write_rows(*args):
        halfway.set()
        assert resume.wait(120)
        real(*args)

    monkeypatch.setattr(SafetensorsWriter, "write", write_rows)
    async with trainer_of(init, launcher=launcher, **options) as trainer:
        await trainer.step(X, X)
        trained = await trainer.params()
        export = asyncio.create_task(trainer.save_safetensors(tmp_path, max_shard_size=1000))
        assert await asyncio.to_thread(halfway.wait, 60)
        await launcher.lose(1)
        await trainer.stats()  # it waits for the recovery
        resume.set()
        await export
        assert_close(load(tmp_path), dotted(trained))
        await launcher.lose(0)
        assert_close(await trainer.params(), trained)
