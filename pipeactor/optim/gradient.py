"""Turns the gradient accumulators into the gradient, and computes its global norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

NO_NORMS = np.zeros((0, 2), np.float32)
"""The partial norms of a stage without parameters."""


def sum_dtype(dtype: Any) -> np.dtype:
    """The type in which the gradient of a parameter of type `dtype` accumulates."""
    return np.dtype(dtype if np.dtype(dtype).itemsize >= 4 else np.float32)


def gradient(total: jax.Array, divisor: jax.Array, dtype: Any) -> jax.Array:
    return (total / divisor.astype(total.dtype)).astype(dtype)


def partial_norm(dtypes: Sequence[Any], divisor: jax.Array, *accumulators: jax.Array) -> jax.Array:
    """`[root, scale]`: the norm is `root / scale`, and `root` is finite iff every entry is."""
    real = jnp.finfo(jnp.result_type(*(total.dtype for total in accumulators))).dtype

    def measure(scale: float) -> jax.Array:
        squares = jnp.zeros((), real)
        for total, dtype in zip(accumulators, dtypes, strict=True):
            entries = gradient(total, divisor, dtype)
            for part in (entries.real, entries.imag) if jnp.iscomplexobj(total) else (entries,):
                squares += jnp.sum(jnp.square(part.astype(real) * scale))
        return jnp.stack([jnp.sqrt(squares), jnp.asarray(scale, real)])

    # Only an overflow costs a second pass, at a scale where finite squares have a finite sum.
    plain = measure(1.0)
    safe_scale = 2.0 ** -(jnp.finfo(real).maxexp // 2 + 24)
    return jax.lax.cond(jnp.isinf(plain[0]), lambda: measure(safe_scale), lambda: plain)


def is_finite(total: jax.Array, divisor: jax.Array, dtype: Any) -> jax.Array:
    return jnp.all(jnp.isfinite(gradient(total, divisor, dtype)))


def stays_finite(old: jax.Array, new: jax.Array) -> jax.Array:
    """Whether an update makes no entry infinite or NaN. A best loss so far may begin as either."""
    return jnp.all(jnp.isfinite(new) | (new == old) | jnp.isnan(old))


def whole_norm(partial_norms: Sequence[np.ndarray]) -> tuple[float, bool]:
    """The norm of the whole gradient, and whether all its entries are finite."""
    pairs = [pair for of_stage in partial_norms for pair in of_stage.tolist()]
    roots = sum(root for root, _ in pairs)
    if not math.isfinite(roots):
        return roots, False
    return math.hypot(*(root / scale for root, scale in pairs)), True
