"""Reading a checkpoint of one tree of parameters: that of a `Model`, or of a single layer."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.checkpoint.format import arrays, files, manifest, zarr
from pipeactor.checkpoint.format.arrays import Record
from pipeactor.checkpoint.format.manifest import Manifest
from pipeactor.checkpoint.format.matching import Matcher
from pipeactor.checkpoint.format.state import StateCodec
from pipeactor.core import trees
from pipeactor.errors import CheckpointError

_STEP = re.compile(r"\.\w+|\[[^\]]*\]|.")


def state_arrays(state: Any) -> dict[str, Any]:
    """A state's arrays and numbers, by the names that a `Model` gives them."""
    pairs = dict(enumerate(jax.tree.leaves_with_path(state)))
    paths = {i: jax.tree_util.keystr(path) for i, (path, x) in pairs.items() if is_array(x)}
    return {name: pairs[i][1] for i, name in arrays.leaf_names("state", paths).items()}


def is_array(leaf: Any) -> bool:
    return trees.is_numeric(leaf) or isinstance(leaf, trees.NUMBERS)


class StoredTree(contextlib.ExitStack):
    """The checkpoint `found`, in either layout, by the names of the model that restores it.

    Call `match` first. Leaving the context deletes what it has downloaded.
    """

    def __init__(self, matcher: Matcher, found: Manifest) -> None:
        super().__init__()
        self._matcher, self._folder = matcher, matcher.folder / found.revision
        self._parts, self._layout = found.parts, found.layout
        self._local = functools.cache(self._fetch)
        self._decoded: dict[str, Any] = {}
        self._places: dict[str, tuple[str, str]] = {}
        self.records: dict[str, Record] = {}
        """What is stored. A state's shapes may differ from those that it began with."""

    def match(self, ours: Mapping[str, Record], state: Any, optimizer: bool) -> set[str]:
        """The names that can be read. Without `optimizer`, its leaves are ignored.

        `ours` has the model's whole leaves, with its state as it began, and `state` is that
        state's tree.
        """
        places = [(where, key) for where, part in self._parts.items() for key in part["leaves"]]
        renamed = _optimizer_names(ours, [key for _, key in places])
        self._places = {
            renamed.get(key, key): (where, key)
            for where, key in places
            if optimizer or not key.startswith("optimizer")
        }
        self.records = {
            name: self._parts[part]["leaves"][key] for name, (part, key) in self._places.items()
        }
        if self._layout == manifest.BY_LAYER:
            self._decode_state(state)
        initial = self._parts.get(manifest.ARRAYS, {}).get("initial_state")
        theirs = self.records if initial is None else _without_state(self.records) | initial
        return self._matcher.match(theirs, ours)

    def read(self, name: str, part: zarr.LeafRange | None = None) -> Any:
        if name in self._decoded:
            return _take(self._decoded[name], part)
        (where, key), leaf = self._places[name], self.records[name]
        if self._layout == manifest.WHOLE_TREE:
            return zarr.read(self._folder / where, leaf, self._parts[where]["files"], part)
        return _take(arrays.read(self._local(where), {key: leaf})[key], part)

    def _fetch(self, where: str) -> Path:
        local = self.enter_context(files.staging(self._folder / where))
        files.fetch(self._folder / where, local, self._parts[where]["files"])
        return local

    def _decode_state(self, like: Any) -> None:
        where = manifest.layer_part(0)
        part, self.records = self._parts[where], _without_state(self.records)
        if "state" not in part or (like is None and not self._matcher.strict):
            return
        if like is None:
            raise CheckpointError(f"{self._folder.parent} is for another model: only it has state")
        leaves = {name: leaf for name, leaf in part["leaves"].items() if name.startswith("state")}
        stored = arrays.read(self._local(where), leaves)
        state = StateCodec(trees.flatten(like), "the model").decode(part["state"], stored)
        for name, leaf in state_arrays(state).items():
            array = self._decoded[name] = jnp.asarray(leaf)
            self.records[name] = arrays.record(array) | {"weak": getattr(array, "weak_type", False)}


def _without_state(records: Mapping[str, Record]) -> dict[str, Record]:
    return {name: leaf for name, leaf in records.items() if not name.startswith("state")}


def _take(whole: Any, part: zarr.LeafRange | None) -> Any:
    if part is None:
        return whole
    return whole[(*[slice(None)] * part.axis, slice(part.start, part.stop))].copy()


def _optimizer_names(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Our name for each of theirs, if they differ only by the `[0]` of a list with one layer."""
    here, there = (
        sorted(_STEP.findall(name) for name in names if name.startswith("optimizer"))
        for names in (ours, theirs)
    )
    if len(here) != len(there):
        return {}
    for pair in zip(here, there, strict=True):
        short, long = sorted(pair, key=len)
        shortened = [long[:i] + long[i + 1 :] for i, step in enumerate(long) if step == "[0]"]
        if short != long and short not in shortened:
            return {}
    return {"".join(their): "".join(our) for our, their in zip(here, there, strict=True)}
