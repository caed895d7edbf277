"""A rank's layers and their optimizer state, by the names in a checkpoint by layer."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.checkpoint.format import arrays, files, manifest, tree
from pipeactor.checkpoint.format.arrays import Record, record
from pipeactor.checkpoint.format.manifest import MODEL_WIDE, Manifest, layer_part
from pipeactor.checkpoint.format.matching import Matcher, omitted
from pipeactor.checkpoint.format.state import StateCodec, combine
from pipeactor.checkpoint.stage.capture import Piece, detached
from pipeactor.checkpoint.stage.frozen import OwnedLeaf
from pipeactor.compute.loaded_layer import LeafInfo
from pipeactor.compute.replacement import Replacement, replace_array, replace_state
from pipeactor.core import trees
from pipeactor.core.trees import as_kind, kind_of
from pipeactor.errors import CheckpointError
from pipeactor.runtime.stage.session import Session
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.stage.training import Training


class LayerInventory:
    """The layer None stands for the optimizer's leaves that belong to the whole model."""

    def __init__(
        self, model: StageModel, training: Training | None, codecs: Mapping[int, StateCodec]
    ) -> None:
        self._catalog, self._weights, self._codecs = model.catalog, model.weights, codecs
        self._has_optimizer = training is not None
        self._optimizer: Any = training and training.optimizer_state
        self._places: dict[int | None, dict[str, tuple[Any, Any]]] = {None: {}}
        """By layer and name, the container of an array and its key there."""
        for index, loaded in model.weights.layers.items():
            self._places[index] = {
                name: (model.weights.arrays, loaded.slots[info.position])
                for info, name in self._names(index).items()
                if model.catalog.is_original(info)
            }
        self._state_paths: dict[int | None, dict[str, str]] = {index: {} for index in self._places}
        """By layer and name, the path of a leaf in the optimizer's state."""
        if training is not None:
            for path, owner in training.optimizer.state_owners.items():
                layer = None if owner is None else training.trained[owner].layer
                self._state_paths[layer][f"optimizer{path}"] = path

    def owned(self) -> list[OwnedLeaf]:
        return [
            OwnedLeaf(layer, name, slot)
            for layer in self._weights.layers
            for name, (_, slot) in self._places[layer].items()
        ]

    def gather(self, session: Session, trainable_only: bool, copy: bool) -> Iterator[Piece]:
        """The stage's ranks gather each layer, and the first gets it to write.

        Without `copy`, it must be written before the model changes.
        """
        weights, on_host = self._weights, self._weights.placement.on_host
        for index in [*weights.layers, *([None] if 0 in weights.layers else [])]:
            paths = self._state_paths[index].items()
            changing = {leaf: self._optimizer.fetch(session, path) for leaf, path in paths}
            if session.replica:
                continue
            frozen, state, about, unstored = {}, {}, {}, self._later_places(index)
            for name, (holder, slot) in self._places[index].items():
                if weights.infos[slot].trainable:
                    changing[name] = on_host(holder[slot])
                elif trainable_only:
                    unstored[name] = omitted(record(holder[slot]))
                else:
                    frozen[name] = on_host(holder[slot])
            if index is not None and index in self._codecs:
                codec = self._codecs[index]
                outline, held = codec.encode(trees.unflatten(weights.states[index]))
                about = {"state": outline, "initial_state": codec.initial_arrays}
                state = {name: on_host(array) for name, array in held.items()}
            if session.shard:
                continue
            if copy:
                changing = {name: detached(array) for name, array in changing.items()}
                state = {name: detached(array, in_place=True) for name, array in state.items()}
            whole = changing | frozen | state
            yield functools.partial(_write, _part_name(index), whole, unstored, about)

    def read(self, matcher: Matcher, found: Manifest) -> list[Replacement]:
        if found.layout == manifest.WHOLE_TREE:
            with tree.StoredTree(matcher, found) as whole:
                return self._read_model(whole)
        changes: list[Replacement] = []
        for index in [*self._weights.layers, None]:
            name = _part_name(index)
            part = found.parts.get(name, {"leaves": {}, "files": {}})
            others = self._state_paths[index].keys() - (ours := self._held_paths(index))
            wanted = self._match(matcher, index, part) - others
            if index in self._codecs:
                wanted |= {leaf for leaf in part["leaves"] if leaf.startswith("state")}
            with files.staging(path := matcher.folder / found.revision / name) as local:
                files.fetch(path, local, part["files"])
                stored = arrays.read(local, {leaf: part["leaves"][leaf] for leaf in sorted(wanted)})
            for leaf, state_path in ours.items():
                changes += (
                    self._optimizer.replace(state_path, stored[leaf]) if leaf in stored else []
                )
            for leaf, place in self._places[index].items():
                if leaf in stored:
                    changes.append(replace_array(self._weights, *place, stored[leaf]))
            if index is not None and index in self._codecs:
                changes += self._read_state(matcher, index, part, stored)
        return changes

    def _read_state(
        self, matcher: Matcher, index: int, part: Mapping[str, Any], stored: Mapping[str, Any]
    ) -> list[Replacement]:
        """The stored tree replaces ours whole, unless the layer began with other leaves."""
        codec, known = self._codecs[index], "state" in part
        state = codec.decode(part["state"], stored) if known else ()
        same = known and part["initial_state"].keys() == codec.initial_arrays.keys()
        if not matcher.strict and not (same and codec.covers(state)):
            state, missing = combine(trees.unflatten(self._weights.states[index]), state)
            matcher.missing += [f"{name}{self._where(index)}" for name in missing]
        return [replace_state(self._weights, index, state)] if known else []

    def _read_model(self, stored: tree.StoredTree) -> list[Replacement]:
        """A `Model`'s checkpoint, into the only layer. Its state must have the present shapes."""
        state = trees.unflatten(self._weights.states[0]) if self._codecs else None
        present = tree.state_arrays(state)
        ours = self._records(0) | self._records(None)
        ours |= {name: record(jnp.asarray(leaf)) for name, leaf in present.items()}
        provided = stored.match(ours, state, self._has_optimizer)
        changes = [
            replace_array(self._weights, *place, stored.read(name))
            for name, place in self._places[0].items()
            if name in provided
        ]
        for name, path in (self._held_paths(0) | self._held_paths(None)).items():
            changes += self._optimizer.replace(path, stored.read(name)) if name in provided else []
        if self._codecs:
            values = (_like(x, stored.read(n)) if n in provided else x for n, x in present.items())
            state = jax.tree.map(lambda x: next(values) if tree.is_array(x) else x, state)
            changes.append(replace_state(self._weights, 0, state))
        return changes

    def _match(self, matcher: Matcher, index: int | None, part: Mapping[str, Any]) -> set[str]:
        """The names to read, besides state. That is compared as it began, before training."""
        ignored = ("state",) if self._has_optimizer else ("state", "optimizer")
        theirs = {n: leaf for n, leaf in part["leaves"].items() if not n.startswith(ignored)}
        ours, where = self._records(index), self._where(index)
        initial = (
            self._codecs[index].initial_arrays
            if index is not None and index in self._codecs
            else {}
        )
        provided = matcher.match(theirs | part.get("initial_state", {}), ours | initial, where)
        if matcher.strict and ("state" in part) != (index in self._codecs):
            raise CheckpointError(
                f"{matcher.folder} is for another model: only one has the state{where}"
            )
        return provided - initial.keys()

    def _where(self, layer: int | None) -> str:
        return "" if layer is None else f" of {self._weights.layers[layer].where}"

    def _held_paths(self, layer: int | None) -> dict[str, str]:
        """Those of `_state_paths` of which this replica has a part."""
        return {
            n: path for n, path in self._state_paths[layer].items() if self._optimizer.is_held(path)
        }

    def _names(self, layer: int) -> dict[LeafInfo, str]:
        infos = self._catalog.entries[layer].infos
        names = arrays.leaf_names("params", {info.position: info.path for info in infos})
        return {info: names[info.position] for info in infos}

    def _arrays(self, layer: int | None) -> dict[str, Any]:
        """A tied leaf is here only at its earliest place."""
        return {name: holder[key] for name, (holder, key) in self._places[layer].items()}

    def _records(self, layer: int | None) -> dict[str, Record]:
        records = {name: record(array) for name, array in self._arrays(layer).items()}
        for name, path in self._state_paths[layer].items():
            records[name] = record(self._optimizer.optimizer.whole_state[path])
        return records | self._later_places(layer)

    def _later_places(self, layer: int | None) -> dict[str, Record]:
        """The records of the tied leaves that are stored at an earlier place."""
        records = {}
        for info, name in ({} if layer is None else self._names(layer)).items():
            if info.tie is not None and not self._catalog.is_original(info):
                first = self._catalog.ties[info.tie][0]
                place = [first.layer, self._names(first.layer)[first]]
                records[name] = record(info) | {"tied_to": place}
        return records


def _write(
    name: str,
    stored: Mapping[str, Any],
    unstored: Mapping[str, Record],
    about: dict[str, Any],
    folder: Path,
) -> dict[str, Any]:
    part = arrays.write(folder / name, stored) | about
    part["leaves"] |= unstored
    return {name: part}


def _part_name(layer: int | None) -> str:
    return MODEL_WIDE if layer is None else layer_part(layer)


def _like(present: Any, stored: Any) -> Any:
    return stored.item() if type(present) in trees.NUMBERS else as_kind(stored, kind_of(present))
