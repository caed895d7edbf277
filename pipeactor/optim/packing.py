"""Packs a round's scalars into one vector per type, so that it takes few host transfers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.optim.gradient import sum_dtype
from pipeactor.optim.parts import UpdatePart


class Packing:
    """The format of one round, in which each part sends the values `sends[part]`.

    A stage sends the vectors of its parts in order.
    """

    def __init__(self, sends: Mapping[UpdatePart, Sequence[int]], avals: Sequence[Any]) -> None:
        self.sends = dict(sorted(sends.items()))
        self._avals = avals
        self.values = [value for values in self.sends.values() for value in values]
        self._vectors = self._by_dtype(self.values)
        self._places: dict[np.dtype, list[tuple[int, int]]] = {d: [] for d in self._vectors}
        counts: Counter[int] = Counter()
        for part, values in self.sends.items():
            for dtype in self._by_dtype(values):
                self._places[dtype].append((part.stage, counts[part.stage]))
                counts[part.stage] += 1
        self.shapes = [
            jax.ShapeDtypeStruct((sum(math.prod(avals[v].shape) for v in values),), dtype)
            for dtype, values in self._vectors.items()
        ]

    def _by_dtype(self, values: Sequence[int]) -> dict[np.dtype, list[int]]:
        groups: dict[np.dtype, list[int]] = {}
        for value in values:
            # float32 holds every narrower type exactly, so most rounds need a single vector.
            groups.setdefault(sum_dtype(self._avals[value].dtype), []).append(value)
        return groups

    def count(self, part: UpdatePart) -> int:
        """How many vectors `part` sends."""
        return len(self._by_dtype(self.sends.get(part, ())))

    def pack(self, part: UpdatePart, arrays: Mapping[int, jax.Array]) -> list[jax.Array]:
        """The vectors that `part` sends. Traceable."""
        return [
            jnp.concatenate([arrays[value].astype(dtype).ravel() for value in values])
            for dtype, values in self._by_dtype(self.sends.get(part, ())).items()
        ]

    def join(self, gathered: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """All stages' vectors as one per type, of the shapes `self.shapes`."""
        return [
            np.concatenate([gathered[stage][index] for stage, index in places])
            for places in self._places.values()
        ]

    def unpack(self, vectors: Sequence[jax.Array]) -> dict[int, jax.Array]:
        """The values in the joined vectors. Traceable."""
        arrays = {}
        for vector, values in zip(vectors, self._vectors.values(), strict=True):
            start = 0
            for value in values:
                aval = self._avals[value]
                stop = start + math.prod(aval.shape)
                span = jax.lax.slice(vector, (start,), (stop,))
                arrays[value] = span.reshape(aval.shape).astype(aval.dtype)
                start = stop
        return arrays
