"""Operations that read or write one row of an array, as `x[i]` and `x.at[i].set` do.

Such an operation gives the same on any span of the array that has the row, once its index is moved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.known_integers import Known
from pipeactor.ir.primitives import Axes, traits_of


def is_update(op: Op) -> bool:
    """Whether its result is its first operand with some entries changed."""
    return traits_of(op.eqn).axes in (Axes.SCATTER, Axes.UPDATE_SLICE)


def rows(op: Op, graph: Graph, known: Known) -> dict[int, int]:
    """For each axis on which it touches only one known row of its first operand, that row."""
    name, params = op.eqn.primitive.name, op.eqn.params
    indices: dict[int, Any] = {}
    if name == "slice":
        edges = enumerate(zip(params["start_indices"], params["limit_indices"], strict=True))
        indices = {axis: np.array(start) for axis, (start, stop) in edges if stop == start + 1}
    elif name in ("dynamic_slice", "dynamic_update_slice"):
        window = params["slice_sizes"] if name == "dynamic_slice" else graph.avals[op.ins[1]].shape
        starts = op.ins[len(op.ins) - len(window) :]
        indices = {axis: known.get(v) for axis, v in enumerate(starts) if window[axis] == 1}
    elif (columns := _indexed_axes(op)) and op.ins[1] in known:
        window = params["slice_sizes"] if name == "gather" else _scattered_window(op, graph)
        indices = {a: known[op.ins[1]][..., i] for i, a in enumerate(columns) if window[a] == 1}
    shape = graph.avals[op.ins[0]].shape if indices else ()
    return {
        axis: int(index.min())
        for axis, index in indices.items()
        if index is not None and index.size and 0 <= index.min() == index.max() < shape[axis]
    }


def on_row(op: Op, axis: int, row: Any, operands: Sequence[Any]) -> list[Any]:
    """The operation, on that row of its first operand. `row` must be in range."""
    name, params, (array, *others) = op.eqn.primitive.name, op.eqn.params, operands
    if name == "slice":
        starts, limits = list(params["start_indices"]), list(params["limit_indices"])
        starts[axis], limits[axis] = row, row + 1
        moved = {"start_indices": tuple(starts), "limit_indices": tuple(limits)}
        return bind(op.eqn.replace(params=params | moved), array)
    if columns := _indexed_axes(op):
        is_row = np.array(columns) == axis
        others[0] = jnp.where(is_row, jnp.asarray(row, others[0].dtype), others[0])
    else:
        position = axis + is_update(op)
        others[position] = jnp.asarray(row, op.eqn.invars[1 + position].aval.dtype)  # type: ignore[attr-defined]
    return bind(op.eqn, array, *others)


def _indexed_axes(op: Op) -> Sequence[int]:
    """For a gather or a scatter, the axis that each column of its indices is for."""
    if (axes := traits_of(op.eqn).axes) is Axes.GATHER:
        return op.eqn.params["dimension_numbers"].start_index_map
    if axes is Axes.SCATTER:
        return op.eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
    return ()


def _scattered_window(op: Op, graph: Graph) -> list[int]:
    numbers, updates = op.eqn.params["dimension_numbers"], graph.avals[op.ins[2]].shape
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = (updates[place] for place in numbers.update_window_dims)
    return [1 if axis in dropped else next(sizes) for axis in range(graph.avals[op.ins[0]].ndim)]
