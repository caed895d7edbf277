"""The products of a backward pass are rewritten wherever they stand, and give what they gave."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor.ir.builder import trace
from pipeactor.ir.gradients import cpu_matmul
from pipeactor.ir.primitives import CALLS, nested

pytestmark = pytest.mark.quick


def block(x, weights):
    up, down = weights
    return x + jnp.tanh(x @ up) @ down.T, None


FORMS = {
    "plain": lambda weights, x: block(x, jax.tree.map(lambda w: w[0], weights))[0],
    "scan": lambda weights, x: jax.lax.scan(block, x, weights)[0],
    "remat in a scan": lambda weights, x: jax.lax.scan(jax.checkpoint(block), x, weights)[0],
}


@pytest.mark.parametrize("rows_first", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sample("plain-False", "plain-True", "remat in a scan-True")
def test_weight_gradients_sum_over_one_axis_and_equal_jaxs(form, rows_first, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_WANTS_ROWS_FIRST", rows_first)
    draw = np.random.default_rng(0).standard_normal
    args = [draw(shape, "f") / 12 for shape in ((2, 128, 160), (2, 128, 160), (4, 16, 128))]

    def gradients(up, down, x):
        return jax.grad(lambda weights: FORMS[form](weights, x).sum())((up, down))

    graph = cpu_matmul.flatten_products(trace(gradients, args, CALLS))
    rewritten = jax.jit(graph.function(graph.inputs, graph.outputs))
    for ours, theirs in zip(rewritten(*args), jax.jit(gradients)(*args), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    eqns = (eqn for eqn, _ in nested(rewritten.trace(*args).jaxpr.eqns))
    dots = (eqn for eqn in eqns if eqn.primitive.name == "dot_general")
    dots = [eqn for eqn in dots if eqn.outvars[0].aval.ndim == 2]
    assert [eqn.params["dimension_numbers"][0] for eqn in dots] == [((int(rows_first),), (0,))] * 2
    if rows_first:  # XLA would fold a transpose of the result back into the product
        assert [eqn.outvars[0].aval.shape for eqn in dots] == [(128, 160)] * 2
