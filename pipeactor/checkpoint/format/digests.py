"""A hash of an array's bits, such that the hashes of its slices add up to that of the whole.

It is the sum of all words, each times a pseudo-random odd number for its index on each axis,
modulo 2**64. That tells weights apart, but is no defence against someone who forges them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from pipeactor.checkpoint.format.zarr import LeafRange
from pipeactor.core import trees


def digest(array: Any, part: LeafRange | None = None) -> str:
    """The digest of `array`, which is a whole leaf or that `part` of one."""
    data = np.asarray(jax.random.key_data(array) if trees.is_key(array) else array)
    if not data.nbytes:
        return _text(0)
    words = data[..., None].view(f"<u{math.gcd(data.itemsize, 4)}")
    axes = list(range(words.ndim))
    # The longest first, so that what is left is small.
    for axis in sorted(axes, key=words.shape.__getitem__, reverse=True):
        start = part.start if part and part.axis == axis else 0
        factors = _factors(axis, start, words.shape[axes.index(axis)])
        rest = [other for other in axes if other != axis]
        operands: list[Any] = [words, axes, factors, [axis], rest]
        words, axes = np.einsum(*operands, dtype=np.uint64), rest
    return _text(int(words))


def add_up(sections: Iterable[Mapping[Any, str]]) -> dict[Any, str]:
    """The digests of whole leaves, from those of their parts."""
    totals: dict[Any, int] = {}
    for section in sections:
        for name, text in section.items():
            totals[name] = totals.get(name, 0) + int(text, 16)
    return {name: _text(total) for name, total in totals.items()}


def _text(number: int) -> str:
    return f"{number % 2**64:016x}"


def _factors(axis: int, start: int, count: int) -> np.ndarray:
    """Odd numbers from SplitMix64, since NumPy's generators may change between its releases."""
    x = (
        np.arange(start + 1, start + count + 1, dtype=np.uint64) + (axis << 48)
    ) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31 | 1
