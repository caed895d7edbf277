"""The user's loss, in the one form that the rest of training uses: a total and its weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import trees
from pipeactor.core.failure import LOSS, blame
from pipeactor.core.trees import Flat, is_numeric

_WITHOUT_METRICS = trees.flatten((0.0, 0.0, None)).skeleton
_NO_METRICS = trees.flatten(None)

WHOLE_BATCH = "whole"
Share = float | str | None
"""A microbatch's part of the batch's rows, if that is known, or `WHOLE_BATCH`."""


class Objective(NamedTuple):
    """Without a `loss`, the model returns its own."""

    loss: Callable[..., Any] | None
    has_aux: bool

    def of_whole_batch(self, y: Any, targets: Any) -> tuple[jax.Array, Any, Any]:
        """`(loss, weight, metrics)`. The loss has already been divided by the weight."""
        total, weight, metrics = self._call(y, targets)
        return (total, 1.0, metrics) if weight is None else (total / weight, weight, metrics)

    def trace(self, y: Any, targets: Any, share: Any) -> tuple[jax.Array, Any, Any]:
        """`(total, weight, metrics)` of a microbatch that has this `Share`."""
        if isinstance(share, str):
            loss, weight, metrics = self.of_whole_batch(y, targets)
            counts = weight if type(weight) is float else (weight != 0).astype(loss.dtype)
            return loss, counts, metrics
        total, weight, metrics = self._call(y, targets)
        if weight is not None:
            return total, weight, metrics
        if share is None:
            with blame("loss", LOSS, argument=True):
                raise ValueError(
                    "loss returned a mean, but a microbatch has no arrays that agree on axis 0, so "
                    "its number of rows is unknown; return (total, weight) instead"
                )
        return total * share, jnp.asarray(share, total.dtype), metrics

    def _call(self, y: Any, targets: Any) -> tuple[jax.Array, jax.Array | None, Any]:
        with blame("loss", LOSS):
            result = y if self.loss is None else self.loss(y, targets)
        with blame("loss", LOSS, argument=True):
            metrics = None
            if self.has_aux:
                if not _is_pair(result):
                    raise TypeError("with has_aux=True, loss must return (loss, metrics)")
                result, metrics = result
            if not _is_pair(result):
                return _scalar(result, ""), None, metrics
            weight = jax.lax.stop_gradient(_scalar(result[1], "the weight in "))
            return _scalar(result[0], "the total in "), weight, metrics


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _scalar(value: Any, part: str) -> jax.Array:
    is_number = is_numeric(value) or isinstance(value, trees.NUMBERS)
    if not is_number or np.shape(value) != () or trees.is_key(value) or jnp.iscomplexobj(value):
        raise ValueError(
            f"loss must return a real scalar or a pair (total, weight) of them, but {part}its "
            f"result is {trees.describe_leaf(value)}; for metrics, pass has_aux=True"
        )
    dtype = jnp.result_type(value)
    wide = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 4
    return jnp.asarray(value).astype(dtype if wide else jnp.float32)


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
