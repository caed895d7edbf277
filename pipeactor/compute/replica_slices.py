"""Dividing a stage's leaves among its replicas, and the programs that cut, add and join them."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pipeactor.compute.programs import CompileContext, Program
from pipeactor.ir.regions import AxisRange

_SLACK = 1.01  # a replica may exceed its share by this factor, to keep a leaf whole
_ROWS_PER_REPLICA = 32  # with as many, slices of the first axis are even enough


class ReplicaSlice(NamedTuple):
    """A leaf, or the `span` of it, that one replica looks after."""

    replica: int
    span: AxisRange | None = None


def slicing_axis(shape: Sequence[int], split_axes: Collection[int], replicas: int) -> int | None:
    """The axis to slice a leaf along, if any. It is never one that the mesh splits."""
    axes = [axis for axis, size in enumerate(shape) if axis not in split_axes and size > 1]
    return max(axes, key=lambda axis: min(shape[axis], _ROWS_PER_REPLICA * replicas), default=None)


def divide(
    shapes: Sequence[Sequence[int]], axes: Sequence[int | None], replicas: int
) -> list[list[ReplicaSlice]]:
    """Each leaf's slices, so that all replicas get about as many entries and few leaves are cut.

    A leaf whose entry in `axes` is None stays whole.
    """
    sizes = list(map(math.prod, shapes))
    rows = [1 if a is None else shape[a] for shape, a in zip(shapes, axes, strict=True)]
    loads, fair = [0] * replicas, sum(sizes) / replicas
    replica_slices: list[list[ReplicaSlice]] = [[] for _ in shapes]
    # What can be cut most finely comes last, to fill the gaps.
    for leaf in sorted(range(len(shapes)), key=lambda i: (-sizes[i] // rows[i], -sizes[i])):
        row, counts = sizes[leaf] // rows[leaf], Counter[int]()
        while left := rows[leaf] - counts.total():
            replica = loads.index(min(loads))
            fits = not row or loads[replica] + left * row <= fair * _SLACK
            count = left if fits else min(left, max(1, int((fair - loads[replica]) / row)))
            counts[replica] += count
            loads[replica] += count * row
        axis, bounds = axes[leaf], itertools.accumulate(counts.values(), initial=0)
        replica_slices[leaf] = [
            ReplicaSlice(
                replica, None if axis is None or len(counts) == 1 else AxisRange(axis, *pair)
            )
            for replica, pair in zip(counts, itertools.pairwise(bounds), strict=True)
        ]
    return replica_slices


class ReplicaSlicePrograms:
    """Works on the device, and keeps each array's layout on the mesh. Nothing is awaited."""

    def __init__(self, context: CompileContext) -> None:
        self._context = context
        self._programs: dict[Hashable, Program] = {}

    def take(self, array: jax.Array, span: AxisRange | None) -> jax.Array:
        return array if span is None else self._run(span, span.take, [array])

    def join(self, replica_slices: Sequence[ReplicaSlice], parts: Sequence[jax.Array]) -> jax.Array:
        if (span := replica_slices[0].span) is None:
            return parts[0]
        return self._run(("join", span.axis), lambda *xs: jnp.concatenate(xs, span.axis), parts)

    def combine(self, parts: Sequence[jax.Array], maximum: bool) -> jax.Array:
        """Their sum or maximum, taken in their order."""
        function = jnp.maximum if maximum else jnp.add
        return self._run(("combine", maximum), lambda *xs: functools.reduce(function, xs), parts)

    def _run(self, name: Hashable, fn: Callable[..., Any], args: Sequence[Any]) -> jax.Array:
        shapes = tuple(map(self._context.placement.abstract, args))
        if (key := (name, shapes)) not in self._programs:
            self._programs[key] = Program(
                self._context, lambda *xs: [fn(*xs)], [shapes[0].sharding]
            )
        return self._programs[key].launch(args)[0]
