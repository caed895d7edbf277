"""The signature of a pytree: its structure, shapes, dtypes and static leaves."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import pickling, trees
from pipeactor.core.trees import Flat, is_numeric

_NEVER_NARROWED = frozenset(
    map(np.dtype, ("bool", "int8", "uint8", "int32", "uint32", "float16", "bfloat16", "float32"))
)


@dataclass
class Abstract:
    """The shape and dtype of an array, used in its place when nothing is computed."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    sharding: Any = None
    """Known once the program that makes it has been compiled."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another stage has a mesh of its own, so only the spec goes there."""
        spec = getattr(self.sharding, "spec", self.sharding)
        spec = spec if isinstance(spec, jax.sharding.PartitionSpec) else None
        return Abstract, (self.shape, self.dtype, self.weak_type, spec)


@dataclass(frozen=True)
class Static:
    """A leaf that is not traced. Comparing pickles works for unhashable values, too."""

    identity: Any
    value: Any = field(compare=False)


class Signature(NamedTuple):
    """A pytree without its arrays' values, by which a trace is cached."""

    skeleton: bytes
    entries: tuple[Any, ...]
    """For each leaf, a `Static` or an array's (shape, dtype, weak_type)."""

    @property
    def array_count(self) -> int:
        return sum(type(entry) is tuple for entry in self.entries)

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        arrays = (entry for entry in self.entries if type(entry) is tuple)
        return [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in arrays]

    def abstract(self) -> list[Abstract]:
        return [Abstract(*entry) for entry in self.entries if type(entry) is tuple]

    def unstacked(self) -> Signature:
        """That of one microbatch in a stack. A scalar is common to all of them."""
        entries = (e if type(e) is not tuple else (e[0][1:], *e[1:]) for e in self.entries)
        return self._replace(entries=tuple(entries))

    def fill(self, arrays: Iterable[Any]) -> Flat:
        """Put arrays back. Given an iterator, it takes only as many as it needs."""
        source = iter(arrays)
        leaves = [next(source) if type(entry) is tuple else entry.value for entry in self.entries]
        return Flat(self.skeleton, leaves)


def split(flat: Flat) -> tuple[Signature, list[Any]]:
    """The signature, and the leaves that are traced, in the dtypes that JAX gives them."""
    entries: list[Any] = []
    arrays = []
    for leaf in flat.leaves:
        cls = type(leaf)
        if cls is np.ndarray and leaf.dtype in _NEVER_NARROWED:
            entries.append((leaf.shape, leaf.dtype, False))
        elif cls is Abstract or isinstance(leaf, jax.Array):
            entries.append((leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)))
        elif cls in trees.NUMBERS:
            if cls is int:
                trees.narrowed(np.int64(leaf))
            entries.append(((), jax.dtypes.canonicalize_dtype(cls), cls is not bool))
        elif is_numeric(leaf):
            if isinstance(leaf, np.ma.MaskedArray):
                raise TypeError("a jitted layer cannot take a masked array: it would lose the mask")
            leaf = trees.narrowed(leaf)
            entries.append((leaf.shape, leaf.dtype, False))
        else:
            entries.append(Static(leaf if cls is str else (pickling.dumps(leaf),), leaf))
            continue
        arrays.append(leaf)
    return Signature(flat.skeleton, tuple(entries)), arrays


def is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def split_traced(tree: Any) -> tuple[Signature, list[jax.Array]]:
    """`split` inside a trace. Every number becomes the JAX array that it would be after a cut."""
    signature, arrays = split(trees.flatten(tree))
    return signature, [a if isinstance(a, jax.Array) else jnp.asarray(a) for a in arrays]


def abstract(array: Any) -> Abstract:
    return Abstract(array.shape, array.dtype, getattr(array, "weak_type", False))


def shape_of(array: Any) -> jax.ShapeDtypeStruct:
    weak = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=weak)
