"""Ranges of an array along one axis."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


class AxisRange(NamedTuple):
    """The entries from `start` to `stop` along `axis`, and all along the other axes."""

    axis: int
    start: int
    stop: int

    def __str__(self) -> str:
        return f"[{':, ' * self.axis}{self.start}:{self.stop}]"

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return (*whole[: self.axis], self.stop - self.start, *whole[self.axis + 1 :])

    def take(self, array: Any) -> Any:
        """A NumPy array gives a view, so the rest of a memory-mapped file is never read."""
        if isinstance(array, jax.Array) or getattr(array, "weak_type", False):
            return jax.lax.slice_in_dim(array, self.start, self.stop, axis=self.axis)
        return array[(*[slice(None)] * self.axis, slice(self.start, self.stop))]

    def take_each(self, *arrays: Any) -> list[Any]:
        return list(map(self.take, arrays))

    def moved(self, offset: int) -> AxisRange:
        return AxisRange(self.axis, self.start + offset, self.stop + offset)

    def contains(self, other: AxisRange) -> bool:
        return self.axis == other.axis and self.start <= other.start and other.stop <= self.stop


class Slicing(NamedTuple):
    """An array in slices along `axis`. `bounds` rises strictly, from 0 to the axis's size."""

    axis: int
    bounds: tuple[int, ...]

    @property
    def spans(self) -> list[AxisRange]:
        return [AxisRange(self.axis, *pair) for pair in itertools.pairwise(self.bounds)]


class Region(NamedTuple):
    """A span of one of a graph's values, or all of it."""

    value: int
    span: AxisRange | None = None
