"""A rank's layers and their optimizer state, by the names in a checkpoint of format 1."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.checkpoint import arrays, files, manifest, tree
from pipeactor.checkpoint.arrays import Record, record
from pipeactor.checkpoint.manifest import MODEL_WIDE, Manifest, layer_part
from pipeactor.checkpoint.state import StateCodec, as_kind, kind_of
from pipeactor.compute.loaded_layer import LeafInfo
from pipeactor.core import trees
from pipeactor.errors import CheckpointError
from pipeactor.worker.replacement import Replacement, replace_array, replace_state
from pipeactor.worker.session import Session
from pipeactor.worker.stage_model import StageModel
from pipeactor.worker.training import Training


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

    def write(self, session: Session, folder: Path) -> dict[str, Any]:
        """The manifest's parts. The stage's ranks gather each layer, and the first writes it."""
        weights, parts = self._weights, {}
        for index in [*weights.layers, *([None] if 0 in weights.layers else [])]:
            paths = self._state_paths[index].items()
            whole = {leaf: self._optimizer.fetch(session, path) for leaf, path in paths}
            if session.replica:
                continue
            name, about, held = _part_name(index), {}, self._arrays(index)
            if index is not None and index in self._codecs:
                codec = self._codecs[index]
                outline, state = codec.encode(trees.unflatten(weights.states[index]))
                about = {"state": outline, "initial_state": codec.initial_arrays}
                held |= state
            whole |= {leaf: weights.placement.on_host(array) for leaf, array in held.items()}
            if session.shard == 0:
                parts[name] = arrays.write(folder / name, whole) | about
                parts[name]["leaves"] |= self._later_places(index)
        return parts

    def read(self, folder: Path, found: Manifest) -> list[Replacement]:
        if found.format == manifest.WHOLE_TREE:
            return self._read_model(folder, found)
        changes = []
        for index in [*self._weights.layers, None]:
            name = _part_name(index)
            part, path = found.parts[name], folder / found.revision / name
            leaves = {
                leaf: each
                for leaf, each in part["leaves"].items()
                if self._has_optimizer or not leaf.startswith("optimizer")
            }
            self._check_fit(index, leaves, part.get("initial_state"), folder)
            files.verify(path, part["files"])
            ours = self._held_paths(index)
            others = self._state_paths[index].keys() - ours
            wanted = {k: v for k, v in leaves.items() if "tied_to" not in v and k not in others}
            stored = arrays.read(path, wanted)
            for leaf, state_path in ours.items():
                changes += self._optimizer.replace(state_path, stored[leaf])
            for leaf, place in self._places[index].items():
                changes.append(replace_array(self._weights, *place, stored[leaf]))
            if index is not None and index in self._codecs:
                state = self._codecs[index].decode(part["state"], stored)
                changes.append(replace_state(self._weights, index, state))
        return changes

    def _read_model(self, folder: Path, found: Manifest) -> list[Replacement]:
        """A `Model`'s checkpoint, into the only layer. Its state must have the present shapes."""
        state = trees.unflatten(self._weights.states[0]) if self._codecs else None
        present = tree.state_arrays(state)
        ours = self._records(0) | self._records(None)
        ours |= {name: record(jnp.asarray(leaf)) for name, leaf in present.items()}
        stored = tree.StoredTree(folder, found, ours, state, self._has_optimizer)
        places = self._places[0]
        changes = [replace_array(self._weights, *places[n], stored.read(n)) for n in places]
        for name, path in (self._held_paths(0) | self._held_paths(None)).items():
            changes += self._optimizer.replace(path, stored.read(name))
        if self._codecs:
            values = map(stored.read, present)
            state = jax.tree.map(lambda x: _like(x, next(values)) if tree.is_array(x) else x, state)
            changes.append(replace_state(self._weights, 0, state))
        return changes

    def _check_fit(
        self,
        index: int | None,
        leaves: Mapping[str, Record],
        initial_state: Mapping[str, Record] | None,
        folder: Path,
    ) -> None:
        """State is compared as it began, since training may have changed its shapes."""
        theirs = {name: leaf for name, leaf in leaves.items() if not name.startswith("state")}
        ours = self._records(index)
        if index is not None and index in self._codecs:
            ours |= self._codecs[index].initial_arrays
        where = "" if index is None else f" of {self._weights.layers[index].where}"
        arrays.require_same(folder, {**theirs, **(initial_state or {})}, ours, where)
        if (initial_state is None) == (index in self._codecs):
            raise CheckpointError(f"{folder} is for another model: only one has the state{where}")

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


def _part_name(layer: int | None) -> str:
    return MODEL_WIDE if layer is None else layer_part(layer)


def _like(present: Any, stored: Any) -> Any:
    return stored.item() if type(present) in trees.NUMBERS else as_kind(stored, kind_of(present))
