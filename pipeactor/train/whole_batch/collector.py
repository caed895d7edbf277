"""Gathers the microbatches' outputs for the late phase, and gives each its part of the gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import trees
from pipeactor.core.signature import Abstract, abstract, is_inexact
from pipeactor.ir.rows.facts import TERM, Axis, RowSpan
from pipeactor.ir.rows.phases import Collected, Phases

_UNREAD_BYTES = 16 << 20
_REDUCTIONS = {"reduce_max": np.maximum.reduce, "reduce_min": np.minimum.reduce}


class Collector:
    """The collected values of one chunk. Reading waits for the device, so it is put off."""

    def __init__(self, phases: Phases) -> None:
        self._collected, self._avals = phases.collected, phases.analysis.avals
        self._rows = phases.analysis.rows
        self._parts: list[list[Any]] = [[] for _ in self._collected]
        self._unread: list[tuple[Sequence[Any], int, int]] = []
        self._unread_bytes = 0

    def add(self, arrays: Sequence[Any], size: int, stack: int) -> None:
        """Those of the next `stack` microbatches, each of `size` rows."""
        self._unread.append((arrays, size, stack))
        self._unread_bytes += sum(map(trees.nbytes, arrays))
        if self._unread_bytes > _UNREAD_BYTES:
            self._read()

    def own(self) -> list[list[Any]]:
        """For each value, what this replica has of it: one array, or none if it had no rows."""
        self._read()
        pairs = zip(self._collected, self._parts, strict=True)
        return [[_joined(each, parts)] if parts else [] for each, parts in pairs]

    def whole(self, by_replica: Sequence[Sequence[Sequence[Any]]]) -> list[Any]:
        """The values, from each replica's `own()`."""
        made = []
        for each, *parts in zip(self._collected, *by_replica, strict=True):
            aval, array = self._avals[each.value], _joined(each, [a for own in parts for a in own])
            array = array.reshape(aval.shape)
            made.append(array if trees.is_key(array) else np.asarray(array, aval.dtype))
        return made

    def shapes(self) -> list[Abstract]:
        avals = (self._avals[each.value] for each in self._collected)
        return [Abstract(aval.shape, aval.dtype, False) for aval in avals]

    def part(self, position: int, gradient: Any, spans: Sequence[RowSpan]) -> Any:
        """For a stack of microbatches, their share of the gradient of a collected value."""
        view = self._collected[position].view
        if type(gradient) is Abstract:
            shape = spans[0].shape(gradient.shape, view)
            return abstract(
                jax.ShapeDtypeStruct((len(spans),)[: len(spans) - 1] + shape, gradient.dtype)
            )
        if isinstance(view, Axis):
            parts = [span.rows_of(gradient, view) for span in spans]
        else:
            counts = [view is TERM or span.start == 0 for span in spans]
            parts = [gradient if each else np.zeros_like(gradient) for each in counts]
        return np.stack(parts) if len(parts) > 1 else np.asarray(parts[0])

    def _read(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        for arrays, size, stack in unread:
            for each, parts, array in zip(self._collected, self._parts, arrays, strict=True):
                on_host = array if trees.is_key(array) else np.asarray(array)
                own = list(on_host) if stack > 1 else [on_host]
                if isinstance(each.view, Axis):
                    shape = each.view.unmerged(own[0].shape, size)
                    own = [part.reshape(shape) for part in own]
                parts += own
        for each, parts in zip(self._collected, self._parts, strict=True):
            if len(parts) > 1 and not isinstance(each.view, Axis):
                parts[:] = [_joined(each, parts)]


def _joined(collected: Collected, parts: Sequence[Any]) -> Any:
    first, view = parts[0], collected.view
    if len(parts) == 1:
        return first
    if isinstance(view, Axis):
        return (jnp if trees.is_key(first) else np).concatenate(parts, view.dim + 1)
    if collected.reduction is not None:
        return _REDUCTIONS[collected.reduction](parts)
    if view is not TERM:
        return first
    wide = np.complex128 if np.iscomplexobj(first) else np.float64 if is_inexact(first) else None
    with np.errstate(all="ignore"):
        return np.asarray(np.sum(np.asarray(parts, wide), axis=0))
