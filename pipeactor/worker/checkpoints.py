"""A rank's part in saving and restoring. It touches only the files of its own layers."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from pipeactor.checkpoint import arrays, files, manifest, revisions
from pipeactor.checkpoint.manifest import MODEL_WIDE, Manifest, layer_part
from pipeactor.checkpoint.state import StateCodec
from pipeactor.compute.keys import Keys
from pipeactor.core import trees
from pipeactor.errors import CheckpointError
from pipeactor.protocol import messages as m
from pipeactor.worker import ties
from pipeactor.worker.inventory import Inventory, Replacement
from pipeactor.worker.session import Session
from pipeactor.worker.stage_model import StageModel
from pipeactor.worker.training import Training


class Checkpoints:
    """Writes and reads one rank's share. Make it while the layers' state is the initial one."""

    def __init__(self, model: StageModel) -> None:
        self._model = model
        self.training: Training | None = None
        self._codecs = {
            index: StateCodec(state, model.weights.layers[index].where)
            for index, state in model.weights.states.items()
        }

    def begin(self, request: m.Save) -> None:
        """On rank 0: make room for the new files."""
        revisions.begin(Path(request.folder).resolve(), request.revision)

    def write(self, session: Session, request: m.Save) -> str:
        """Gives this rank's parts of the manifest, as JSON."""
        folder = Path(request.folder).resolve() / request.revision
        return json.dumps(self._write(session, Inventory(self._model, self.training), folder))

    def publish(self, request: m.Save, shares: Sequence[str]) -> None:
        """On rank 0: make what all ranks have written the checkpoint."""
        parts = {name: part for share in shares for name, part in json.loads(share).items()}
        count, seed = self._model.partition.bounds[-1], self._model.keys.seed
        new = Manifest(
            request.revision, count, request.step, seed, json.loads(request.extra), parts
        )
        revisions.commit(Path(request.folder).resolve(), new)

    def discard(self, request: m.Save) -> None:
        revisions.discard(Path(request.folder).resolve(), [request.revision])

    def _write(self, session: Session, inventory: Inventory, folder: Path) -> dict[str, Any]:
        if not folder.is_dir():
            raise CheckpointError(
                f"rank {session.rank} does not see {folder}, which rank 0 has just made: every "
                "rank must see the folder, and only one program may save into it at a time"
            )
        if session.replica != 0:
            return {}
        weights, parts = self._model.weights, {}
        for index in [*weights.layers, *([None] if session.stage == 0 else [])]:
            name, about, held = _part_name(index), {}, inventory.arrays(index)
            if index in self._codecs:
                codec = self._codecs[index]
                outline, state = codec.encode(trees.unflatten(weights.states[index]))
                about, held = (
                    {"state": outline, "initial_state": codec.initial_arrays},
                    held | state,
                )
            # Every shard helps to gather a layer, and the one that Orbax trusts writes it.
            whole = {leaf: weights.placement.on_host(array) for leaf, array in held.items()}
            if jax.process_index() == 0:
                parts[name] = arrays.write(folder / name, whole) | about
                parts[name]["leaves"] |= inventory.later_places(index)
        return parts

    def read(self, session: Session, request: m.Restore) -> tuple[Manifest, Callable[[], None]]:
        """Read and check this rank's share. Only the function that it gives changes the model."""
        folder, model = Path(request.folder).resolve(), self._model
        found = manifest.read(folder)
        changes = self._read(Inventory(model, self.training), folder, found)

        def apply() -> None:
            while changes:
                changes.pop()()
            ties.share_values(session, model.catalog, model.weights, list(model.catalog.ties))
            if self.training is not None:
                model.keys = Keys(found.seed)

        return found, apply

    def _read(self, inventory: Inventory, folder: Path, found: Manifest) -> list[Replacement]:
        count, changes = self._model.partition.bounds[-1], []
        if found.layers != count:
            raise CheckpointError(
                f"{folder} is for another model: it has {found.layers} layers, and this one {count}"
            )
        for index in [*self._model.weights.layers, None]:
            name = _part_name(index)
            part, path = found.parts[name], folder / found.revision / name
            leaves = {
                leaf: record
                for leaf, record in part["leaves"].items()
                if inventory.has_optimizer or not leaf.startswith("optimizer")
            }
            self._check_fit(inventory, index, leaves, part.get("initial_state"), folder)
            files.verify(path, part["files"])
            stored = arrays.read(path, {k: v for k, v in leaves.items() if "tied_to" not in v})
            changes += inventory.replacements(index, stored)
            if index in self._codecs:
                state = self._codecs[index].decode(part["state"], stored)
                changes.append(inventory.state_replacement(index, state))
        return changes

    def _check_fit(
        self,
        inventory: Inventory,
        index: int | None,
        leaves: Mapping[str, arrays.Record],
        initial_state: Mapping[str, arrays.Record] | None,
        folder: Path,
    ) -> None:
        """State is compared as it began, since training may have changed its shapes."""
        theirs = {name: leaf for name, leaf in leaves.items() if not name.startswith("state")}
        ours = {name: arrays.record(array) for name, array in inventory.arrays(index).items()}
        ours |= inventory.later_places(index)
        theirs |= initial_state or {}
        if index in self._codecs:
            ours |= self._codecs[index].initial_arrays
        where = "" if index is None else f" of {self._model.weights.layers[index].where}"
        for name in sorted(ours | theirs, key=lambda name: name.startswith("optimizer")):
            there, here = (
                arrays.describe(s[name]) if name in s else "absent" for s in (theirs, ours)
            )
            if there != here:
                what = "optimizer, or other frozen leaves" if name[0] == "o" else "model"
                raise CheckpointError(
                    f"{folder} is for another {what}: {name}{where} is {there} there, "
                    f"but {here} here"
                )
        if (initial_state is None) == (index in self._codecs):
            raise CheckpointError(f"{folder} is for another model: only one has the state{where}")


def _part_name(layer: int | None) -> str:
    return MODEL_WIDE if layer is None else layer_part(layer)
