"""Adds the gradient of a lookup to only those rows of its accumulator that the lookup has read.

Otherwise each microbatch would make, and then add, a whole table that is zero but for those rows.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.ir.builder import GraphBuilder
from pipeactor.ir.gradients.scan_in_place import Sum
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import name_of

_OPTIONS = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"


def scatter_in_place(graph: Graph, sums: Sequence[Sum]) -> Graph:
    """The same function, in which every value keeps its number."""
    makers = {value: op for op in graph.ops for value in op.outs}
    builder, outputs = GraphBuilder(graph.inlined), list(graph.outputs)
    builder.avals, builder.constants, builder.ops = (
        [*graph.avals],
        {**graph.constants},
        [*graph.ops],
    )

    def source(value: int, *through: str) -> int:
        while value in makers and name_of(makers[value].eqn) in through:
            value = makers[value].ins[0]
        return value

    for each in sums:
        op = makers.get(source(each.gradient, "convert_element_type"))
        if op is None or name_of(op.eqn) != "scatter-add":
            continue
        start = graph.constants.get(source(op.ins[0], "broadcast_in_dim", "convert_element_type"))
        if start is not None and np.ndim(start) == 0 and start == 0:
            operands = [each.accumulator, *op.ins[1:], *each.more]
            (outputs[each.output],) = builder.add_function(
                functools.partial(_scatter, op, each), operands
            )
    return builder.finish(graph.inputs, outputs)


def _scatter(op: Op, each: Sum, total: Any, indices: Any, rows: Any, *more: Any) -> Any:
    rows = each.add(jnp.zeros(rows.shape, total.dtype), rows, *more)
    return jax.lax.scatter_add(total, indices, rows, **{n: op.eqn.params[n] for n in _OPTIONS})
