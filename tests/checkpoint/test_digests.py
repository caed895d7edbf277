"""Adapters are restored only onto the frozen weights that they were trained on."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.checkpoint.format.digests import add_up, digest
from pipeactor.checkpoint.format.zarr import LeafRange
from tests import oracle
from tests.support import assert_same_bits

X, TARGETS = oracle.batch(4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "complex128"])
def test_slices_add_up_to_the_digest_and_every_change_shows(dtype):
    array = np.arange(24).reshape(2, 4, 3).astype(jnp.dtype(dtype))
    for axis, size in enumerate(array.shape):
        ranges = [LeafRange(axis, *pair, ()) for pair in [(0, 1), (1, size)]]
        pairs = zip(np.split(array, [1], axis), ranges, strict=True)
        assert add_up({0: digest(*pair)} for pair in pairs) == {0: digest(array)}
    assert digest(np.asfortranarray(array)) == digest(array)
    changed = [array, array[::-1], array[..., ::-1], -array]
    for bit in range(8 * array.nbytes):
        changed.append(array.copy())
        changed[-1].reshape(-1).view(np.uint8)[bit // 8] ^= 1 << bit % 8
    assert len(set(map(digest, changed))) == len(changed)


def scanned(params, x):
    return jax.lax.scan(lambda h, p: (oracle.dense(p, h), None), x, params)[0]


def init(key):
    return {"w": 0.1 + 0.3 * jax.random.normal(key, (4, 4, 4)), "b": jnp.zeros((4, 4))}


def trainer_of(stages, seed=0, layers=False, **options):
    arguments = {"init": init, "trainable": {"w": False, "b": True}}
    model = [pa.Layer(scanned, **arguments)] if layers else pa.Model(scanned, **arguments)
    options |= {"example": X, "example_targets": TARGETS, "launcher": pa.InProcess()}
    options |= {"stages": stages, "seed": seed, "microbatches": 1}
    return pa.Trainer(model, oracle.squared_error, optax.sgd(0.1), **options)


@pytest.mark.full
async def test_adapters_go_onto_the_same_base_under_any_cut_and_onto_no_other(tmp_path):
    async with trainer_of(2, replicas=2) as model, trainer_of(1, layers=True) as layer:
        for name, trainer in [("model", model), ("layer", layer)]:
            await trainer.step(X, TARGETS)
            await trainer.save(tmp_path / name, only="trainable", wait=name == "model")
        await layer.restore(tmp_path / "model")
        trained = await model.params()
        assert_same_bits(await layer.params(), [trained])

    async with trainer_of(3, seed=1) as trainer:
        drawn = await trainer.params()
        nearly = trained["w"].copy()
        nearly[-1, -1, -1] = np.nextafter(nearly[-1, -1, -1], np.float32(9))
        for base, name in itertools.product([drawn["w"], nearly], ["model", "layer"]):
            await trainer.set_params({"w": base, "b": None})
            with pytest.raises(pa.CheckpointError, match=r"params\['w'\] differ.*strict=False"):
                await trainer.restore(tmp_path / name)
            assert_same_bits(await trainer.params(), drawn | {"w": base})
            assert trainer.step_count == 0
        await trainer.restore(tmp_path / "model", strict=False)
        assert_same_bits(await trainer.params(), trained | {"w": nearly})
        await trainer.set_params({"w": trained["w"], "b": None})
        for name in ("layer", "model"):
            await trainer.restore(tmp_path / name)
        assert_same_bits(await trainer.params(), trained)
