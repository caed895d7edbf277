"""Adding up the losses and the metrics of a step's microbatches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeactor.core import trees
from pipeactor.core.failure import LOSS, blame
from pipeactor.core.trees import Flat, is_numeric

_WITHOUT_METRICS = trees.flatten((0.0, 0.0, None)).skeleton
_NO_METRICS = trees.flatten(None)


def _weighted(metric: Any, weight: float) -> Any:
    """The metric of a whole batch has the weight 1, and keeps its dtype."""
    if trees.is_key(metric):
        return metric
    return np.asarray(metric) if weight == 1 else np.asarray(metric, np.float64) * weight


@dataclass
class LossAccumulator:
    """Accumulators over microbatches, in float64. `metrics` holds each metric times its weight."""

    total: float = 0.0
    weight: float = 0.0
    metrics: Flat | None = None
    weightless: int = 0
    """How many microbatches had the weight zero."""

    def count(self, result: Flat) -> None:
        """Add `(total, weight, metrics)` of a microbatch, or of each one in a stack."""
        totals, weights = (np.ravel(leaf).tolist() for leaf in result.leaves[:2])
        stacked, metrics = np.ndim(result.leaves[1]), _NO_METRICS
        if result.skeleton != _WITHOUT_METRICS:
            metrics = trees.flatten(trees.unflatten(result)[2])
        for i, (total, weight) in enumerate(zip(totals, weights, strict=True)):
            if weight == 0:  # its total and its metrics may well be NaN
                self.weightless += 1
                continue
            leaves = [
                _weighted(a[i] if stacked else a, weight) if is_numeric(a) else a
                for a in metrics.leaves
            ]
            own = Flat(metrics.skeleton, leaves) if leaves else metrics
            self.add(LossAccumulator(total, weight, own))

    def add(self, other: LossAccumulator) -> None:
        self.total += other.total
        self.weight += other.weight
        self.weightless += other.weightless
        if (
            self.metrics is None
            or other.metrics is None
            or self.metrics is other.metrics is _NO_METRICS
        ):
            self.metrics = self.metrics or other.metrics
            return
        ours, theirs = self.metrics, other.metrics
        others: list[Any] | None = theirs.leaves
        if theirs.skeleton != ours.skeleton:  # a dict may merely be in another order
            by_path = dict(zip(trees.paths(theirs), theirs.leaves, strict=True))
            paths = trees.paths(ours)
            others = [by_path[path] for path in paths] if set(paths) == set(by_path) else None
        if others is None or list(map(np.shape, ours.leaves)) != list(map(np.shape, others)):
            with blame("loss", LOSS, argument=True):
                raise ValueError(
                    "the metrics that loss returns must be alike in every microbatch, "
                    f"but are {trees.describe(ours)} and then {trees.describe(theirs)}"
                )
        pairs = zip(ours.leaves, others, strict=True)
        sums = [np.add(a, b, dtype=np.float64) if is_numeric(a) else a for a, b in pairs]
        self.metrics = Flat(ours.skeleton, sums)

    @property
    def loss(self) -> float:
        return self.total / self.weight if self.weight else float("nan")

    def mean_metrics(self) -> Any:
        def mean(leaf: Any) -> Any:
            if not is_numeric(leaf):
                return leaf
            value = leaf if self.weight == 1 else leaf / self.weight
            return value if np.ndim(value) or trees.is_key(value) else value.item()

        if self.metrics is None or not self.weight:
            return None
        return trees.map_leaves(mean, trees.unflatten(self.metrics))
