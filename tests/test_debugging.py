"""Finding a fault in one's own layer."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.oracle import batch, dense, dense_params, squared_error, value_and_grad
from tests.support import assert_close

PARAMS, (X, TARGETS) = dense_params(2), batch(4)
OPTIONS = {"stages": 2, "launcher": pa.InProcess()}


@pytest.fixture
def debug_nans():
    jax.config.update("jax_debug_nans", True)
    yield
    jax.config.update("jax_debug_nans", False)


def shift(p, x):
    return x + 0 * dense(p, x)


def logarithm(p, x):
    return dense(p, jnp.log(x))


def in_loops(p, x):
    def step(h, _):
        h = jax.lax.cond(h.size > 0, jax.checkpoint(logarithm), dense, p, h)
        return jnp.exp(h), None

    return jax.lax.scan(step, x, length=2)[0]


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["layers", "model"])
async def test_a_nan_names_its_operation_and_its_line(kind, debug_nans):
    def whole(p, x):
        return in_loops(p[1], pa.boundary(shift(p[0], x)))

    layers = [pa.Layer(shift, PARAMS[0]), pa.Layer(logarithm, PARAMS[1])]
    model, last = (layers, logarithm) if kind == "layers" else (pa.Model(whole, PARAMS), in_loops)
    options = {"microbatches": 2, "example": abs(X), "example_targets": TARGETS, **OPTIONS}
    words = r"(?s)stage 1.*\(nan\) encountered in log\n.*in logarithm\n +return dense\(p, jnp.log"
    async with pa.Trainer(model, squared_error, optax.sgd(0.1), **options) as trainer:
        expected = value_and_grad([shift, last], PARAMS, squared_error, abs(X), TARGETS)
        for _ in range(2):  # JAX checks a program's first call in another way than the later ones
            for call in (lambda: trainer(X), lambda: trainer.step(X, TARGETS)):
                with pytest.raises(pa.StageError, match=words) as caught:
                    await call()
                assert isinstance(caught.value.__cause__, FloatingPointError)
            assert_close(await trainer.value_and_grad(abs(X), TARGETS), expected)
            await trainer(abs(X))


async def test_a_nan_of_the_backward_pass_names_the_line_of_the_forward_pass(debug_nans):
    def norm(w, x):
        return jnp.sqrt(jnp.square(w * x))

    layers = [pa.Layer(norm, np.float32(0)), pa.Layer(dense, PARAMS[0])]
    async with pa.Trainer(layers, squared_error, optax.sgd(0.1), **OPTIONS) as trainer:
        with pytest.raises(pa.StageError, match=r"(?s)backward pass.*in mul\n.*return jnp.sqrt"):
            await trainer.step(X, TARGETS)


async def test_a_debugger_in_another_process_says_where_it_would_work():
    def stop(_, how):
        {"breakpoint": breakpoint, "pdb": importlib.import_module("pdb").set_trace, "none": int}[
            how
        ]()
        return how

    launcher = pa.Local(env={"PYTHONBREAKPOINT": ""})
    async with pa.Pipeline([pa.Layer(stop, jit=False)], launcher=launcher) as pipe:
        for how in ("breakpoint", "pdb"):
            with pytest.raises(pa.StageError, match=r"layer 0 \(stop\).*use launcher=pa.InProcess"):
                await pipe(how)
        assert await pipe("none") == "none"
