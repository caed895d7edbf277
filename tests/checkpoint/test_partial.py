"""Checkpoints that hold a part of a model, and restores that take a part of a checkpoint."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from pipeactor.checkpoint.format import manifest
from tests.checkpoint import toy, toy_model
from tests.checkpoint.stored import read_with_orbax, read_with_tensorstore
from tests.checkpoint.test_all_or_nothing import ONE, contents
from tests.support import assert_same_bits

FIXTURES = Path(__file__).parent


def adapted(params, x):
    return x + (params["base"].sum() + params["adapter"].sum())


def adapter(kind, base, **options):
    """Each step on `ONE` takes the learning rate from every entry of the adapter."""
    params = {"base": np.asarray(base, np.float32), "adapter": np.zeros(2, np.float32)}
    trainable = {"base": False, "adapter": True}
    if kind == "model":
        model, options["example"] = pa.Model(adapted, params, trainable=trainable), ONE[0]
    else:
        model = [pa.Layer(adapted, params, trainable=trainable)]
    rates = optax.sgd(lambda count: 10.0**count)
    return pa.Trainer(
        model, lambda y, _: y.mean(), rates, stages=1, launcher=pa.InProcess(), **options
    )


async def values(trainer):
    """The first entries of the adapter and of the base."""
    return [round(float(leaf[0]), 3) for leaf in jax.tree.leaves(await trainer.params())]


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["layers", "model"])
async def test_adapters_alone_are_saved_and_restored_onto_a_base(tmp_path, kind):
    base = np.full(64, 7, np.float32)
    async with adapter(kind, base) as trainer:
        await trainer.step(*ONE)
        await trainer.save(tmp_path / "whole")
        await trainer.save(tmp_path / "part", "extra", only="trainable", wait=False)
    for name, has_base in [("whole", True), ("part", False)]:
        assert any("base" in leaf for leaf in read_with_tensorstore(tmp_path / name)) == has_base
        # Older releases refuse a higher number, and would take the new fields for damage.
        assert json.loads((tmp_path / name / manifest.NAME).read_text())["format"] == 4

    windows = shutil.copytree(tmp_path / "part", tmp_path / "windows")
    for path in contents(windows):
        if path.suffix == ".json":
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
        (path.parent / "Thumbs.db").touch()
        (path.parent / f"._{path.name}").touch()
    async with adapter(kind, base + 1) as trainer:
        with pytest.raises(pa.CheckpointError, match=r"the values of params\['base'\].* differ"):
            await trainer.restore(tmp_path / "part")
        without_digests = sorted((FIXTURES / "format-3").iterdir())
        for folder in [tmp_path / "part", windows, *without_digests]:
            assert await trainer.restore(folder, strict=folder in without_digests) == "extra"
            assert (trainer.step_count, await values(trainer)) == (1, [-1, 8])
            await trainer.step(*ONE)
            assert await values(trainer) == [-11, 8]

    async with adapter(kind, base[:5]) as trainer:
        for strict in (True, False):
            with pytest.raises(pa.CheckpointError, match=r"params\['base'\].*\[64\] there.*\[5\]"):
                await trainer.restore(tmp_path / "part", strict=strict)
        assert await values(trainer) == [0, 7]


@pytest.mark.parametrize("kind", ["layers", "model"])
async def test_without_the_optimizer_the_schedule_the_count_and_the_seed_stay(tmp_path, kind):
    async with adapter(kind, np.zeros(64), seed=5) as trainer:
        await trainer.step(*ONE)
        await trainer.step(*ONE)
        assert await trainer.restore(FIXTURES / "format-3" / kind, optimizer=False) == "extra"
        assert (trainer.step_count, await values(trainer)) == (2, [-1, 0])
        await trainer.step(*ONE)
        assert await values(trainer) == [-101, 0]  # the third rate, not the checkpoint's second
        await trainer.save(tmp_path)
        assert manifest.read(tmp_path).seed == 5


async def test_layers_keep_the_leaves_that_a_checkpoint_lacks(tmp_path, caplog):
    layers, new = toy.layers(draw=1), np.full(8, 3, np.float32)
    layers[1] = pa.Layer(toy.block, {"w": new * np.eye(8, dtype="f4"), "added": new})
    layers[2] = pa.Layer(toy.centre, new, state={"mean": new, "count": 0, "added": 4})
    layers.append(pa.Layer(lambda p, x, *, state: (x, state), {"last": new}, state=[new]))
    async with toy.trainer(layers) as trainer:
        with pytest.raises(pa.CheckpointError, match="it has 4 layers"):
            await trainer.restore(FIXTURES / "format-1")
        await trainer.restore(FIXTURES / "format-1", strict=False)
        await trainer.save(tmp_path)
    old = read_with_orbax(FIXTURES / "format-1")  # with the optimizer's leaves
    del old["params[1]['frozen']"]
    kept = dict.fromkeys(["params[1]['added']", "params[4]['last']", "state[4][0]"], new)
    found = read_with_tensorstore(tmp_path)
    assert_same_bits({name: found[name] for name in old | kept}, old | kept)
    assert found["state[2]['added']"] == 4
    for name in ["params['added'] of layer 1", "state['added'] of layer 2", "params['last'] of"]:
        assert name in caplog.text
    assert "['w']" not in caplog.text


async def test_a_model_keeps_the_leaves_that_a_checkpoint_lacks(tmp_path, caplog):
    async with toy_model.small(params={"gone": np.ones(1, "f4")}, stages=1) as trainer:
        await trainer.step(toy_model.ROWS, None)
        await trainer.save(tmp_path / "old")
    new = np.full(3, 7, np.float32)
    async with toy_model.small(params={"added": new}, state={"more": new}) as trainer:
        with pytest.raises(pa.CheckpointError, match=r"params\['added'\].*strict=False"):
            await trainer.restore(tmp_path / "old")
        await trainer.restore(tmp_path / "old", strict=False)
        await trainer.save(tmp_path / "new")
        assert (await trainer.step(toy_model.ROWS, None)).step == 2
    old = {n: x for n, x in read_with_tensorstore(tmp_path / "old").items() if "gone" not in n}
    kept = {"params['added']": new, "state['more']": new, "optimizer[0].trace['added']": 0 * new}
    assert_same_bits(read_with_tensorstore(tmp_path / "new"), old | kept)
    assert all(name in caplog.text for name in kept) and "['w']" not in caplog.text


def sharded_layers(draw):
    return toy.layers(draw=draw, specs={"w": P(None, "model"), "frozen": P("model")})


def sharded_model(draw):
    specs = {"table": None, "blocks": {"w": P(None, None, "model"), "frozen": P(None, "model")}}
    return pa.Model(**toy_model.arguments(draw), specs=specs)


@pytest.mark.full
@pytest.mark.parametrize(
    ("make", "model"), [(toy.trainer, sharded_layers), (toy_model.trainer, sharded_model)]
)
async def test_adapters_in_the_background_from_shards_and_replicas(tmp_path, make, model):
    options = {"stages": 1, "shards": 2, "replicas": 2, "shard_optimizer": True, "microbatches": 1}
    async with make(model(0), launcher=pa.Local(), **options) as split, make(model(1)) as plain:
        await toy.train(split, 2)
        await split.save(tmp_path / "whole")
        await split.save(tmp_path / "part", only="trainable", keep=1, wait=False)
        losses = await toy.train(split, 4)
        await split.saved()

        await plain.restore(tmp_path / "whole", optimizer=False)
        await toy.train(plain, 1)  # only the frozen leaf is still as it was saved
        await plain.restore(tmp_path / "part")
        await plain.save(tmp_path / "again")
        assert_same_bits(*(read_with_tensorstore(tmp_path / name) for name in ("again", "whole")))
        await split.restore(tmp_path / "part", strict=False)
        assert await toy.train(split, 4) == losses
