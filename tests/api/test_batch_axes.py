"""`batch_axes`, and trainers whose model returns the loss, against the whole batch at once."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.support import assert_close

RNG = np.random.default_rng(0)
PARAMS = list(RNG.normal(size=(2, 4, 4)).astype(np.float32) / 2)
AXES = {"ids": 0, "positions": 1, "mask": None}


def inputs(rows):
    shapes = {"mask": (4, 4), "positions": (3, rows, 4), "ids": (rows, 4)}
    return {name: RNG.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def predict(params, x):
    h = jnp.tanh((x["ids"] + x["positions"].sum(0)) @ params[0])
    return (h * x["mask"].mean(0)) @ params[1]


def loss(y, targets):
    """The targets have their rows last."""
    return ((y - targets.T) ** 2).mean()


def loss_fn(params, batch):
    value = loss(predict(params, batch), batch["ids"].T)
    return value, {"twice": 2 * value}


def trainer_of(model, loss, **options):
    options = {"stages": 2, "microbatches": 2, "launcher": pa.InProcess(), **options}
    return pa.Trainer(model, loss, optax.sgd(0.1), **options)


async def test_rows_on_other_axes_and_a_mask_as_long_as_the_batch():
    options = {"example": inputs(4), "batch_axes": (AXES, -1)}
    async with trainer_of(pa.Model(predict, PARAMS), loss, **options) as trainer:
        for rows in (4, 3):
            x, targets = inputs(rows), RNG.normal(size=(4, rows)).astype(np.float32)
            expected = jax.value_and_grad(lambda p, x, t: loss(predict(p, x), t))(
                PARAMS, x, targets
            )
            assert_close(await trainer.value_and_grad(x, targets), expected)

        def part(rows):
            return {**x, "ids": x["ids"][rows], "positions": x["positions"][:, rows]}

        given = pa.Microbatches([part(slice(2)), part(slice(2, 3))])
        found = await trainer.value_and_grad(given, pa.Microbatches(np.split(targets, [2], 1)))
        assert_close(found, expected)

        for bad, message in [
            ({**x, "more": x["ids"]}, r"entries \['ids', 'positions', 'mask'\] for x, .*'more'"),
            (x["ids"], "for x, which has no entries"),
            ({**x, "positions": np.ones(3)}, r"axis 1 for x\['positions'\], which is float64\[3\]"),
            ({**x, "positions": np.ones((3, 5, 4))}, r"x\['positions'\] has 5"),
        ]:
            with pytest.raises(ValueError, match=message):
                await trainer.step(bad, targets)
        with pytest.raises(TypeError, match="targets"):
            await trainer.step(x)


async def test_a_tokenizers_mapping_and_objects_that_are_meant_to_go_whole(caplog):
    seen = []

    def look(_, x):
        seen.append((x["text"]["ids"].tolist(), x["names"], x["table"].rows.tolist()))
        return np.float32(0)

    x = {
        "text": collections.UserDict(length=7, ids=np.array([[1, 2], [3, 4]])),
        "names": ["as many as", "there are rows"],
        "table": types.SimpleNamespace(rows=np.arange(2)),
    }
    axes = ({"text": {"ids": 1, "length": None}, "names": None, "table": None},)
    async with trainer_of([pa.Layer(look, jit=False)], None, stages=1, batch_axes=axes) as trainer:
        await trainer.evaluate(x)
    assert seen == [([[1], [3]], x["names"], [0, 1]), ([[2], [4]], x["names"], [0, 1])]
    assert "every microbatch gets all of it" not in caplog.text


async def test_without_batch_axes_the_rows_are_found_or_the_refusal_points_to_it():
    x, targets = inputs(4), RNG.normal(size=(4, 4)).astype(np.float32)
    expected = jax.value_and_grad(lambda p: loss(predict(p, x), targets))(PARAMS)
    async with trainer_of([pa.Layer(predict, PARAMS)], loss, stages=1) as trainer:
        value, (grads,) = await trainer.value_and_grad(x, targets)
        assert_close((value, grads), expected)
        with pytest.raises(ValueError, match=r"x\['positions'\] has 3.*batch_axes"):
            await trainer.step({**x, "positions": np.ones((3, 5, 4))}, targets)


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
@pytest.mark.sample("layers")
async def test_the_model_returns_the_loss(whole):
    batch = inputs(5)
    (value, metrics), grads = jax.value_and_grad(loss_fn, has_aux=True)(PARAMS, batch)
    updated = [p - 0.1 * g for p, g in zip(PARAMS, grads, strict=True)]
    model = pa.Model(loss_fn, PARAMS)
    if not whole:
        model = [pa.Layer(lambda _, x: x), pa.Layer(loss_fn, PARAMS)]
    options = {"example": batch, "has_aux": True, "batch_axes": (AXES,)}
    async with trainer_of(model, None, **options) as trainer:
        assert_close(await trainer.evaluate(batch), value)
        assert_close(
            await trainer.value_and_grad(batch), (value, grads if whole else [None, grads])
        )
        (result,) = [result async for result in trainer.steps([(batch,)])]
        assert_close((result.loss, result.aux), (value, metrics))
        assert_close(await trainer.params(), updated if whole else [None, updated])
        with pytest.raises(TypeError, match="takes no targets"):
            await trainer.step(batch, batch)


@pytest.mark.parametrize(
    ("loss", "options", "error", "message"),
    [
        (loss, {"batch_axes": AXES}, ValueError, "one entry for each argument"),
        (loss, {"batch_axes": None}, ValueError, "one entry for each argument"),
        (None, {"batch_axes": (0, 0)}, ValueError, "one entry for each argument"),
        (loss, {"batch_axes": ({"ids": True}, 0)}, TypeError, "ints and None, but has True"),
        (None, {"example_targets": 1}, ValueError, "takes no targets"),
    ],
)
def test_bad_options(loss, options, error, message):
    with pytest.raises(error, match=message):
        trainer_of([pa.Layer(predict, PARAMS)], loss, stages=1, **options)
