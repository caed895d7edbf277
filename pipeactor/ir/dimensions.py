"""For one operation, the axes along which it can be divided into parts that run alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from pipeactor.ir import threefry
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import Axes, Category, name_of, traits_of
from pipeactor.ir.regions import AxisRange

Shape = tuple[int, ...]

_COMBINATIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
    "reduce_xor": lax.bitwise_xor,
}


class Dimension(NamedTuple):
    """An index of an operation, as a letter is in an einsum.

    Attributes:
        size: A reshape merges axes, so an array's axis may be a multiple of it.
        ins, outs: Its axis in each operand and result. None where that has no such axis.
        combine: If the operation reduces over it, what joins the results of two slices.
    """

    size: int
    ins: tuple[int | None, ...]
    outs: tuple[int | None, ...]
    combine: Callable[[Any, Any], Any] | None = None

    def span(self, axis: int | None, aval: Any, start: int, stop: int) -> AxisRange | None:
        """Where the indices from `start` to `stop` are in an array that has them on `axis`."""
        if axis is None:
            return None
        scale = aval.shape[axis] // self.size
        return AxisRange(axis, start * scale, stop * scale)

    def indices(self, axis: int, aval: Any, bounds: Sequence[int]) -> tuple[int, ...] | None:
        """The reverse of `span`. None if a bound falls inside an index."""
        scale = aval.shape[axis] // self.size
        return None if any(b % scale for b in bounds) else tuple(b // scale for b in bounds)


def dimensions(eqn: JaxprEqn) -> list[Dimension]:
    """By the rule that the table of primitives names. Without one there are none."""
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if (rule := _RULES.get(traits_of(eqn).axes)) is None or not eqn.outvars:
        return []
    if not all(hasattr(a, "shape") for a in avals) or threefry.mixes_keys(name_of(eqn), avals):
        return []
    shapes = [aval.shape for aval in avals]
    found = rule(eqn, shapes[: len(eqn.invars)], shapes[len(eqn.invars)])
    return [dimension for dimension in found if dimension.size > 1]


def run_on(eqn: JaxprEqn, dimension: Dimension, start: int, stop: int, *operands: Any) -> list[Any]:
    """The operation on its operands' spans for the indices from `start` to `stop`."""
    name, params = eqn.primitive.name, eqn.params
    result: Any = eqn.outvars[0].aval
    span = dimension.span(dimension.outs[0], result, start, stop)
    if span is None:
        return bind(eqn, *operands)
    if name == "random_bits" and dimension.ins[0] is None:
        return [threefry.bits(operands[0], result.shape, result.dtype, span)]
    shape = span.shape(result.shape)
    if name == "iota" and params["dimension"] == span.axis:
        return [(lax.broadcasted_iota("int32", shape, span.axis) + start).astype(result.dtype)]
    if name in ("broadcast_in_dim", "iota", "reshape"):
        params = params | {"new_sizes" if name == "reshape" else "shape": shape}
    elif name in ("slice", "dynamic_slice", "gather") and (axis := dimension.ins[0]) is not None:
        key = "limit_indices" if name == "slice" else "slice_sizes"
        if params[key][axis] == dimension.size:  # a gather's batch axes have 1 there
            params = params | {key: AxisRange(axis, start, stop).shape(params[key])}
    return bind(eqn.replace(params=params), *operands)


