"""Evaluates a graph's small constants, such as `arange(len(x))`, in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeactor.ir.primitives import name_of
from pipeactor.ir.rows.facts import Origin

if TYPE_CHECKING:
    from pipeactor.ir.rows.analysis import RowAnalysis


def _spread(array: Any, axes: Any, shape: tuple[int, ...]) -> np.ndarray:
    others = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return np.broadcast_to(np.expand_dims(array, others), shape)


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "iota": lambda p, shape: _spread(np.arange(shape[p["dimension"]]), [p["dimension"]], shape),
    "broadcast_in_dim": lambda p, shape, a: _spread(a, p["broadcast_dimensions"], shape),
    "reshape": lambda p, shape, a: np.transpose(a, p["dimensions"] or range(a.ndim)).reshape(shape),
    "select_n": lambda p, shape, which, *cases: np.choose(which.astype(int), cases),
    "lt": lambda p, shape, a, b: a < b,
    "add": lambda p, shape, a, b: a + b,
    "sub": lambda p, shape, a, b: a - b,
    "mul": lambda p, shape, a, b: a * b,
    **dict.fromkeys(
        ("convert_element_type", "squeeze", "stage", "copy"), lambda p, shape, a: a.reshape(shape)
    ),
}


def value_of(analysis: RowAnalysis, value: int) -> np.ndarray | None:
    """None unless it is a constant that is made in one of the usual ways."""
    aval = analysis.avals[value]
    if analysis.facts[value].kind is not Origin.CONSTANT or not isinstance(aval.dtype, np.dtype):
        return None
    if value in analysis.constants:
        return np.asarray(analysis.constants[value], aval.dtype)
    op = analysis.makers.get(value)
    if op is None or (compute := _IN_NUMPY.get(name_of(op.eqn))) is None:
        return None
    operands = [value_of(analysis, each) for each in op.ins]
    if any(each is None for each in operands):
        return None
    return np.asarray(compute(op.eqn.params, aval.shape, *operands), aval.dtype)
