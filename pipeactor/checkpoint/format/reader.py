"""A checkpoint of any format, presented as named arrays that can be read by slices."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from pipeactor.checkpoint.format import files, manifest, orbax_reader, zarr
from pipeactor.checkpoint.format.manifest import Manifest
from pipeactor.checkpoint.format.records import LeafKey, Record
from pipeactor.checkpoint.format.zarr import LeafRange

Request = tuple[LeafKey, LeafRange | None]
"""A whole leaf, or a slice of it."""

_PATH_STEP = re.compile(r"\.\w+|\[[^\]]*\]|.")


class CheckpointReader:
    """The checkpoint that `found` describes. Only `read` touches its files.

    Attributes:
        leaves: The record of every leaf, with or without data.
        initial_state: The records of the arrays that the layers' state began with.
        state_trees: For a list of layers, what `StateCodec` made of each state, by layer.
        digests: Of the frozen leaves that it omits. An older checkpoint may have none.
    """

    def __init__(self, folder: Path, found: Manifest) -> None:
        self._folder, self._parts = folder / found.revision, found.parts
        self.is_list = found.is_list
        self._places = {
            self._key(part, name): (part, name)
            for part, about in found.parts.items()
            for name in about["leaves"]
        }
        self.leaves: dict[LeafKey, Record] = self._by_key("leaves")
        self.initial_state: dict[LeafKey, Record] = self._by_key("initial_state")
        self.digests: dict[LeafKey, str] = self._by_key("digests")
        self.state_trees: dict[int, Any] = {}
        for part, about in found.parts.items():
            self.state_trees |= {int(i): tree for i, tree in about.get("state_trees", {}).items()}
            if "state" in about:
                self.state_trees[_layer_of(part)] = about["state"]

    def _key(self, part: str, name: str) -> LeafKey:
        if part == manifest.ARRAYS or name.startswith("optimizer"):
            return LeafKey.parse(name, self.is_list)
        return LeafKey(_layer_of(part), name)

    def _by_key(self, field: str) -> dict[LeafKey, Any]:
        return {
            self._key(part, name): value
            for part, about in self._parts.items()
            for name, value in about.get(field, {}).items()
        }

    def of_kind(self, kind: str) -> dict[LeafKey, Record]:
        """The leaves of the "params", the "state" or the "optimizer"."""
        return {key: leaf for key, leaf in self.leaves.items() if key.kind == kind}

    def rename_optimizer_leaves(self, ours: Iterable[LeafKey]) -> None:
        """Give them our names, if those differ only by the `[0]` of a list with one layer."""
        here, there = (sorted(keys, key=_path_steps) for keys in (ours, self.of_kind("optimizer")))
        if len(here) == len(there) and all(map(_differ_by_an_index, here, there)):
            renamed = dict(zip(there, here, strict=True))
            self.leaves = {renamed.get(key, key): leaf for key, leaf in self.leaves.items()}
            self._places = {renamed.get(key, key): place for key, place in self._places.items()}

    def read(self, requests: Sequence[Request]) -> Iterator[tuple[int, Any]]:
        """Each request's index and its array, in any order. Only a few are in memory at a time."""
        by_part: dict[str, dict[int, Request]] = collections.defaultdict(dict)
        for index, (key, span) in enumerate(requests):
            by_part[self._places[key][0]][index] = key, span
        for part, own in by_part.items():
            yield from (self._read_zarr if part == manifest.ARRAYS else self._read_orbax)(part, own)

    def _read_zarr(self, part: str, requests: Mapping[int, Request]) -> Iterator[tuple[int, Any]]:
        for batch in self._batches(requests):
            leaves = [(self.leaves[key], span) for key, span in batch.values()]
            arrays = zarr.read(self._folder / part, self._parts[part]["files"], leaves)
            yield from zip(batch, arrays, strict=True)

    def _read_orbax(self, part: str, requests: Mapping[int, Request]) -> Iterator[tuple[int, Any]]:
        with files.staging(self._folder / part) as local:
            files.fetch(self._folder / part, local, self._parts[part]["files"])
            for batch in self._batches(requests):
                leaves = {self._places[key][1]: self.leaves[key] for key, _ in batch.values()}
                wholes = orbax_reader.read(local, leaves)
                for index, (key, span) in batch.items():
                    whole = wholes[self._places[key][1]]
                    yield index, span.take(whole) if span else whole

    def _batches(self, requests: Mapping[int, Request]) -> Iterator[dict[int, Request]]:
        return map(dict, files.batches(requests.items(), lambda item: self._nbytes(item[1][0])))

    def _nbytes(self, key: LeafKey) -> int:
        leaf = self.leaves[key]
        itemsize = 4 * leaf["words"] if "prng" in leaf else jnp.dtype(leaf["dtype"]).itemsize
        return math.prod(leaf["shape"]) * itemsize


def _layer_of(part: str) -> int:
    return int(part.removeprefix("layer-"))


def _path_steps(key: LeafKey) -> list[str]:
    return _PATH_STEP.findall(key.name)


def _differ_by_an_index(one: LeafKey, other: LeafKey) -> bool:
    short, long = sorted([_path_steps(one), _path_steps(other)], key=len)
    shortened = [long[:i] + long[i + 1 :] for i, step in enumerate(long) if step == "[0]"]
    return short == long or short in shortened
