"""Whatever holds rows is cut, or named."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.oracle import squared_error
from tests.support import assert_close

W, X, T = np.float32(0.5), np.float32([1, 2, 4, 8]), np.float32([3, 1, 0, -2])


class Encoding(collections.UserDict):
    """Like a tokenizer's result."""


class Row(dict):
    pass


@dataclasses.dataclass
class Unregistered:
    ids: object


def trainer(*layers, **options):
    options = {"stages": len(layers), "microbatches": 4, "launcher": pa.InProcess(), **options}
    return pa.Trainer(layers, squared_error, optax.sgd(0.1), **options)


@pytest.mark.parametrize("cls", [pytest.param(Encoding, marks=pytest.mark.quick), Row])
async def test_a_mapping_of_arrays_is_cut_and_traced(cls):
    traces = []

    def scale(w, x):
        traces.append(type(x))
        return w * x["inner"]["ids"] ** x["power"]

    layers = pa.Layer(lambda _, x: x), pa.Layer(scale, W)
    x = cls(inner=cls(ids=X), power=2)
    expected = jax.value_and_grad(lambda w: squared_error(w * X**2, T))(W)
    async with trainer(*layers) as model:
        loss, (_, gradient) = await model.value_and_grad(x, T)
    assert_close((loss, gradient), expected)
    assert traces == [cls]
    assert x["inner"]["ids"] is X


async def test_an_object_that_hides_rows_is_refused_by_name():
    layer = pa.Layer(lambda w, x: w * x["x"], W)
    async with trainer(layer) as model:
        for hidden in [
            Unregistered(X),
            types.SimpleNamespace(deep=[{"ids": jnp.asarray(X)}]),
            collections.deque(X.tolist()),
            range(4),
            memoryview(X),
        ]:
            words = rf"x\['more'\] is a {type(hidden).__name__} that holds rows"
            with pytest.raises(TypeError, match=words):
                await model.step({"x": X, "more": hidden}, T)
        with pytest.raises(TypeError, match="x is a Unregistered that holds rows"):
            await model.step(Unregistered(X), None)
        with pytest.raises(TypeError, match="targets is a Unregistered that holds rows"):
            await model.step(pa.Microbatches([{"x": X[:2]}, {"x": X[2:]}]), Unregistered(T))
        settings = Unregistered(np.ones(3))
        assert_close(await model.evaluate({"x": X, "more": settings}, T), squared_error(W * X, T))


async def test_a_list_as_long_as_the_batch_goes_whole_and_an_array_of_strings_is_cut(caplog):
    texts, seen = ["a", "bb", "ccc", "dddd"], []

    def measure(_, x):
        seen.append(list(x["text"]))
        return x["image"]

    async with trainer(pa.Layer(measure, jit=False), microbatches=2) as model:
        await model.evaluate({"image": X, "text": np.array(texts, object)}, T)
        await model.evaluate({"image": X, "text": texts[:3]}, T)
        assert seen == [texts[:2], texts[2:], texts[:3], texts[:3]]
        assert "microbatch gets all" not in caplog.text
        for _ in range(2):
            await model.evaluate({"image": X, "text": texts}, T)
    assert seen[4:] == [texts] * 4
    assert caplog.text.count("x['text'] is a list with an item for each row") == 1
