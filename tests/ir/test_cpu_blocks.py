"""A product with a large bfloat16 matrix runs in blocks, and gives what it gave."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor.ir.builder import trace
from pipeactor.ir.gradients import cpu_blocks
from pipeactor.ir.primitives import CALLS, nested


@pytest.mark.parametrize("tied", [False, True])
def test_a_heads_logits_and_gradient_equal_jaxs(tied, monkeypatch):
    monkeypatch.setattr(cpu_blocks, "BLOCK_BYTES", 2 * 5 * 37)
    random = np.random.default_rng(0)
    shapes = (37, 31) if tied else (31, 37), (2, 3, 31), (2, 3, 37)
    # Their sums are exact in float32, so the bits must agree.
    args = [random.integers(-9, 9, shape).astype(jnp.bfloat16) for shape in shapes]

    def head(matrix, x, gradient):
        logits, backward = jax.vjp(lambda x: x @ (matrix.T if tied else matrix), x)
        return [logits, *backward(gradient)]

    graph = cpu_blocks.in_blocks(trace(head, args, CALLS))
    for ours, theirs in zip(jax.jit(graph)(*args), jax.jit(head)(*args), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours, theirs)
    eqns = [eqn for eqn, _ in nested(op.eqn for op in graph.ops_for(graph.outputs))]
    assert max(var.aval.size for eqn in eqns for var in eqn.outvars) < args[0].size / 4
