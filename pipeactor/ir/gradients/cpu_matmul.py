"""A pass that puts the products of weight gradients in the form that XLA's CPU runs fastest."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from pipeactor.ir.builder import GraphBuilder, in_bodies, rewrite
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import bind

# Before 0.12.1, XLA's fast kernels take no product that sums over its first operand's rows. The
# others can be half as fast, so a transposed copy pays, unless the product is small.
_WANTS_ROWS_FIRST = jax.version.__version_info__ < (0, 12, 1)
_LEAST_TERMS, _LEAST_COLUMNS = 64, 128


def flatten_products(graph: Graph) -> Graph:
    """Makes each product that sums over leading axes sum over one, in scans and remats too."""
    turned: set[int] = set()  # by an odd number of transposes: `x @ w.T` leads to two
    for op in reversed(graph.ops):
        if op.eqn.params.get("permutation") == (1, 0) and op.outs[0] not in turned:
            turned.add(op.ins[0])

    def replace(builder: GraphBuilder, op: Op, ins: tuple[int, ...]) -> Sequence[int] | None:
        eqn = op.eqn
        if _summed_axes(eqn):
            product = functools.partial(_product, eqn, transposed=op.outs[0] in turned)
            return builder.add_function(product, ins)
        return in_bodies(graph, flatten_products, _summed_axes)(builder, op, ins)

    return rewrite(graph, replace)


def _summed_axes(eqn: JaxprEqn) -> int:
    """How many leading axes of both operands it sums over: a stack, its rows and their tokens."""
    if eqn.primitive.name != "dot_general":
        return 0
    # With one axis, XLA would pass over its bfloat16 kernels, which are twice as fast.
    if any(getattr(var.aval, "dtype", None) == "bfloat16" for var in eqn.invars):
        return 0
    (left, right), (batch, _) = eqn.params["dimension_numbers"]
    return len(left) * (not batch and tuple(left) == tuple(right) == tuple(range(len(left))))


def _product(eqn: JaxprEqn, left: Any, right: Any, *, transposed: bool) -> Any:
    """Differentiation gives a weight's gradient `transposed`, and turns it round afterwards."""

    def dot(a: Any, b: Any, axis: int) -> Any:
        params = {**eqn.params, "dimension_numbers": (((axis,), (0,)), ((), ()))}
        return bind(eqn.replace(params=params), a, b)[0]

    count = _summed_axes(eqn)  # XLA would transpose both operands to merge these axes
    left, right = (a.reshape(math.prod(a.shape[:count]), *a.shape[count:]) for a in (left, right))
    first, second = (right, left) if transposed else (left, right)
    plain = all(a.ndim == 2 and a.dtype == "float32" for a in (left, right))
    large = plain and len(second) >= _LEAST_TERMS and second.shape[1] >= _LEAST_COLUMNS
    if not (_WANTS_ROWS_FIRST and large):
        return dot(left, right, 0)
    product = dot(jax.lax.optimization_barrier(first.T), second, 1)
    return product.T if transposed else product
