"""The arithmetic of all_reduce: in rank order, at full precision, and rounded once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

FUNCTIONS: dict[str, Any] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_BLOCK_ITEMS = 1 << 15  # so that the wide totals stay in the cache


@functools.cache
def result_dtype(dtype: np.dtype, op: str) -> np.dtype:
    if op in ("min", "max") or jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    if op == "mean":
        return np.dtype(np.float64)
    return np.dtype(np.uint64 if jnp.issubdtype(dtype, jnp.unsignedinteger) else np.int64)


@functools.cache
def _wide_dtype(dtype: np.dtype, op: str) -> np.dtype:
    if FUNCTIONS[op] is np.add and jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize <= 8:
        return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    return dtype


@np.errstate(all="ignore")  # an infinity is a result like any other
def reduce_into(out: np.ndarray, parts: Sequence[np.ndarray], op: str) -> None:
    """Reduce the ranks' vectors. `out` has their length and their `result_dtype`."""
    function = FUNCTIONS[op]
    if len(parts) == 2 and op != "mean" and out.dtype == parts[0].dtype:
        function(*parts, out=out)  # one operation rounds only once anyway
        return
    wide = _wide_dtype(out.dtype, op)
    for start in range(0, len(out), _BLOCK_ITEMS):
        block = slice(start, start + _BLOCK_ITEMS)
        total = parts[0][block].astype(wide)
        for part in parts[1:]:
            function(total, part[block].astype(wide, copy=False), out=total)
        out[block] = total / len(parts) if op == "mean" else total
