"""Follows the batch's axis through one operation, and runs that operation on a microbatch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from pipeactor.ir.dimensions import Dimension, dimensions
from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import Axes, name_of, traits_of
from pipeactor.ir.rows import kernels
from pipeactor.ir.rows.facts import TERM, WHOLE, Axis, RowSpan, RowStep, Views

Shape = tuple[int, ...]

_SHAPE_PARAMETERS = {
    **dict.fromkeys(("broadcast_in_dim", "iota", "random_bits", "random_split"), "shape"),
    "reshape": "new_sizes",
}


def links(eqn: JaxprEqn, place: int, axis: Axis, rows: int) -> list[Views]:
    """The ways to run on a microbatch, if the operand or, after those, the result has that axis."""
    shapes = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
    if rule := _ALONG_THE_ROWS.get(name_of(eqn)):
        if found := rule(eqn, shapes, place, axis, rows):
            return [found]
        if name_of(eqn) not in ("concatenate", "split", "slice"):  # which have other axes
            return []
    made = []
    for each in _dimensions_of(eqn):
        fits = (*each.ins, *each.outs)[place] == axis.dim
        if fits and each.combine in (None, jax.lax.add):
            ins = [WHOLE if i is None else axis._replace(dim=i) for i in each.ins]
            outs = tuple(TERM if i is None else axis._replace(dim=i) for i in each.outs)
            if each.combine and name_of(eqn) == "scatter-add":
                ins[0] = TERM
            made.append(Views(tuple(ins), outs))
    return made


def _dimensions_of(eqn: JaxprEqn) -> list[Dimension]:
    """Those whose parts need not know where they begin, as a part of an `iota` or a draw must."""
    found, axes = dimensions(eqn), traits_of(eqn).axes
    if axes is Axes.IOTA:
        return [each for each in found if each.outs[0] != eqn.params["dimension"]]
    return [each for each in found if axes is not Axes.RANDOM_BITS or each.ins[0] is not None]


def step(op: Op, link: Views) -> RowStep:
    needs = list(zip(op.ins, link.ins, strict=True))
    return RowStep(op, needs, link.outs, functools.partial(run, op.eqn, link))


def run(eqn: JaxprEqn, link: Views, span: RowSpan, *operands: Any) -> list[Any]:
    """The operation on a microbatch, with the shapes among its parameters made to fit."""
    name, params = name_of(eqn), dict(eqn.params)
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    first = link.ins[0] if link.ins else WHOLE

    def resize(key: str) -> None:
        params[key] = span.shape(params[key], first)

    if name in _SHAPE_PARAMETERS and not (name.startswith("random") and first is not WHOLE):
        shape = params[_SHAPE_PARAMETERS[name]]
        lead = avals[len(operands)].ndim - len(shape)  # the keys' own axes
        if isinstance(result := link.outs[0], Axis):
            params[_SHAPE_PARAMETERS[name]] = span.shape(shape, result.shifted(-lead))
    elif name == "pallas_call":
        params |= kernels.pallas_params(eqn, link, span)
    elif isinstance(first, Axis):
        if name == "slice":
            resize("start_indices")
            resize("limit_indices")
        elif name in ("dynamic_slice", "gather") and params["slice_sizes"][first.dim] > 1:
            resize("slice_sizes")
        elif name == "split" and params["axis"] == first.dim:
            params["sizes"] = tuple(size // span.rows * span.size for size in params["sizes"])
    return bind(eqn.replace(params=params), *operands)


def _reshape(eqn: JaxprEqn, shapes: list[Shape], place: int, axis: Axis, rows: int) -> Views | None:
    if eqn.params["dimensions"] is not None or len(shapes) > 2 or 0 in shapes[0]:
        return None
    before, other = math.prod(shapes[place][: axis.dim]) * axis.outer, shapes[1 - place]
    for index, size in enumerate(other):
        outer, rest = divmod(before, math.prod(other[:index]))
        if not rest and size % (outer * rows) == 0:
            views = (Axis(index, outer), axis) if place else (axis, Axis(index, outer))
            return Views(views[:1], views[1:])
    return None


def _blocks(
    key: str, eqn: JaxprEqn, shapes: list[Shape], place: int, axis: Axis, rows: int
) -> Views | None:
    """Joining or splitting arrays that each have all the rows, such as two views of an image."""
    if eqn.params[key] != axis.dim:
        return None
    block = shapes[place][axis.dim] // axis.outer
    if any(shape[axis.dim] % block or not shape[axis.dim] for shape in shapes):
        return None
    views = tuple(Axis(axis.dim, shape[axis.dim] // block) for shape in shapes)
    return Views(views[: len(eqn.invars)], views[len(eqn.invars) :])


def _slice(eqn: JaxprEqn, shapes: list[Shape], place: int, axis: Axis, rows: int) -> Views | None:
    block, strides = shapes[place][axis.dim] // axis.outer, eqn.params["strides"]
    lengths = [shape[axis.dim] for shape in shapes]
    edges = [*lengths, eqn.params["start_indices"][axis.dim]]
    if (strides and strides[axis.dim] != 1) or not lengths[1] or any(n % block for n in edges):
        return None
    operand, result = (Axis(axis.dim, length // block) for length in lengths)
    return Views((operand,), (result,))


def _tile(eqn: JaxprEqn, shapes: list[Shape], place: int, axis: Axis, rows: int) -> Views | None:
    times = eqn.params["reps"][axis.dim]
    if not times or (place and axis.outer % times):
        return None
    outer = axis.outer // times if place else axis.outer
    return Views((Axis(axis.dim, outer),), (Axis(axis.dim, outer * times),))


_ALONG_THE_ROWS: dict[str, Callable[[JaxprEqn, list[Shape], int, Axis, int], Views | None]] = {
    "reshape": _reshape,
    "concatenate": functools.partial(_blocks, "dimension"),
    "split": functools.partial(_blocks, "axis"),
    "slice": _slice,
    "tile": _tile,
    "pallas_call": kernels.pallas,
    **{f"dot_product_attention_{way}_wrapper": kernels.attention for way in ("fwd", "bwd")},
}
