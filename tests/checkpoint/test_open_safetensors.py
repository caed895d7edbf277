"""`open_safetensors` gives what the library stored, and nobody reads more than they need."""

import json
import logging
import os
import pickle
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import pipeactor as pa
from pipeactor.checkpoint.safetensors import reader
from pipeactor.frontend.layout import Part
from pipeactor.frontend.traced.initialization import make_parts
from pipeactor.ir import stored
from tests.support import assert_close, assert_same_bits

L, D = 4, 8
INDEX = "model.safetensors.index.json"
X = np.arange(6).reshape(2, 3)


def drawn(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"table": (6, D), "bias": (L, D)} | {f"h.{i}.w": (D, D) for i in range(L)}
    return {n: (random.normal(size=s) / 3).astype(jnp.bfloat16) for n, s in shapes.items()}


def write(folder, tensors, count=3):
    places = {
        name: f"model-{i % count + 1:05}-of-{count:05}.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(places.values()):
        save_file({n: a for n, a in tensors.items() if places[n] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def params_from(weights):
    blocks = {"w": jnp.stack([weights[f"h.{i}.w"].T for i in range(L)]), "b": weights["bias"]}
    return jax.tree.map(jnp.float32, {"table": weights["table"], "blocks": blocks})


def predict(params, ids):
    def block(x, own):
        return x + jnp.tanh(x @ own["w"] + own["b"]), None

    return jax.lax.scan(block, params["table"][ids], params["blocks"])[0] @ params["table"].T


@pytest.fixture
def reads(monkeypatch):
    """Each read in this process: the thread, the tensor's name, and its rows."""
    found, values = [], stored._values

    def noted(array, box):
        found.append((threading.current_thread(), array.name, box and box[0]))
        return values(array, box)

    monkeypatch.setattr(stored, "_values", noted)
    return found


@pytest.mark.quick
async def test_each_stage_reads_its_own_tensors_and_rows_and_the_caller_none(tmp_path, reads):
    weights = pa.open_safetensors(write(tmp_path, tensors := drawn()))
    model = pa.Model(predict, init=lambda key: params_from(weights))
    pipe = pa.Pipeline(model, stages=2, example=X, launcher=pa.InProcess())
    assert not reads
    async with pipe:
        assert_same_bits(await pipe.params(), params_from(tensors))
        assert_close(await pipe(X), predict(params_from(tensors), X))
    by_thread = {thread: sorted(r[1:] for r in reads if r[0] is thread) for thread, *_ in reads}
    assert threading.current_thread() not in by_thread
    assert sorted(by_thread.values()) == [
        [("bias", (a, a + 2)), (f"h.{a}.w", (0, D)), (f"h.{a + 1}.w", (0, D)), ("table", (0, 6))]
        for a in (0, 2)
    ]


@pytest.mark.full
async def test_a_frozen_table_is_read_once_by_a_stage_that_has_both_ends(tmp_path, reads):
    weights = pa.open_safetensors(write(tmp_path, tensors := drawn()))

    def make(weights):
        return params_from(weights) | {"table": weights["table"]}

    def fn(params, ids):
        return predict(params | {"table": params["table"].astype("f4")}, ids)

    model = pa.Model(fn, init=lambda key: make(weights), trainable={"table": False, "blocks": True})
    options = {"stages": 2, "schedule": "zb-v", "example": X, "launcher": pa.InProcess()}
    async with pa.Trainer(model, lambda y, _: (y**2).mean(), optax.sgd(1), **options) as trainer:
        await trainer.step(X, None)
        start = make(tensors)
        grads = jax.grad(lambda params: (fn(params, X) ** 2).mean())(start)
        blocks = jax.tree.map(jnp.subtract, start["blocks"], grads["blocks"])
        assert_close(await trainer.params(), start | {"blocks": blocks}, atol=1e-5)
    assert [name for _, name, _ in reads].count("table") == 1


@pytest.mark.parametrize("kind", ["jit", "looks at a value", "compiled"])
def test_other_forms_of_init_read_no_more(kind, tmp_path, reads, caplog):
    weights = pa.open_safetensors(write(tmp_path, tensors := drawn()))

    def init(key):
        return params_from(weights)["blocks"]["w"] * (int(jnp.sqrt(1.0)) if "value" in kind else 1)

    def make(key):
        return make_parts(jax.jit(init) if kind == "jit" else init, key, [Part(0, 0, 2, 3)])

    with caplog.at_level(logging.WARNING):
        (part,) = (jax.jit(make) if kind == "compiled" else make)(jax.random.key(0))
    assert_same_bits(part, params_from(tensors)["blocks"]["w"][2:3])
    assert [name for _, name, _ in reads] == ["h.2.w"] and not caplog.text


@pytest.mark.parametrize("options", [{"devices": 2}, {"replicas": 2}, {"shards": 2}], ids=str)
@pytest.mark.sample("{'devices': 2}")
async def test_meshes_and_processes(options, tmp_path):
    weights = pa.open_safetensors(write(tmp_path, tensors := drawn()))
    specs = {"table": jax.P(None, "model"), "blocks": {"w": jax.P(None, "model"), "b": None}}
    model = pa.Model(predict, init=lambda key: params_from(weights), specs=specs)
    launcher = pa.InProcess() if "devices" in options else pa.Local()
    async with pa.Pipeline(model, stages=2, example=X, launcher=launcher, **options) as pipe:
        assert_same_bits(await pipe.params(), params_from(tensors))


async def test_a_list_of_layers(tmp_path, reads):
    weights = pa.open_safetensors(write(tmp_path, tensors := drawn()))

    def layer(name):
        return pa.Layer(lambda w, x: x @ w, init=lambda key: weights[name].astype("f4"))

    options = {"stages": 2, "launcher": pa.InProcess(), "example": np.ones(D)}
    async with pa.Pipeline([layer("h.0.w"), layer("h.1.w")], **options) as pipe:
        assert_same_bits(await pipe.params(), [tensors[f"h.{i}.w"].astype("f4") for i in (0, 1)])
    assert sorted(name for _, name, _ in reads) == ["h.0.w", "h.1.w"]
    with pytest.raises(pa.StageError, match=r"has no tensor 'h\.9\.w'"):
        await pa.Pipeline([layer("h.0.w"), layer("h.9.w")], **options).start()


@pytest.mark.quick
def test_outside_a_trace_it_is_a_mapping_of_arrays(tmp_path, reads):
    kinds = ["bool", "int8", "uint16", "float16", "bfloat16", "float8_e4m3fn", "float32", "int64"]
    tensors = {kind: np.arange(6).reshape(2, 3).astype(kind) for kind in kinds}
    tensors |= {"scalar": np.array(3, "f4"), "empty": np.ones((0, 2), "f4")}
    save_file(tensors, file := tmp_path / "adapter.safetensors")
    weights = pa.open_safetensors(file)
    assert list(weights) == sorted(tensors) and "bool" in weights and "x" not in weights
    assert weights.get("x") is None and weights.files == [file] and not reads
    expected = jax.tree.map(jnp.asarray, tensors)
    for each in (weights, pickle.loads(pickle.dumps(weights)), pa.open_safetensors(tmp_path)):
        assert_same_bits(dict(each), expected)


def test_slices_along_any_axis_are_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_ENTRIES_AT_ONCE", 40)
    save_file({"w": (w := np.arange(100, dtype="f4").reshape(5, 4, 5))}, tmp_path / "w.safetensors")
    weights, parts = pa.open_safetensors(tmp_path), [Part(0, axis, 1, 4) for axis in range(3)]
    found = make_parts(lambda key: weights["w"], jax.random.key(0), parts)
    assert_same_bits(found, [part.of(w) for part in parts])


def test_a_missing_name_is_refused_before_any_stage_starts(tmp_path, reads):
    tensors = drawn()
    tensors["h.3.weight"] = tensors.pop("h.3.w")
    weights = pa.open_safetensors(write(tmp_path, tensors))
    with pytest.raises(KeyError, match=rf"{tmp_path} has no tensor 'h\.3\.w'; the nearest name"):
        pa.Pipeline(pa.Model(predict, init=lambda key: params_from(weights)), stages=2, example=X)
    assert not reads


SHARD = "model-00002-of-00003.safetensors"
DAMAGE = {
    "missing shard": (lambda f: (f / SHARD).unlink(), f"{SHARD}, which is missing"),
    "truncated": (
        lambda f: os.truncate(f / SHARD, (f / SHARD).stat().st_size - 1),
        f"{SHARD} is cut short",
    ),
    "empty": (lambda f: os.truncate(f / SHARD, 0), f"{SHARD} is cut short"),
    "git lfs": (
        lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
        f"{SHARD} is only a pointer of Git LFS",
    ),
    "wrong shard": (lambda f: save_file({}, f / SHARD), f"bias is in .*{SHARD}, which lacks it"),
    "broken index": (lambda f: (f / INDEX).write_text("{"), f"{INDEX} is not valid JSON"),
    "other index": (lambda f: (f / INDEX).write_text("[]"), f'{INDEX} has no "weight_map"'),
    "no index and a gap": (
        lambda f: [(f / name).unlink() for name in (INDEX, SHARD)],
        "not clear what holds the model",
    ),
    "no weights": (lambda f: [p.unlink() for p in f.iterdir()], "has no model.safetensors"),
    "no folder": (shutil.rmtree, "No such file"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_folder_is_refused_when_it_is_opened(name, tmp_path):
    damage, message = DAMAGE[name]
    damage(write(tmp_path, drawn()))
    with pytest.raises(pa.CheckpointError, match=message):
        pa.open_safetensors(tmp_path)


def test_a_folder_that_was_saved_twice_gives_what_transformers_takes(tmp_path):
    write(tmp_path, drawn(1) | {"dropped": np.ones(1, "f4")}, count=4)
    write(tmp_path, drawn(2), count=2)
    assert_same_bits(dict(pa.open_safetensors(tmp_path)), drawn(2))
    save_file(drawn(3), tmp_path / "model.safetensors")
    assert_same_bits(dict(pa.open_safetensors(tmp_path)), drawn(3))
    assert_same_bits(dict(pa.open_safetensors(tmp_path / INDEX)), drawn(2))


def test_symbolic_links_as_in_the_hubs_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for number, file in enumerate(sorted(write(blobs, drawn()).iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
    for path in (snapshot, snapshot / INDEX):
        assert_same_bits(dict(pa.open_safetensors(path)), drawn())
    (snapshot / INDEX).unlink()  # a download of *.safetensors alone
    assert_same_bits(dict(pa.open_safetensors(snapshot)), drawn())


def test_a_file_that_changes_after_it_was_opened_is_refused(tmp_path):
    save_file(drawn(1), file := tmp_path / "model.safetensors")
    os.utime(file, (0, 0))
    weights = pa.open_safetensors(tmp_path)
    before = weights["table"]
    with file.open("r+b") as opened:
        opened.seek(-L * D * D, os.SEEK_END)
        opened.write(bytes(L * D * D))
    assert_same_bits(before, drawn(1)["table"])
    with pytest.raises(pa.CheckpointError, match=r"model\.safetensors has changed since"):
        weights["table"]


def test_another_host_may_have_a_copy_of_the_files(tmp_path, monkeypatch):
    weights = pa.open_safetensors(write(tmp_path, drawn()))
    for file in weights.files:
        os.utime(file, (0, 0))
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["Linux", "other", "", "", ""]))
    assert_same_bits(dict(weights), drawn())
