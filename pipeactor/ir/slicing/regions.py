"""Ranges of arrays, and the steps that compute some from others."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from pipeactor.ir.graph import Op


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


class SliceStep(NamedTuple):
    """`run(*needs) -> gives`, which is traceable.

    Attributes:
        op: The graph's own operation, if the step is just that.
        joins: Whether it combines what comes from different slices.
    """

    needs: Sequence[Region]
    gives: Sequence[Region]
    run: Callable[..., Sequence[Any]]
    op: Op | None = None
    joins: bool = False


class SliceSteps(NamedTuple):
    """A way to compute some regions, in order, and the regions of the inputs that it reads."""

    steps: list[SliceStep]
    inputs: list[Region]
