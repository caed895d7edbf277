"""Computing a range of one large Threefry draw, without the rest of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from pipeactor.core import trees
from pipeactor.ir.regions import AxisRange

_THREEFRY = "key<fry>"
_NEWEST_TESTED = 0, 12, 2
"""Later versions of JAX are checked when they run, which takes a second."""


def mixes_keys(name: str, avals: Sequence[Any]) -> bool:
    """Whether a draw for several keys may depend on all of them, as with XLA's generator."""
    return name.startswith("random_") and any(map(trees.draws_otherwise_under_vmap, avals))


def is_counted(eqn: JaxprEqn) -> bool:
    """Whether each entry of a `random_bits` is a hash of its index, so that `bits` equals it."""
    key: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    plain = len(eqn.outvars) == 1 and eqn.params.get("order") is None
    partitionable = jax.config.values.get("jax_threefry_partitionable", True)
    if not (plain and key.dtype.name == _THREEFRY and partitionable):
        return False
    return jax.version.__version_info__ <= _NEWEST_TESTED or _agrees(result.dtype)


@functools.cache
def _agrees(dtype: np.dtype) -> bool:
    """JAX does not promise how it draws, so see that this version does it as `bits` does."""
    shape, span = (2, 3, 2), AxisRange(1, 1, 3)

    def same() -> jax.Array:
        key = jax.random.key(1, impl="threefry2x32")
        return (
            span.take(jax.random.bits(key, shape, dtype)) == bits(key, shape, dtype, span)
        ).all()

    return bool(jax.jit(same).lower().compile()())


def bits(key: jax.Array, shape: Sequence[int], dtype: np.dtype, span: AxisRange) -> jax.Array:
    """That span of `jax.random.bits(key, shape, dtype)`."""
    row = math.prod(shape[span.axis + 1 :])
    outer = np.arange(math.prod(shape[: span.axis]), dtype=np.uint64) * shape[span.axis]
    # A 64-bit index as two words: that of each run of consecutive entries, plus the place in it.
    starts = ((outer + span.start) * row)[:, None]
    within = jax.lax.iota(np.uint32, (span.stop - span.start) * row)[None]
    low = starts.astype(np.uint32) + within
    high = (starts >> 32).astype(np.uint32) + (low < within).astype(np.uint32)
    first, second = threefry2x32_p.bind(*jax.random.key_data(key), high, low)
    if dtype.itemsize == 8:
        words = jnp.left_shift(first.astype(dtype), np.uint64(32)) | second.astype(dtype)
    else:
        words = (first ^ second).astype(dtype)
    return words.reshape(span.shape(shape))
