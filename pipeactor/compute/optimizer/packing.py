"""Packs a round's scalars into one vector per type, so that it takes few host transfers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.compute.optimizer.gradient import sum_dtype


class Packing:
    """The format of one round, in which stage `s` sends the values `sends[s]`."""

    def __init__(self, sends: Mapping[int, Sequence[int]], avals: Sequence[Any]) -> None:
        self._sends = sends
        self._avals = avals
        self.values = [value for values in sends.values() for value in values]
        self._vectors = self._by_dtype(self.values)
        sent = {stage: list(self._by_dtype(values)) for stage, values in sends.items()}
        self._pieces = [
            [(stage, dtypes.index(dtype)) for stage, dtypes in sent.items() if dtype in dtypes]
            for dtype in self._vectors
        ]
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

    def count(self, stage: int) -> int:
        """How many vectors `stage` sends."""
        return len(self._by_dtype(self._sends.get(stage, ())))

    def pack(self, stage: int, arrays: Mapping[int, jax.Array]) -> list[jax.Array]:
        """The vectors that `stage` sends. Traceable."""
        return [
            jnp.concatenate([arrays[value].astype(dtype).ravel() for value in values])
            for dtype, values in self._by_dtype(self._sends.get(stage, ())).items()
        ]

    def join(self, gathered: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """All stages' vectors as one per type, of the shapes `self.shapes`."""
        return [np.concatenate([gathered[s][i] for s, i in pieces]) for pieces in self._pieces]

    def unpack(self, vectors: Sequence[jax.Array]) -> dict[int, jax.Array]:
        """The values in the joined vectors. Traceable."""
        arrays = {}
        for vector, values in zip(vectors, self._vectors.values(), strict=True):
            start = 0
            for value in values:
                aval = self._avals[value]
                stop = start + math.prod(aval.shape)
                piece = jax.lax.slice(vector, (start,), (stop,))
                arrays[value] = piece.reshape(aval.shape).astype(aval.dtype)
                start = stop
        return arrays
