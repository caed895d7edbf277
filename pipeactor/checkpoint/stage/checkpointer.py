"""Saving and restoring on one rank, which touches only the files of the arrays that it holds."""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from pipeactor.checkpoint.format import (
    digests,
    files,
    locations,
    manifest,
    revisions,
    rotation,
    zarr,
)
from pipeactor.checkpoint.format.manifest import Manifest
from pipeactor.checkpoint.format.matching import Matcher
from pipeactor.checkpoint.format.reader import CheckpointReader
from pipeactor.checkpoint.format.records import LeafKey
from pipeactor.checkpoint.format.zarr import NamedArray
from pipeactor.checkpoint.options import RestoreOptions, SaveOptions
from pipeactor.checkpoint.stage.inventory import Inventory
from pipeactor.checkpoint.stage.layer_state import SlicedState, WholeStates
from pipeactor.checkpoint.stage.weight_digests import WeightDigests
from pipeactor.compute.keys import Keys
from pipeactor.compute.replacement import put_in_place
from pipeactor.core import trees
from pipeactor.errors import CheckpointError
from pipeactor.protocol import messages as m
from pipeactor.runtime.stage import ties
from pipeactor.runtime.stage.session import Session
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.stage.training import Training
from pipeactor.transport.collectives.agreement import Vote


