"""Kernels that keep the rows apart: cuDNN's attention, and Pallas calls with a grid of rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from pipeactor.ir.primitives import nested
from pipeactor.ir.rows.facts import TERM, WHOLE, Axis, RowSpan, View, Views

Shapes = Sequence[tuple[int, ...]]
_PAGE_TABLES = slice(8, 10)


def attention(eqn: JaxprEqn, shapes: Shapes, place: int, axis: Axis, rows: int) -> Views | None:
    """cuDNN's, forward or backward. Its dropout and its `score_mod` can see a row's number."""
    is_paged = any(0 not in shape for shape in shapes[_PAGE_TABLES])
    if axis.dim or is_paged or eqn.params["dropout_rate"] or eqn.params.get("score_mod"):
        return None
    batch, count = shapes[0][0], len(eqn.invars)
    has_rows = [bool(shape) and shape[0] > 0 and shape[0] % batch == 0 for shape in shapes]
    if not has_rows[place] or batch % (axis.outer * rows):
        return None
    ins = tuple(axis if each else WHOLE for each in has_rows[:count])
    return Views(ins, tuple(axis if each else TERM for each in has_rows[count:]))


def pallas(eqn: JaxprEqn, shapes: Shapes, place: int, axis: Axis, rows: int) -> Views | None:
    """Each step along one axis of the grid must have a block of one row, and not know which."""
    mapping, along = eqn.params["grid_mapping"], _grid_axis(eqn, place, axis)
    if along is None or not all(isinstance(size, int) for size in mapping.grid):
        return None
    if mapping.grid[along] % (axis.outer * rows) or _asks_where_it_is(eqn, along):
        return None
    views: list[View] = [WHOLE] * mapping.num_index_operands
    for block in mapping.block_mappings:
        index_map = block.index_map_jaxpr.jaxpr
        index = index_map.invars[along]
        dims = [dim for dim, out in enumerate(index_map.outvars) if out is index]
        if len(dims) > 1 or any(var is index for each in index_map.eqns for var in each.invars):
            return None
        for dim in dims:
            size = block.block_shape[dim]
            is_block = type(size).__name__ in ("Blocked", "Squeezed")
            length = getattr(size, "block_size", 1) * mapping.grid[along]
            if not is_block or block.array_aval.shape[dim] != length:
                return None
        views.append(axis._replace(dim=dims[0]) if dims else WHOLE)
    ins, outs = views[: len(eqn.invars)], views[len(eqn.invars) :]
    return None if WHOLE in outs else Views(tuple(ins), tuple(outs))


def pallas_params(eqn: JaxprEqn, link: Views, span: RowSpan) -> dict[str, Any]:
    """The parameters that change with the number of rows."""
    mapping, views = eqn.params["grid_mapping"], (*link.ins, *link.outs)
    if not isinstance(result := link.outs[0], Axis):
        return {}

    def resized(aval: Any, view: View) -> Any:
        return aval.update(shape=span.shape(aval.shape, view))

    pairs = zip(mapping.block_mappings, views[mapping.num_index_operands :], strict=True)
    blocks = (dataclasses.replace(b, array_aval=resized(b.array_aval, view)) for b, view in pairs)
    grid = span.shape(mapping.grid, Axis(_grid_axis(eqn, len(link.ins), result) or 0))
    return {
        "grid_mapping": dataclasses.replace(mapping, grid=grid, block_mappings=tuple(blocks)),
        "out_avals": tuple(map(resized, eqn.params["out_avals"], link.outs)),
    }


def _grid_axis(eqn: JaxprEqn, place: int, axis: Axis) -> int | None:
    """The axis of the grid that numbers the blocks along this axis of an operand or a result."""
    mapping = eqn.params["grid_mapping"]
    if place < mapping.num_index_operands:
        return None
    index_map = mapping.block_mappings[place - mapping.num_index_operands].index_map_jaxpr.jaxpr
    indices = enumerate(index_map.invars[: len(mapping.grid)])
    return next((i for i, index in indices if index is index_map.outvars[axis.dim]), None)


def _asks_where_it_is(eqn: JaxprEqn, along: int) -> bool:
    mapping = eqn.params["grid_mapping"]
    if along in mapping.vmapped_dims:  # the kernel cannot see these
        return False
    own = along - sum(dim < along for dim in mapping.vmapped_dims)
    names = [] if mapping.grid_names is None else [mapping.grid_names[along]]
    return any(
        (each.primitive.name in ("program_id", "num_programs") and each.params["axis"] == own)
        or (each.primitive.name == "axis_index" and each.params["axis_name"] in names)
        for each, _ in nested(eqn.params["jaxpr"].eqns)
    )
