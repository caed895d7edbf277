"""Trees that contain themselves, or are too deep or too wide, at every entry point."""

import functools

import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.oracle import batch, dense, dense_params, squared_error, value_and_grad
from tests.support import assert_close

PARAMS, (X, TARGETS) = dense_params(2), batch(4)
LAYERS = [pa.Layer(dense, p) for p in PARAMS]
OPTIONS = {"stages": 2, "launcher": pa.InProcess()}


def chain(params, x):
    return dense(params[1], dense(params[0], x))


def cyclic():
    tree = {"w": X}
    tree["self"] = tree
    return tree


def deep():
    return functools.reduce(lambda tree, _: [tree], range(2000), X)


def wide():
    return [0.5] * 300_000


def doubling():
    return functools.reduce(lambda tree, _: [tree, tree], range(100), X)


WORDS = {cyclic: "contains itself", deep: "128 levels", wide: "limit is 250000"}


def trainer_of(model, **options):
    return pa.Trainer(model, squared_error, optax.adam(0.1), microbatches=2, **OPTIONS | options)


@pytest.mark.parametrize("make", [cyclic, deep])
def test_a_layer_or_a_model_refuses_it(make):
    for cls in (pa.Layer, pa.Model):
        for name in ("params", "state", "trainable", "specs"):
            with pytest.raises(ValueError, match=f"{name}: .*{WORDS[make]}"):
                cls(dense, **{name: make()})
    with pytest.raises(ValueError, match=WORDS[make]):
        pa.boundary(make())


def test_a_tree_that_doubles_at_each_level_is_not_walked_to_its_end():
    with pytest.raises(ValueError, match=WORDS[wide]):
        pa.Layer(dense, doubling())
    with pytest.raises(ValueError, match=WORDS[wide]):
        pa.explain(pa.Model(chain, PARAMS), doubling(), 2)


@pytest.mark.parametrize("make", [cyclic, pytest.param(deep, marks=pytest.mark.full)])
@pytest.mark.parametrize("cls", [pa.Layer, pa.Model])
async def test_the_start_refuses_it(make, cls):
    def fn(p, x, **_):
        return x

    for options in (
        {"init": lambda key: make()},
        {"params": X, "state": make},
        {"params": X, "trainable": lambda _: make()},
    ):
        with pytest.raises((ValueError, pa.StageError), match=WORDS[make]):
            model = cls(fn, **options)
            async with trainer_of([model] if cls is pa.Layer else model, stages=1, example=X):
                pass
    model = LAYERS if cls is pa.Layer else pa.Model(chain, PARAMS)
    for options in ({"example": make()}, {"example_targets": make()}, {"batch_axes": make()}):
        with pytest.raises(ValueError, match=WORDS[make]):
            async with trainer_of(model, **{"example": X} | options):
                pass
    with pytest.raises(ValueError, match=WORDS[make]):
        pa.explain(model, make(), 2)


@pytest.mark.parametrize("kind", ["layers", "model"])
@pytest.mark.sample("model")
async def test_a_running_trainer_refuses_it_and_goes_on(kind):
    model = LAYERS if kind == "layers" else pa.Model(chain, PARAMS)
    async with trainer_of(model, example=X, example_targets=TARGETS, restarts=1) as trainer:

        async def in_a_sequence(x):
            async with trainer.sequence() as sequence:
                await sequence(x)

        for make, words in WORDS.items():
            for call in (
                trainer,
                in_a_sequence,
                lambda tree: anext(trainer.map([tree])),
                lambda tree: trainer.step(tree, TARGETS),
                lambda tree: trainer.step(X, tree),
                lambda tree: trainer.step(pa.Microbatches([tree]), pa.Microbatches([TARGETS])),
                lambda tree: trainer.evaluate(tree, TARGETS),
                lambda tree: trainer.set_params([tree, None]),
                trainer.set_optimizer_state,
            ):
                with pytest.raises(ValueError, match=words):
                    await call(make())
        expected = value_and_grad([dense] * 2, PARAMS, squared_error, X, TARGETS)
        assert_close(await trainer.value_and_grad(X, TARGETS), expected)


async def test_a_layer_that_returns_it_is_named():
    layers = [pa.Layer(lambda p, x: cyclic(), np.float32(1), name="knot")]
    async with pa.Pipeline(layers, stages=1, launcher=pa.InProcess()) as pipe:
        with pytest.raises(pa.StageError, match=r"knot.*contains itself"):
            await pipe(X)
