"""Which chunk holds which leaf of the user's tree, or which slice of it."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Leaf(NamedTuple):
    """An array of the user's tree. `original` is the earliest place that `Shared` ties it to."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    trainable: bool
    spec: Any
    original: int

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)


class Part(NamedTuple):
    """The leaf at a position among `jax.tree.leaves`, or a range of one of its axes."""

    leaf: int
    axis: int | None = None
    start: int = 0
    stop: int = 0

    def of(self, whole: Any) -> Any:
        if self.axis is None:
            return whole
        return whole[(*[slice(None)] * self.axis, slice(self.start, self.stop))]

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.stop - self.start if i == self.axis else n for i, n in enumerate(whole))


@dataclass(frozen=True, eq=False)
class Layout:
    """The parameters or the state of a model, without the values of its arrays.

    Attributes:
        leaves, statics: The arrays and the other leaves, by position.
        parts: What each chunk holds. It is empty until the model has been cut.
    """

    treedef: Any
    leaves: dict[int, Leaf]
    statics: dict[int, Any]
    parts: tuple[tuple[Part, ...], ...] = ()

    @functools.cached_property
    def _holders(self) -> dict[int, dict[Part, list[int]]]:
        found: dict[int, dict[Part, list[int]]] = {}
        for chunk, parts in enumerate(self.parts):
            for part in parts:
                found.setdefault(part.leaf, {}).setdefault(part, []).append(chunk)
        return found

    def parts_of(self, leaf: int) -> list[Part]:
        """The parts that make up a leaf, in order."""
        return sorted(self._holders.get(leaf, ()))

    def holders(self, part: Part) -> list[int]:
        """The chunks that hold a part. The first owns it."""
        return self._holders[part.leaf][part]

    def nbytes(self, part: Part) -> int:
        leaf = self.leaves[part.leaf]
        return math.prod(part.shape(leaf.shape)) * leaf.dtype.itemsize

    def paths(self, chunks: Iterable[int]) -> list[str]:
        """The paths of the leaves that these chunks hold, whole or in part."""
        held = {part.leaf for chunk in chunks for part in self.parts[chunk]}
        return [leaf.path for leaf in self.leaves.values() if leaf.original in held]

    def tree(self, by_position: Mapping[int, Any], statics: bool = True) -> Any:
        """The user's tree with these arrays, and None in place of the others."""
        known = {**self.statics, **by_position} if statics else by_position
        return self.treedef.unflatten([known.get(i) for i in range(self.treedef.num_leaves)])

    def join(self, by_part: Mapping[Part, Any], statics: bool = True) -> Any:
        """The user's tree of whole leaves. A leaf whose parts are absent is None."""
        wholes: dict[int, Any] = {}
        for position, leaf in self.leaves.items():
            if leaf.original != position:
                wholes[position] = wholes[leaf.original]
                continue
            parts = self.parts_of(position)
            arrays: list[Any] = [by_part.get(part) for part in parts]
            single = len(arrays) == 1 or arrays[0] is None
            wholes[position] = arrays[0] if single else _concatenate(arrays, parts[0].axis)
        return self.tree(wholes, statics)

    def join_chunks(self, by_chunk: Sequence[Sequence[Any]], statics: bool = True) -> Any:
        """`join`, of each chunk's list. What follows a chunk's parts in its list is left out."""
        pairs = zip(self.parts, by_chunk, strict=True)
        by_part = {p: a for parts, own in pairs for p, a in zip(parts, own, strict=False)}
        return self.join(by_part, statics)

    def read_types(self, text: str) -> dict[int, jax.ShapeDtypeStruct]:
        """What `describe_types` was given, by position."""
        return {
            position: jax.ShapeDtypeStruct(
                tuple(shape),
                leaf.dtype if name == leaf.dtype.name else jnp.dtype(name),
                weak_type=weak,
            )
            for (position, leaf), (shape, name, weak) in zip(
                self.leaves.items(), json.loads(text), strict=True
            )
        }


def describe_types(arrays: Iterable[Any]) -> str:
    """The shapes and dtypes of a state's whole arrays, as text that is cheap to compare."""
    return json.dumps([(a.shape, a.dtype.name, getattr(a, "weak_type", False)) for a in arrays])


def _concatenate(arrays: list[Any], axis: Any) -> Any:
    are_keys = jax.dtypes.issubdtype(arrays[0].dtype, jax.dtypes.prng_key)
    return jnp.concatenate(arrays, axis) if are_keys else np.concatenate(arrays, axis)
