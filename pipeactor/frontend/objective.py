"""The user's loss function, its checks and its `(total, weight)` form, and targets for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import signature, trees
from pipeactor.core.failure import LOSS, Blame, blame
from pipeactor.core.signature import Abstract
from pipeactor.core.trees import Flat, is_numeric

WHOLE_BATCH = "whole"
RowFraction = float | str | None
"""A microbatch's part of the batch's rows, if that is known, or `WHOLE_BATCH`."""


class Objective(NamedTuple):
    """The user's loss. Without a `loss`, the model returns its own."""

    loss: Callable[..., Any] | None
    has_aux: bool

    def of_whole_batch(self, y: Any, targets: Any) -> tuple[jax.Array, Any, Any]:
        """`(loss, weight, metrics)`. The loss has already been divided by the weight."""
        total, weight, metrics = self._call(y, targets)
        return (total, 1.0, metrics) if weight is None else (total / weight, weight, metrics)

    def trace(self, y: Any, targets: Any, fraction: Any) -> tuple[jax.Array, Any, Any]:
        """`(total, weight, metrics)` of a microbatch that has this `RowFraction`."""
        if isinstance(fraction, str):
            loss, weight, metrics = self.of_whole_batch(y, targets)
            counts = weight if type(weight) is float else (weight != 0).astype(loss.dtype)
            return loss, counts, metrics
        total, weight, metrics = self._call(y, targets)
        if weight is not None:
            return total, weight, metrics
        if fraction is None:
            with blame("loss", LOSS, argument=True):
                raise ValueError(
                    "loss returned a mean, but a microbatch has no arrays that agree on axis 0, so "
                    "its number of rows is unknown; return (total, weight) instead"
                )
        return total * fraction, jnp.asarray(fraction, total.dtype), metrics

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


def guess_targets(objective: Objective, y: Flat) -> Flat | None:
    """The first of the usual kinds of targets with which the loss can be traced."""
    layout = signature.split(y)[0]
    shapes = layout.shapes()
    guesses: list[Any] = [None]
    if shapes and (main := shapes[0]).shape:
        labels = Abstract(main.shape[:-1], jax.dtypes.canonicalize_dtype(np.int64), False)
        guesses += [Abstract(main.shape, main.dtype, False), labels]
    flats = [trees.flatten(guess) for guess in guesses]
    if len(shapes) > 1:
        flats.append(layout.fill(Abstract(a.shape, a.dtype, False) for a in shapes))
    for flat in flats:
        with contextlib.suppress(Blame):
            _trace_loss(objective, layout, signature.split(flat)[0])
            return flat
    return None


def _trace_loss(objective: Objective, *layouts: signature.Signature) -> None:
    def loss(arrays: list[list[Any]]) -> None:
        pairs = zip(layouts, arrays, strict=True)
        y, targets = (trees.unflatten(layout.fill(own)) for layout, own in pairs)
        objective.trace(y, targets, 1.0)

    jax.eval_shape(loss, [layout.shapes() for layout in layouts])
