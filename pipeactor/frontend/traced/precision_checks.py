"""Finds the closed-over NumPy arrays that must not become tracers, or they would lose 64 bits.

A tracer in an array's place turns NumPy's arithmetic into JAX's, which has no 64 bits by default.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.frontend.traced.tracing import ModelTrace, Role
from pipeactor.ir.primitives import Category, name_of, traits_of


def rounded(weights: Sequence[Any]) -> frozenset[int]:
    """The positions of the 64-bit arrays that JAX would hold in 32 bits."""
    narrow = jax.dtypes.canonicalize_dtype
    return frozenset(i for i, w in enumerate(weights) if narrow(w.dtype) != w.dtype)


def require_no_rounding(trace: ModelTrace) -> None:
    """A later input must not lead to arithmetic on an array that the example let JAX round."""
    if trace.model.rounded and (found := trace.model.rounded & _computed_on(trace)):
        shape = trace.model.layouts[Role.CLOSED].leaves[min(found)].shape
        raise ValueError(
            f"for this input the model computes with a closed-over 64-bit array of shape {shape}, "
            "which the stages hold in 32 bits because the example did not. Compute that value "
            "outside the function, or give an example that takes this path"
        )


def needing_numpy(
    trace: ModelTrace, weights: Sequence[Any], run: Callable[[list[Any]], object]
) -> set[int]:
    """The positions of those `weights` that may take part in 64-bit arithmetic of NumPy's.

    `trace` has tracers for them, and `run(arrays)` traces the model with `arrays` in their place.
    """
    suspects = {i for i in _computed_on(trace) if isinstance(weights[i], np.ndarray)}
    read = {*trace.graph.outputs, *(value for op in trace.graph.ops for value in op.ins)}
    unread = {leaf for value, leaf in _closed(trace).items() if value not in read}
    found = set(trace.model.rounded & (suspects | unread))
    if found or not suspects:
        return found

    class Watched(np.ndarray):
        """NumPy tells a subclass of each array that it makes from one."""

        position: int | None

        def __array_finalize__(self, source: Any) -> None:
            self.position = position = getattr(source, "position", None)
            if position is not None and _is_wide(self.dtype) > _is_wide(weights[position].dtype):
                found.add(position)

    arrays = list(weights)
    for i in suspects:
        arrays[i] = weights[i].view(Watched)
        arrays[i].position = i
    run(arrays)
    return found


def _closed(trace: ModelTrace) -> dict[int, int]:
    return {v: part.leaf for v, (role, part) in trace.sources.items() if role is Role.CLOSED}


def _computed_on(trace: ModelTrace) -> set[int]:
    """The closed-over arrays in arithmetic that reads no argument, and so may have been NumPy's."""
    closed = _closed(trace)
    traced = trace.graph.dependents(trace.sources.keys() - closed.keys())
    ops = [op for op in trace.graph.ops if traced.isdisjoint(op.ins) and not _is_exact(trace, op)]
    read = {value for op in ops for value in op.ins}
    read.update(value for op in trace.graph.ops_for(read) for value in op.ins)
    return {closed[value] for value in read & closed.keys()}


def _is_exact(trace: ModelTrace, op: Any) -> bool:
    """Whether it does not matter if its operand is rounded to 32 bits before it or after it."""
    if name_of(op.eqn) == "convert_element_type":
        return jax.numpy.issubdtype(trace.graph.avals[op.outs[0]].dtype, np.inexact)
    return traits_of(op.eqn).category <= Category.ARRANGEMENT


def _is_wide(dtype: np.dtype) -> bool:
    return dtype.itemsize >= (16 if dtype.kind == "c" else 8)
