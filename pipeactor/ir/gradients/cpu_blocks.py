"""A pass that has a product with a very large matrix of narrow floats run in blocks of that.

XLA's CPU kernels first repack the whole of such a matrix, so a stage would hold a language model's
head twice.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from pipeactor.core import trees
from pipeactor.ir.builder import GraphBuilder, rewrite
from pipeactor.ir.graph import Graph, Op

BLOCK_BYTES = 24 << 20


def in_blocks(graph: Graph) -> Graph:
    """The same up to rounding. It is for a graph that will not be differentiated again."""

    def is_large(op: Op) -> bool:
        if op.eqn.primitive.name != "dot_general":
            return False
        (_, summed), (batch, _) = op.eqn.params["dimension_numbers"]
        matrix = graph.avals[op.ins[1]]
        is_plain = matrix.ndim == 2 and len(summed) == 1 and not batch
        return is_plain and matrix.dtype == jnp.bfloat16 and trees.nbytes(matrix) > 4 * BLOCK_BYTES

    def replace(builder: GraphBuilder, op: Op, ins: tuple[int, ...]) -> Sequence[int] | None:
        if not is_large(op):
            return None
        (left, matrix), (summed,) = ins, op.eqn.params["dimension_numbers"][0][1]
        for earlier in reversed(builder.ops):  # a loop would need the transpose as a copy
            if earlier.outs == (matrix,) and earlier.eqn.params.get("permutation") == (1, 0):
                matrix, summed = earlier.ins[0], 1 - summed
        return builder.add_function(functools.partial(_product, op.eqn, summed), [left, matrix])

    return rewrite(graph, replace) if any(map(is_large, graph.ops)) else graph


def _product(eqn: JaxprEqn, summed: int, left: Any, matrix: Any) -> Any:
    """`left` times `matrix`, over the latter's axis `summed`, in blocks of its rows."""
    result: Any = eqn.outvars[0].aval
    (axis,), rows = eqn.params["dimension_numbers"][0][0], len(matrix)
    size = max(1, rows * BLOCK_BYTES // trees.nbytes(matrix))
    dtype = jnp.promote_types(result.dtype, jnp.float32) if summed == 0 else result.dtype

    def add_block(total: Any, start: Any, size: int) -> Any:
        block = jax.lax.dynamic_slice_in_dim(matrix, start, size)
        terms = jax.lax.dynamic_slice_in_dim(left, start, size, axis) if summed == 0 else left
        numbers = ((axis,), (summed,)), ((), ())
        part = jax.lax.dot_general(terms, block, numbers, eqn.params["precision"], dtype)
        if summed == 0:
            return total + part
        return jax.lax.dynamic_update_slice_in_dim(total, part, start, total.ndim - 1)

    zeros = jnp.zeros(result.shape, dtype)
    total = jax.lax.fori_loop(0, rows // size, lambda i, t: add_block(t, i * size, size), zeros)
    if rest := rows % size:
        total = add_block(total, rows - rest, rest)
    return total.astype(result.dtype)
