"""For one primitive, how the rows of an operand or a result lie in the others."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from pipeactor.ir.graph import Op, bind
from pipeactor.ir.primitives import name_of
from pipeactor.ir.rows import kernels
from pipeactor.ir.rows.facts import TERM, WHOLE, Axis, RowSpan, RowStep, Views
from pipeactor.ir.slicing.dimensions import Dimension, dimensions

Shape = tuple[int, ...]

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "max", "min", "exp", "log", "tanh", "logistic"),
    *("sqrt", "rsqrt", "square", "integer_pow", "eq", "ne", "lt", "le", "gt", "ge", "and", "or"),
    *("select_n", "convert_element_type", "stop_gradient", "name", "copy", "copy_p", "pvary"),
    *("sharding_constraint", "layout_constraint", "reshard", "ppermute"),
}
"""The general rule finds most of these too, but takes a trace to do so."""

_ON_MATRICES = (
    *("cholesky", "cholesky_update", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "lu", "ormqr"),
    *("householder_product", "lu_pivots_to_permutation", "qr", "schur", "svd", "symmetric_product"),
    *("triangular_solve", "tridiagonal", "tridiagonal_solve"),
)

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
    for each in dimensions_of(eqn, shapes):
        fits = (*each.ins, *each.outs)[place] == axis.dim
        if fits and each.combine in (None, jax.lax.add):
            ins = [WHOLE if i is None else axis._replace(dim=i) for i in each.ins]
            outs = tuple(TERM if i is None else axis._replace(dim=i) for i in each.outs)
            if each.combine and name_of(eqn) == "scatter-add":
                ins[0] = TERM
            made.append(Views(tuple(ins), outs))
    return made


def dimensions_of(eqn: JaxprEqn, shapes: Sequence[Shape]) -> Sequence[Dimension]:
    name, count = name_of(eqn), len(eqn.invars)
    rule = _elementwise if name in _ELEMENTWISE and len(eqn.outvars) == 1 else _RULES.get(name)
    return dimensions(eqn) if rule is None else list(rule(eqn, shapes[:count], shapes[count]))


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


def _elementwise(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    for axis, size in enumerate(out):
        axes = tuple(axis if shape and shape[axis] == size else None for shape in ins)
        yield Dimension(size, axes, (axis,))


def _convolution(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    left, right, result = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] == 1:
        yield Dimension(out[result[0]], (left[0], None), (result[0],))
    if eqn.params["feature_group_count"] == 1:  # a weight's gradient has the rows as features
        yield Dimension(ins[0][left[1]], (left[1], right[1]), (None,), jax.lax.add)


def _windows(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    for axis, size in enumerate(out):
        alone = all(eqn.params[name][axis] == 1 for name in names if name in eqn.params)
        if alone and not any(eqn.params["padding"][axis]):
            axes = tuple(axis if shape else None for shape in ins)
            yield Dimension(size, axes, (axis,) * len(eqn.outvars))


def _reduce(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    kept = (axis for axis in range(len(ins[0])) if axis not in eqn.params["dimensions"])
    for place, axis in enumerate(kept):
        axes = tuple(axis if shape else None for shape in ins)
        yield Dimension(out[place], axes, (place,) * len(eqn.outvars))


def _update_slice(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    for axis, size in enumerate(out):
        if ins[1][axis] == size:
            yield Dimension(size, (axis, axis, *[None] * (len(ins) - 2)), (axis,))


def _scatter(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    numbers, updates = eqn.params["dimension_numbers"], ins[2]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(out)) if axis not in dropped]
    for axis, place in zip(kept, numbers.update_window_dims, strict=True):
        if updates[place] == out[axis] and axis not in numbers.scatter_dims_to_operand_dims:
            yield Dimension(out[axis], (axis, None, place), (axis,))
    pairs = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    batched = dict(pairs)
    places = (place for place in range(len(updates)) if place not in numbers.update_window_dims)
    for index, place in enumerate(places):
        if index in batched:
            yield Dimension(updates[place], (batched[index], index, place), (batched[index],))
        elif name_of(eqn) == "scatter-add":
            yield Dimension(updates[place], (None, index, place), (None,), jax.lax.add)


def _collective(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    """Among the devices of a `shard_map`, along the axes that its parameters name."""
    keys = ("all_gather_dimension", "scatter_dimension", "split_axis", "concat_axis")
    for axis, size in enumerate(out if len(out) == len(ins[0]) else ()):
        if axis not in map(eqn.params.get, keys):
            yield Dimension(size, (axis,), (axis,))


def _all_reduce(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    """An axis that `vmap` has named is one of the array's, and is given by its number."""
    for axis, size in enumerate(ins[0] if len(ins) == 1 else ()):
        reduced = [each for each in eqn.params["axes"] if isinstance(each, int)]
        if axis not in reduced:
            yield Dimension(size, (axis,), (axis - sum(each < axis for each in reduced),))
        elif name_of(eqn).startswith("psum"):
            yield Dimension(size, (axis,), (None,), jax.lax.add)


def _matrices(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    """Only the axes before a matrix's own, though `vmap` would accept any."""
    name, rank = name_of(eqn), max(map(len, ins))
    for axis in range(rank - (1 if name == "lu_pivots_to_permutation" else 2)):
        yield Dimension(out[axis], (axis,) * len(ins), (axis,) * len(eqn.outvars))
    if name == "triangular_solve":  # each right-hand side is solved alone
        axis = rank - (1 if eqn.params["left_side"] else 2)
        yield Dimension(out[axis], (None, axis), (axis,))


def _approximate_top(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    for axis, size in enumerate(out):
        if axis != eqn.params["reduction_dimension"] % len(out):
            yield Dimension(size, (axis,), (axis, axis))


def _fft(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    for axis, size in enumerate(out[: -len(eqn.params["fft_lengths"])]):
        yield Dimension(size, (axis,), (axis,))


def _draw(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    """Only along the keys' own axes. A part of one key's draw is no draw of that part's shape."""
    return (each for each in dimensions(eqn) if each.ins[0] is not None)


def _iota(eqn: JaxprEqn, ins: Sequence[Shape], out: Shape) -> Iterator[Dimension]:
    return (each for each in dimensions(eqn) if each.outs[0] != eqn.params["dimension"])


_RULES: dict[str, Callable[[JaxprEqn, Sequence[Shape], Shape], Iterator[Dimension]]] = {
    "conv_general_dilated": _convolution,
    "reduce": _reduce,
    "dynamic_update_slice": _update_slice,
    "approx_top_k": _approximate_top,
    "iota": _iota,
    "fft": _fft,
    **dict.fromkeys(("random_bits", "random_gamma", "random_poisson"), _draw),
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), _all_reduce),
    **dict.fromkeys(_ON_MATRICES, _matrices),
    **dict.fromkeys(
        ("all_gather", "all_gather_invariant", "reduce_scatter", "all_to_all"), _collective
    ),
    **{f"reduce_window{end}": _windows for end in ("", "_sum", "_max", "_min")},
    **{f"select_and_{end}_add": _windows for end in ("scatter", "gather")},
    **{f"scatter{end}": _scatter for end in ("", "-add", "-sub", "-mul", "-min", "-max")},
}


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