def _leading_axes(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    """The general rule, for operations on keys and the like."""
    unrelated = traits_of(eqn).category is Category.IDENTITY and len(ins) > 1
    if unrelated or any(jaxprs_in_params(eqn.params)):
        return
    avals = tuple(var.aval for var in eqn.invars)
    count = _count_leading_axes(eqn.primitive, tuple(eqn.params.items()), avals, out)
    for axis in range(count):
        axes = tuple(axis if shape and shape[axis] == out[axis] else None for shape in ins)
        yield Dimension(out[axis], axes, (axis,) * len(eqn.outvars))


@functools.lru_cache(maxsize=4096)
def _count_leading_axes(primitive: Any, params: Any, avals: tuple[Any, ...], out: Shape) -> int:
    """How many leading axes an operation maps over: `vmap` over them gives the same operation."""
    for count in range(min([len(out), *(aval.ndim for aval in avals if aval.ndim)]), 0, -1):
        fn = functools.partial(primitive.bind, **dict(params))
        for _ in range(count):
            fn = jax.vmap(fn, [0 if aval.ndim else None for aval in avals])
        shapes = [out[:count] + aval.shape[count:] if aval.ndim else () for aval in avals]
        args = map(jax.ShapeDtypeStruct, shapes, (aval.dtype for aval in avals))
        try:
            eqns = jax.make_jaxpr(fn)(*args).eqns
        except Exception:  # it needs more axes, or has no batching rule
            continue
        made = [(e.primitive, e.params) for e in eqns if e.primitive.name != "broadcast_in_dim"]
        if made == [(primitive, dict(params))]:
            return count
    return 0


def _named_axes(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    given = next(v for k, v in eqn.params.items() if k.startswith(("ax", "dimension")))
    named = given if isinstance(given, tuple) else (given,)
    before, after = range(len(ins[0])), range(len(out))
    others = [axis for axis in before if axis not in named or len(after) > len(before)]
    places = [axis for axis in after if axis not in named or len(after) < len(before)]
    for axis, place in zip(others, places, strict=True):
        yield Dimension(out[place], (axis,) * len(ins), (place,) * len(eqn.outvars))
    if combine := _COMBINATIONS.get(eqn.primitive.name):
        for axis in named:
            yield Dimension(ins[0][axis], (axis,), (None,), combine)


def _broadcast(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    places = enumerate(eqn.params["broadcast_dimensions"])
    sources = {place: axis for axis, place in places if ins[0][axis] == out[place]}
    return (Dimension(size, (sources.get(place),), (place,)) for place, size in enumerate(out))


def _iota(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    return (Dimension(size, (), (axis,)) for axis, size in enumerate(out))


def _transpose(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    places = enumerate(eqn.params["permutation"])
    return (Dimension(out[place], (axis,), (place,)) for place, axis in places)


def _reshape(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    """Two axes share an index if as many entries come before each."""
    order = eqn.params["dimensions"] or range(len(ins[0]))
    sizes = [ins[0][axis] for axis in order]
    for position, axis in enumerate(order):
        for place, size in enumerate(out):
            if math.prod(sizes[:position]) == math.prod(out[:place]) and 0 not in out:
                yield Dimension(math.gcd(sizes[position], size), (axis,), (place,))


def _unchanged_axes(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    padding = eqn.params.get("padding_config")
    for axis, size in enumerate(ins[0]):
        if size == out[axis] and not (padding and any(padding[axis])):
            yield Dimension(size, (axis, *[None] * (len(ins) - 1)), (axis,))


def _dot(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    contracted, batch = eqn.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(len(shape)) if axis not in (*contracted[side], *batch[side])]
        for side, shape in enumerate(ins)
    )
    kept = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    for place, axes in enumerate(kept):
        yield Dimension(out[place], axes, (place,))
    for axes in zip(*contracted, strict=True):
        yield Dimension(ins[0][axes[0]], axes, (None,), lax.add)


def _gather(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    numbers = eqn.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(ins[0])) if axis not in dropped]
    for axis, place in zip(kept, numbers.offset_dims, strict=True):
        if out[place] == ins[0][axis] and axis not in numbers.start_index_map:
            yield Dimension(out[place], (axis, None), (place,))
    pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    batched = dict(pairs)
    for axis, place in enumerate(p for p in range(len(out)) if p not in numbers.offset_dims):
        yield Dimension(out[place], (batched.get(axis), axis), (place,))


def _random_bits(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    if ins[0] or not threefry.is_counted(eqn):
        return _leading_axes(eqn, ins, out)
    return (Dimension(size, (None,), (axis,)) for axis, size in enumerate(out))


def _elementwise(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    for axis, size in enumerate(out if len(eqn.outvars) == 1 else ()):
        axes = tuple(axis if shape and shape[axis] == size else None for shape in ins)
        yield Dimension(size, axes, (axis,))


def _convolution(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    left, right, result = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] == 1:
        yield Dimension(out[result[0]], (left[0], None), (result[0],))
    if eqn.params["feature_group_count"] == 1:  # a weight's gradient has the rows as features
        yield Dimension(ins[0][left[1]], (left[1], right[1]), (None,), lax.add)


def _windows(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    for axis, size in enumerate(out):
        alone = all(eqn.params[name][axis] == 1 for name in names if name in eqn.params)
        if alone and not any(eqn.params["padding"][axis]):
            axes = tuple(axis if shape else None for shape in ins)
            yield Dimension(size, axes, (axis,) * len(eqn.outvars))


def _reduce(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    kept = (axis for axis in range(len(ins[0])) if axis not in eqn.params["dimensions"])
    for place, axis in enumerate(kept):
        axes = tuple(axis if shape else None for shape in ins)
        yield Dimension(out[place], axes, (place,) * len(eqn.outvars))


def _update_slice(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    for axis, size in enumerate(out):
        if ins[1][axis] == size:
            yield Dimension(size, (axis, axis, *[None] * (len(ins) - 2)), (axis,))


def _scatter(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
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
            yield Dimension(updates[place], (None, index, place), (None,), lax.add)


def _collective(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    """Among the devices of a `shard_map`, along the axes that its parameters name."""
    keys = ("all_gather_dimension", "scatter_dimension", "split_axis", "concat_axis")
    for axis, size in enumerate(out if len(out) == len(ins[0]) else ()):
        if axis not in map(eqn.params.get, keys):
            yield Dimension(size, (axis,), (axis,))


def _all_reduce(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    """An axis that `vmap` has named is one of the array's, and is given by its number."""
    for axis, size in enumerate(ins[0] if len(ins) == 1 else ()):
        reduced = [each for each in eqn.params["axes"] if isinstance(each, int)]
        if axis not in reduced:
            yield Dimension(size, (axis,), (axis - sum(each < axis for each in reduced),))
        elif name_of(eqn).startswith("psum"):
            yield Dimension(size, (axis,), (None,), lax.add)


def _matrices(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    """Only the axes before a matrix's own, though `vmap` would accept any."""
    name, rank = name_of(eqn), max(map(len, ins))
    for axis in range(rank - (1 if name == "lu_pivots_to_permutation" else 2)):
        yield Dimension(out[axis], (axis,) * len(ins), (axis,) * len(eqn.outvars))
    if name == "triangular_solve":  # each right-hand side is solved alone
        axis = rank - (1 if eqn.params["left_side"] else 2)
        yield Dimension(out[axis], (None, axis), (axis,))


def _approximate_top(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    for axis, size in enumerate(out):
        if axis != eqn.params["reduction_dimension"] % len(out):
            yield Dimension(size, (axis,), (axis, axis))


def _keys(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    """A part of one key's draw is no draw of that part's shape."""
    return (each for each in _leading_axes(eqn, ins, out) if each.ins[0] is not None)


def _fft(eqn: JaxprEqn, ins: list[Shape], out: Shape) -> Iterator[Dimension]:
    for axis, size in enumerate(out[: -len(eqn.params["fft_lengths"])]):
        yield Dimension(size, (axis,), (axis,))


_RULES = {
    Axes.ALL_REDUCE: _all_reduce,
    Axes.APPROXIMATE_TOP: _approximate_top,
    Axes.BROADCAST: _broadcast,
    Axes.COLLECTIVE: _collective,
    Axes.CONSTRAINT: _elementwise,
    Axes.CONVOLUTION: _convolution,
    Axes.DOT: _dot,
    Axes.ELEMENTWISE: _elementwise,
    Axes.FFT: _fft,
    Axes.GATHER: _gather,
    Axes.IOTA: _iota,
    Axes.KEYS: _keys,
    Axes.LEADING: _leading_axes,
    Axes.MATRICES: _matrices,
    Axes.NAMED: _named_axes,
    Axes.RANDOM_BITS: _random_bits,
    Axes.REDUCE: _reduce,
    Axes.RESHAPE: _reshape,
    Axes.SCATTER: _scatter,
    Axes.TRANSPOSE: _transpose,
    Axes.UNCHANGED: _unchanged_axes,
    Axes.UPDATE_SLICE: _update_slice,
    Axes.WINDOW: _windows,
}
