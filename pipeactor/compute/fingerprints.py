"""Hashes of parameters, which show whether two processes initialized them alike."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import trees

_BLOCK, _PROJECTIONS = 1 << 14, 4
# Relative to a leaf's norm. An accelerator multiplies with as few as 8 bits by default.
_ROUNDING_ON_CPU, _ROUNDING = 2.0**-18, 2.0**-8


class Fingerprint(NamedTuple):
    """A summary of some arrays, small enough to send to another process and compare.

    Attributes:
        bits, exact_bits: The checksums of all arrays, and of those that nothing rounds.
        sketches: A row for each floating array: how far rounding may move a random projection of
            it, and then such projections.
    """

    bits: int
    exact_bits: int
    sketches: list[list[float]]

    def is_close_to(self, other: Fingerprint) -> bool:
        if self.exact_bits != other.exact_bits or len(self.sketches) != len(other.sketches):
            return False
        pairs = zip(self.sketches, other.sketches, strict=True)
        return all(np.allclose(ours[1:], theirs[1:], 0, ours[0]) for ours, theirs in pairs)


def of(arrays: Iterable[Any], platform: str) -> Fingerprint:
    bits, exact_bits, sketches = 0, 0, []
    for array in arrays:
        data = np.asarray(jax.random.key_data(array) if trees.is_key(array) else array)
        raw = trees.raw_bytes(data).data
        bits = zlib.crc32(raw, bits)
        if jnp.issubdtype(data.dtype, jnp.inexact):
            sketches.append(_sketch(data, _ROUNDING_ON_CPU if platform == "cpu" else _ROUNDING))
        else:
            exact_bits = zlib.crc32(raw, exact_bits)
    return Fingerprint(bits, exact_bits, sketches)


def _sketch(data: np.ndarray, rounding: float) -> list[float]:
    rounding = max(rounding, float(jnp.finfo(data.dtype.newbyteorder("=")).eps))
    flat, signs = data.reshape(-1), np.random.default_rng(0)
    squares, projections = 0.0, np.zeros(_PROJECTIONS)
    with np.errstate(over="ignore", invalid="ignore"):
        for part in (flat.real, flat.imag) if np.iscomplexobj(flat) else (flat,):
            for start in range(0, len(part), _BLOCK):
                block = part[start : start + _BLOCK].astype(np.float64)
                block[~np.isfinite(block)] = 0
                squares += float(block @ block)
                sign = 1 if signs.random() < 0.5 else -1
                projections += sign * (_directions()[:, : len(block)] @ block)
    return [4 * rounding * squares**0.5, *map(float, projections)]


@functools.cache
def _directions() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_PROJECTIONS, _BLOCK))
