"""Where the weights live: which layer holds which leaf of the user's tree, or which slice of it.

A layer is what a stage loads: one of the user's own, or a chunk of a `Model`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.compute.loaded_layer import LeafInfo


class Leaf(NamedTuple):
    """One whole array of the user's tree.

    Attributes:
        path, position: Its place in the tree of its `Layer` or `Model`.
        spec: Its `PartitionSpec`, if it has one.
        original: The number of the earliest leaf that `Shared` ties it to, or else its own.
        layer: The index of its `Layer`, if the user gave a list.
    """

    path: str
    position: int
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    trainable: bool
    spec: Any
    original: int
    layer: int | None = None

    @classmethod
    def of(
        cls, info: LeafInfo, spec: Any, original: int, layer: int | None, weak_type: bool = False
    ) -> Leaf:
        return cls(
            path=info.path,
            position=info.position,
            shape=info.shape,
            dtype=info.dtype,
            weak_type=weak_type,
            trainable=info.trainable,
            spec=spec,
            original=original,
            layer=layer,
        )

    @property
    def full_path(self) -> str:
        """Its path in the tree that `params()` gives."""
        return self.path if self.layer is None else f"[{self.layer}]{self.path}"

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)


class Part(NamedTuple):
    """The leaf with this number, or a range of one of its axes."""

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


class Location(NamedTuple):
    """A layer, and an index among that layer's arrays."""

    layer: int
    array: int


@dataclass(frozen=True, eq=False)
class ParamLayout:
    """The shapes of a model's parameters, and the layers that hold them. It has no values.

    A `Model` also has one for its state, and one for the arrays that its function closes over.

    Attributes:
        treedef: The user's tree. A leaf's number is its position here. JAX may be unable to flatten
            the params of a layer with `jit=False`, so they are None here, and are numbered last.
        leaves, statics: The arrays and the other leaves, by number.
        parts: What each layer holds, in the order of its arrays. Tied leaves are all held as
            their original. It is empty until the model has been cut.
        layer_names: What messages call each of the user's layers. It is None for a `Model`.
    """

    treedef: Any
    leaves: dict[int, Leaf]
    statics: dict[int, Any]
    parts: tuple[tuple[Part, ...], ...] = ()
    layer_names: tuple[str, ...] | None = None

    @property
    def is_list(self) -> bool:
        return self.layer_names is not None

    @functools.cached_property
    def _locations(self) -> dict[int, dict[Part, list[Location]]]:
        found: dict[int, dict[Part, list[Location]]] = {}
        for layer, parts in enumerate(self.parts):
            for index, part in enumerate(parts):
                found.setdefault(part.leaf, {}).setdefault(part, []).append(Location(layer, index))
        return found

    def parts_of(self, leaf: int) -> list[Part]:
        """The parts that make up a leaf, in order."""
        return sorted(self._locations.get(leaf, ()))

    def bounds(self, leaf: int) -> tuple[int, ...]:
        """Where the slices of a sliced leaf begin and end."""
        return (0, *(part.stop for part in self.parts_of(leaf)))

    def locations(self, part: Part) -> list[Location]:
        """Everywhere that a part is held. The first one saves it, and the last one updates it."""
        return self._locations[part.leaf][part]

    def holders(self, part: Part) -> list[int]:
        """The layers that hold a part, in order."""
        return list(dict.fromkeys(location.layer for location in self.locations(part)))

    def on_stages(self, layer_stages: Sequence[int]) -> dict[Part, dict[int, Location]]:
        """For each part, its first location on every stage that holds it."""
        found: dict[Part, dict[int, Location]] = {}
        for stage, (layer, parts) in zip(layer_stages, enumerate(self.parts), strict=True):
            for index, part in enumerate(parts):
                found.setdefault(part, {}).setdefault(stage, Location(layer, index))
        return found

    def nbytes(self, part: Part) -> int:
        leaf = self.leaves[part.leaf]
        return math.prod(part.shape(leaf.shape)) * leaf.dtype.itemsize

    def paths(self, layers: Collection[int]) -> list[str]:
        """The paths in `params()` of the leaves that these layers hold, whole or in part."""
        held = {part.leaf for layer in layers for part in self.parts[layer]}
        leaves = (leaf for leaf in self.leaves.values() if leaf.original in held)
        return [leaf.full_path for leaf in leaves if leaf.layer is None or leaf.layer in layers]

    def tree(self, by_number: Mapping[int, Any], statics: bool = True) -> Any:
        """The user's tree with these arrays, and None in place of the others."""
        known = {**self.statics, **by_number} if statics else by_number
        return self.treedef.unflatten([known.get(i) for i in range(self.treedef.num_leaves)])

    def join(self, by_layer: Sequence[Sequence[Any]], statics: bool = True) -> Any:
        """The user's tree of whole leaves, from each layer's list of arrays.

        What follows a layer's parts in its list is left out. A leaf whose parts are None is None.
        """
        pairs = zip(self.parts, by_layer, strict=True)
        by_part = {p: a for parts, own in pairs for p, a in zip(parts, own, strict=False)}
        wholes: dict[int, Any] = {}
        for number, leaf in self.leaves.items():
            if leaf.original != number:
                wholes[number] = wholes[leaf.original]
                continue
            parts = self.parts_of(number)
            arrays: list[Any] = [by_part.get(part) for part in parts]
            single = len(arrays) == 1 or arrays[0] is None
            wholes[number] = arrays[0] if single else _concatenate(arrays, parts[0].axis)
        return self.tree(wholes, statics)


def find_originals(
    infos: Mapping[int, LeafInfo], name: Callable[[LeafInfo], str]
) -> dict[int, int]:
    """`Leaf.original` for each of these leaves, which are by number and in the model's order.

    Raises ValueError if tied leaves disagree.
    """
    firsts: dict[str, int] = {}
    originals = {}
    for number, info in infos.items():
        originals[number] = number if info.tie is None else firsts.setdefault(info.tie, number)
        if _kind(first := infos[originals[number]]) != _kind(info):
            raise ValueError(
                f"the leaves tied as {info.tie!r} must agree in shape, dtype and trainability: "
                f"{name(first)} is {_kind(first)}, but {name(info)} is {_kind(info)}"
            )
    return originals


def _kind(info: LeafInfo) -> str:
    return f"{'trainable' if info.trainable else 'frozen'} {info.dtype}{list(info.shape)}"


def _concatenate(arrays: list[Any], axis: Any) -> Any:
    are_keys = jax.dtypes.issubdtype(arrays[0].dtype, jax.dtypes.prng_key)
    needs_jax = are_keys or isinstance(arrays[0], jax.core.Tracer)
    return jnp.concatenate(arrays, axis) if needs_jax else np.concatenate(arrays, axis)
