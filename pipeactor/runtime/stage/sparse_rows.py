"""A gradient that is zero in most of its rows, as an embedding's is, without those rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SMALLEST_BYTES = 1 << 20
_FEWEST_ROWS = 64


class SparseRows(NamedTuple):
    """`rows` are those at `indices`. An index past the end is padding."""

    indices: Any
    rows: jax.Array


def compressed(gradient: jax.Array) -> jax.Array | SparseRows:
    """The gradient itself, unless that is at least twice as large."""
    if gradient.ndim < 2 or gradient.nbytes < _SMALLEST_BYTES or gradient.sharding.num_devices > 1:
        return gradient
    used = np.flatnonzero(_has_entries(gradient)).astype(np.int32)
    count = max(1 << len(used).bit_length(), _FEWEST_ROWS)  # few sizes, so few programs
    if 2 * count > len(gradient):
        return gradient
    indices = np.pad(used, (0, count - len(used)), constant_values=len(gradient))
    return SparseRows(indices, _take(gradient, indices))


@jax.jit
def _has_entries(gradient: jax.Array) -> jax.Array:
    return jnp.any(gradient != 0, tuple(range(1, gradient.ndim)))


@jax.jit
def _take(gradient: jax.Array, indices: jax.Array) -> jax.Array:
    return gradient.at[indices].get(mode="clip")


def _add(total: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    return total.at[indices].add(rows, mode="drop")


add = jax.jit(_add, donate_argnums=0)
"""`total` with the rows added, in its own memory."""
