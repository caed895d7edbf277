"""A newcomer's mistakes are named."""

import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.oracle import squared_error

ONE = np.ones((), np.float32)


def scale(p, x):
    return p * x


def trainer(*layers):
    options = {"stages": 1, "microbatches": 4, "launcher": pa.InProcess()}
    return pa.Trainer(layers, squared_error, optax.sgd(0.1), **options)


def test_train_that_is_not_keyword_only(caplog):
    pa.Pipeline([pa.Layer(lambda key, train: train), pa.Layer(lambda p, x, *, train: x)])
    assert not caplog.records
    pa.Pipeline([pa.Layer(scale), pa.Layer(lambda p, x, train=False: x)])
    assert "layer 1 is never given train" in caplog.text


async def test_a_model_with_nothing_to_train(caplog):
    async with trainer(pa.Layer(scale, 2.0)):
        assert "nothing to train" in caplog.text


async def test_a_list_of_strings_as_a_batch(caplog):
    texts, lengths = ["a", "bb", "ccc", "dddd"], np.arange(1.0, 5.0)
    measure = pa.Layer(lambda _, x: np.array([len(text) for text in x], np.float32), jit=False)
    async with trainer(measure, pa.Layer(scale, ONE)) as model:
        assert await model.evaluate(np.array(texts), lengths) == 0
        assert "microbatch gets all" not in caplog.text
        for _ in range(2):
            await model.evaluate(texts, lengths)
    assert caplog.text.count("every microbatch gets all of it") == 1


@pytest.mark.parametrize(
    ("layer", "hint"),
    [
        (pa.Layer(lambda x: x), r"called as fn\(params, x\)"),
        (pa.Layer(lambda p, x, key: x), r"declares them after a \*"),
        (pa.Layer(scale, lambda key: ONE), "meant as init="),
    ],
)
async def test_a_layer_that_cannot_be_called_so(layer, hint):
    async with pa.Pipeline([layer], launcher=pa.InProcess()) as pipe:
        with pytest.raises(pa.StageError, match=hint):
            await pipe(np.ones(2))