class StageCheckpointer:
    """Writes and reads one rank's arrays. Make it while the layers' state is the initial one.

    `publish`, `discard` and what `capture` gives leave the model alone, so any thread may run them.
    """

    def __init__(self, model: StageModel) -> None:
        self._model, self._digests = model, WeightDigests(model.weights)
        self.training: Training | None = None
        weights, sliced = model.weights, model.state_layout
        self._state = WholeStates(weights) if sliced is None else SlicedState(weights, sliced)

    def begin(self, request: m.Save) -> None:
        """On rank 0: make room for the new files."""
        folder = locations.locate(request.folder)
        if SaveOptions.of(request).keep is None:
            revisions.begin(folder, request.revision)
        else:
            rotation.begin(folder, request.step, request.revision)

    def write(self, session: Session, request: m.Save) -> str:
        """Gives this rank's section of the manifest, as JSON."""
        section, arrays = self._gather(session, request, copy=False)
        return _store(session.rank, request, self._model.keys.seed, section, arrays)

    def capture(self, session: Session, request: m.Save) -> Callable[[], str]:
        """Copy this rank's arrays into host memory. The function does the rest of `write`."""
        section, arrays = self._gather(session, request, copy=True)
        copies, rank, seed = collections.deque(arrays), session.rank, self._model.keys.seed

        def write() -> str:
            each = (copies.popleft() for _ in range(len(copies)))  # freed once it is written
            try:
                return _store(rank, request, seed, section, each)
            finally:
                copies.clear()

        return write

    def _gather(
        self, session: Session, request: m.Save, copy: bool
    ) -> tuple[dict[str, Any], Iterable[NamedArray]]:
        inventory, infos = self._inventory(self.training), self._model.weights.infos
        trainable_only = SaveOptions.of(request).trainable_only
        section, arrays = inventory.gather(session, trainable_only, copy)
        if trainable_only:
            frozen = {s: x for s, x in inventory.owned_params().items() if not infos[s].trainable}
            section["digests"] = inventory.by_stored_name(self._digests.of(session, frozen))
        return section, arrays

    def publish(self, request: m.Save, sections: Sequence[str]) -> None:
        """On rank 0: make what all ranks have written the checkpoint."""
        seeds, parts = zip(*map(json.loads, sections), strict=True)
        new = Manifest(
            request.revision,
            self._layer_count,
            request.step,
            seeds[0],
            json.loads(request.extra),
            {manifest.ARRAYS: manifest.merge(parts)},
            self._model.layout.is_list,
            SaveOptions.of(request).trainable_only,
        )
        revisions.commit(_destination(request), new)
        if (keep := SaveOptions.of(request).keep) is not None:
            rotation.rotate(locations.locate(request.folder), request.step, keep)

    def discard(self, request: m.Save) -> None:
        revisions.discard(folder := _destination(request), [request.revision])
        if SaveOptions.of(request).keep is not None:
            locations.remove_if_empty(folder)

    def read(
        self, session: Session, request: m.Restore
    ) -> tuple[Manifest | None, list[str], Callable[[], None]]:
        """Read and check this rank's arrays. Only the function that it gives changes the model.

        The list names this rank's leaves that the checkpoint lacks.
        """
        model, options = self._model, RestoreOptions.of(request)
        training = self.training if options.optimizer else None
        try:
            folder, found = rotation.newest(locations.locate(request.folder))
        except manifest.MissingError:
            if options.missing_ok:
                return None, [], lambda: None
            raise
        with_model = not (found.is_list and model.layout.is_list)
        if found.layers != self._layer_count and (options.strict or with_model):
            raise CheckpointError(
                f"{folder} is for another model: it has {found.layers} layers, and this one "
                f"{self._layer_count}{' (a Model counts as one)' * with_model}"
            )
        matcher = Matcher(folder, options.strict, model.layout.layer_names)
        changes = self._inventory(training).read(CheckpointReader(folder, found), matcher)

        def apply() -> None:
            if self.training is None or (options.optimizer and options.strict):
                put_in_place(changes)
            else:
                self.training.replace(session, changes)
            ties.share_values(session, model.ties, model.weights)
            if training is not None:
                model.keys = Keys(found.seed)

        return found, list(dict.fromkeys(matcher.missing)), apply

    def require_same_base(self, session: Session, request: m.Restore, found: Manifest) -> None:
        """On all ranks together: compare the leaves that `found` omits with their digests."""
        if not (RestoreOptions.of(request).strict and found.trainable_only):
            return
        folder, owned = locations.locate(request.folder), self._inventory(None).owned_params()
        theirs = CheckpointReader(folder, found).digests
        omitted = {slot: held for slot, held in owned.items() if held.key in theirs}
        own = [(*key, digest) for key, digest in self._digests.of(session, omitted).items()]
        sections = session.agree("all", Vote(["digests"], own))
        ours = digests.add_up(
            {LeafKey(*key): text} for section in sections for *key, text in section
        )
        if others := [key for key, digest in theirs.items() if ours.get(key) != digest]:
            name = others[0].describe(self._model.layout.layer_names)
            raise CheckpointError(
                f"{request.folder} was trained on other frozen weights: the values of {name} "
                f"differ ({len(others)} of {len(theirs)} frozen leaves do). Build the model from "
                "the same base weights, with the same seed if init draws them, or pass strict=False"
            )

    @property
    def _layer_count(self) -> int:
        """However a `Model` is cut, it counts as one layer."""
        names = self._model.layout.layer_names
        return 1 if names is None else len(names)

    def _inventory(self, training: Training | None) -> Inventory:
        return Inventory(self._model, self._state, training.optimizer_state if training else None)


def _destination(request: m.Save) -> Path:
    folder = locations.locate(request.folder)
    rotates = SaveOptions.of(request).keep is not None
    return rotation.step_folder(folder, request.step) if rotates else folder


def _store(
    rank: int, request: m.Save, seed: int, section: dict[str, Any], arrays: Iterable[NamedArray]
) -> str:
    """Write the arrays. Gives the seed, and `section` with their records and files, as JSON."""
    folder, sections = _destination(request), [section]
    for batch in files.batches(arrays, lambda each: trees.nbytes(each.array)):
        with files.writing(folder):  # a save that was given up should not go on filling the disk
            if not revisions.is_open(folder, request.revision):
                raise CheckpointError(
                    f"rank {rank} does not see the save that rank 0 has begun in {folder}: every "
                    "rank must see the folder, and only one program may save into it at a time"
                )
        sections.append(zarr.write(folder / request.revision / manifest.ARRAYS, batch))
    return json.dumps([seed, manifest.merge(sections)])
