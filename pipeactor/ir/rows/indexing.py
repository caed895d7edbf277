"""Recognizes `x[arange(len(x)), i]` and `x.at[arange(len(x)), i]`, which keep the rows apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import name_of
from pipeactor.ir.rows import constants
from pipeactor.ir.rows.facts import Axis, Origin, RowSpan, RowStep

if TYPE_CHECKING:
    from pipeactor.ir.rows.analysis import RowAnalysis


def step(analysis: RowAnalysis, op: Op) -> RowStep | None:
    """For a gather or a scatter of that form."""
    name = name_of(op.eqn)
    numbers: Any = op.eqn.params.get("dimension_numbers")
    if name == "gather":
        indexed, single = numbers.start_index_map, numbers.collapsed_slice_dims
        windows, picked = numbers.offset_dims, op.outs[0]
    elif name.startswith("scatter"):
        indexed, single = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        windows, picked = numbers.update_window_dims, op.ins[2]
    else:
        return None
    places = [place for place in range(analysis.avals[picked].ndim) if place not in windows]
    for column, axis in enumerate(indexed):
        length = analysis.avals[op.ins[0]].shape[axis]
        if axis not in single or length % analysis.rows or numbers.operand_batching_dims:
            continue
        if (index := _counting_axis(_column(analysis, op.ins[1], column), length)) is None:
            continue
        views = [Axis(axis), Axis(index), Axis(places[index])]
        needs = list(zip(op.ins, views, strict=False))
        facts = [analysis.facts[value] for value in op.ins]
        pairs = zip(facts, views, strict=False)
        if all(fact.kind < Origin.ROWS or fact.view == view for fact, view in pairs):
            shift = length // analysis.rows * (np.arange(len(indexed)) == column)
            gives = [views[2] if name == "gather" else views[0]]
            return RowStep(op, needs, gives, _shifted(op, shift), positional=True)
    return None


def _shifted(op: Op, shift: np.ndarray) -> Any:
    def run(span: RowSpan, operand: Any, indices: Any, *updates: Any) -> list[Any]:
        by = jnp.broadcast_to(span.start * shift.astype(np.int32), indices.shape)
        return bind(op.eqn, operand, indices - by.astype(indices.dtype), *updates)

    return run


def _column(analysis: RowAnalysis, indices: int, column: int) -> np.ndarray | None:
    """`indices[..., column]`, if that is a constant."""
    if (whole := constants.value_of(analysis, indices)) is not None:
        return whole[..., column]
    maker, aval = analysis.makers.get(indices), analysis.avals[indices]
    if maker is None or name_of(maker.eqn) != "concatenate" or len(maker.ins) != aval.shape[-1]:
        return None
    own = constants.value_of(analysis, maker.ins[column])
    return own[..., 0] if own is not None and own.shape == (*aval.shape[:-1], 1) else None


def _counting_axis(numbers: Any, length: int) -> int | None:
    """The axis along which the numbers count up to `length`, and which alone they depend on."""
    for axis, size in enumerate(() if numbers is None else numbers.shape):
        if size == length and (np.moveaxis(numbers, axis, -1) == np.arange(length)).all():
            return axis
    return None
