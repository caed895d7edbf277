"""Finds the entries of a graph's integer values that are known without running it.

An index is often partly known, as the layer's number is in `cache.at[layer, position]`. So a value
is an array of floats here, with NaN for each entry that is not known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import Category, name_of, traits_of

Known = dict[int, np.ndarray]
"""By value. One of which nothing is known is left out."""

_MOST_ENTRIES = 1 << 22


def constants(graph: Graph) -> Known:
    return {
        value: np.asarray(constant, float)
        for value, constant in graph.constants.items()
        if _is_followed(graph.avals[value])
    }


def can_follow(op: Op, graph: Graph) -> bool:
    is_simple = name_of(op.eqn) in _RULES or traits_of(op.eqn).category is Category.IDENTITY
    return is_simple and len(op.outs) == 1 and _is_followed(graph.avals[op.outs[0]])


def follow(op: Op, graph: Graph, known: Known) -> None:
    """Add to `known` what the operation gives. It must be one that `can_follow`."""
    if op.ins and known.keys().isdisjoint(op.ins):
        return
    aval = graph.avals[op.outs[0]]
    ins = [known.get(v, np.broadcast_to(np.nan, graph.avals[v].shape)) for v in op.ins]
    result = _RULES.get(name_of(op.eqn), lambda _, __, x: x)(op.eqn.params, aval.shape, *ins)
    low, high = (
        (0, 1) if aval.dtype == bool else (np.iinfo(aval.dtype).min, np.iinfo(aval.dtype).max)
    )
    is_exact = (max(low, -(2**52)) <= result) & (result <= min(high, 2**52))
    known[op.outs[0]] = np.broadcast_to(np.where(is_exact, result, np.nan), aval.shape)


def _is_followed(aval: Any) -> bool:
    if not isinstance(aval, jax.core.ShapedArray) or not isinstance(aval.dtype, np.dtype):
        return False
    return aval.dtype.kind in "biu" and math.prod(aval.shape) <= _MOST_ENTRIES


Params = Mapping[str, Any]
Shape = tuple[int, ...]


def _entrywise(fn: Callable[..., Any]) -> Callable[..., np.ndarray]:
    return lambda _, __, *xs: np.where(np.isnan(sum(xs)), np.nan, fn(*xs))


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.select([which == i for i in range(len(cases))], cases)


def _broadcast(params: Params, shape: Shape, x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    in_order = x.transpose(np.argsort(params["broadcast_dimensions"]))
    return in_order.reshape([sizes.get(axis, 1) for axis in range(len(shape))])


def _slice(params: Params, _: Shape, x: np.ndarray) -> np.ndarray:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


_RULES: dict[str, Callable[..., np.ndarray]] = {
    "add": _entrywise(np.add),
    "sub": _entrywise(np.subtract),
    "mul": _entrywise(np.multiply),
    "min": _entrywise(np.minimum),
    "max": _entrywise(np.maximum),
    "lt": _entrywise(np.less),
    "select_n": _entrywise(_select),
    "iota": lambda params, shape: np.indices(shape, float, sparse=True)[params["dimension"]],
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda _, shape, x: x.reshape(shape),
    "reshape": lambda params, shape, x: x.transpose(params["dimensions"] or range(x.ndim)).reshape(
        shape
    ),
    "concatenate": lambda params, _, *xs: np.concatenate(xs, params["dimension"]),
    "stack": lambda params, _, *xs: np.stack(xs, params["axis"]),
}
