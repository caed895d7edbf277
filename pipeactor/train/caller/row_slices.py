"""The microbatches of a batch's arrays, as views that are made only when they are needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeactor.core import trees
from pipeactor.ir.rows.facts import Axis, RowSpan


class RowSlices(Sequence[Any]):
    """For each of the consecutive `spans`, a list with its rows of each array."""

    def __init__(self, arrays: Sequence[tuple[Any, Axis]], spans: Sequence[RowSpan]) -> None:
        self._arrays, self._spans = arrays, spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return RowSlices(self._arrays, self._spans[index])
        span = self._spans[index]
        return [span.rows_of(array, axis) for array, axis in self._arrays]

    def stacked(self) -> list[np.ndarray] | None:
        """For spans of one size: each array with a new axis 0 of microbatches, if all are NumPy."""
        first, count, made = self._spans[0], len(self._spans), []
        for array, axis in self._arrays:
            if type(array) is not np.ndarray or not trees.is_numeric(array):
                return None
            rows = first._replace(size=first.size * count).rows_of(array, axis)
            if axis != (0, 1):
                rows = np.moveaxis(rows.reshape(axis.unmerged(rows.shape, count)), axis.dim + 1, 0)
            made.append(rows.reshape(count, *first.shape(array.shape, axis)))
        return made
