"""A rank's part in saving and restoring. It touches only the files of what it holds."""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeactor.checkpoint.format import digests, files, locations, manifest, revisions, rotation
from pipeactor.checkpoint.format.manifest import Manifest
from pipeactor.checkpoint.format.matching import Matcher
from pipeactor.checkpoint.format.state import StateCodec
from pipeactor.checkpoint.stage.capture import Piece
from pipeactor.checkpoint.stage.frozen import WeightDigests
from pipeactor.checkpoint.stage.inventory import LayerInventory
from pipeactor.checkpoint.stage.model_inventory import ModelInventory
from pipeactor.compute.keys import Keys
from pipeactor.compute.replacement import put_in_place
from pipeactor.errors import CheckpointError
from pipeactor.protocol import messages as m
from pipeactor.runtime.stage import ties
from pipeactor.runtime.stage.session import Session
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.stage.training import Training
from pipeactor.transport.collectives.agreement import Vote


class Checkpoints:
    """Writes and reads one rank's share. Make it while the layers' state is the initial one.

    `publish`, `discard` and what `capture` gives leave the model alone, so any thread may run them.
    """

    def __init__(self, model: StageModel) -> None:
        self._model, self._digests = model, WeightDigests(model.weights)
        self.training: Training | None = None
        # However a `Model` is cut, it is the same as one layer.
        self._layers = 1 if model.cut else model.partition.bounds[-1]
        self._layout = manifest.WHOLE_TREE if model.cut else manifest.BY_LAYER
        self._codecs = {
            index: StateCodec(state, model.weights.layers[index].where)
            for index, state in model.weights.states.items()
        }

    def begin(self, request: m.Save) -> None:
        """On rank 0: make room for the new files."""
        folder = locations.locate(request.folder)
        if request.keep is None:
            revisions.begin(folder, request.revision)
        else:
            rotation.begin(folder, request.step, request.revision)

    def write(self, session: Session, request: m.Save) -> str:
        """Gives this rank's share of the manifest, as JSON."""
        pieces = self._gather(session, request, copy=False)
        return _store(session.rank, request, self._model.keys.seed, pieces)

    def capture(self, session: Session, request: m.Save) -> Callable[[], str]:
        """Copy this rank's share into host memory. The function does the rest of `write`."""
        gathered = self._gather(session, request, copy=True)
        pieces, rank, seed = collections.deque(gathered), session.rank, self._model.keys.seed

        def write() -> str:
            try:  # each copy is freed once it is written
                return _store(rank, request, seed, (pieces.popleft() for _ in range(len(pieces))))
            finally:
                pieces.clear()

        return write

    def _gather(self, session: Session, request: m.Save, copy: bool) -> Iterator[Piece]:
        inventory, infos = self._inventory(self.training), self._model.weights.infos
        yield from inventory.gather(session, request.trainable_only, copy)
        if request.trainable_only:
            frozen = [leaf for leaf in inventory.owned() if not infos[leaf.slot].trainable]
            parts: dict[str, Any] = {}
            for (layer, name), digest in self._digests.of(session, frozen).items():
                where = manifest.ARRAYS if self._model.cut else manifest.layer_part(layer)
                part = parts.setdefault(where, {"leaves": {}, "files": {}, "digests": {}})
                part["digests"][name] = digest
            if parts:
                yield lambda _: parts

    def publish(self, request: m.Save, shares: Sequence[str]) -> None:
        """On rank 0: make what all ranks have written the checkpoint."""
        seeds, parts = zip(*map(json.loads, shares), strict=True)
        new = Manifest(
            request.revision,
            self._layers,
            request.step,
            seeds[0],
            json.loads(request.extra),
            manifest.merge(parts),
            self._layout,
            request.trainable_only,
        )
        revisions.commit(_destination(request), new)
        if request.keep is not None:
            rotation.rotate(locations.locate(request.folder), request.step, request.keep)

    def discard(self, request: m.Save) -> None:
        revisions.discard(folder := _destination(request), [request.revision])
        if request.keep is not None:
            locations.remove_if_empty(folder)

    def read(
        self, session: Session, request: m.Restore
    ) -> tuple[Manifest | None, list[str], Callable[[], None]]:
        """Read and check this rank's share. Only the function that it gives changes the model.

        The list names this rank's leaves that the checkpoint lacks.
        """
        model, training = self._model, self.training if request.optimizer else None
        try:
            folder, found = rotation.newest(locations.locate(request.folder))
        except manifest.MissingError:
            if request.missing_ok:
                return None, [], lambda: None
            raise
        whole_tree = manifest.WHOLE_TREE in (found.layout, self._layout)
        if found.layers != self._layers and (request.strict or whole_tree):
            raise CheckpointError(
                f"{folder} is for another model: it has {found.layers} layers, and this one "
                f"{self._layers}{' (a Model counts as one)' * whole_tree}"
            )
        matcher = Matcher(folder, request.strict)
        changes = self._inventory(training).read(matcher, found)

        def apply() -> None:
            if self.training is None or (request.optimizer and request.strict):
                put_in_place(changes)
            else:
                self.training.replace(session, changes)
            ties.share_values(session, model.catalog, model.weights, list(model.catalog.ties))
            if training is not None:
                model.keys = Keys(found.seed)

        return found, list(dict.fromkeys(matcher.missing)), apply

    def require_same_base(self, session: Session, request: m.Restore, found: Manifest) -> None:
        """On all ranks together: compare the leaves that `found` omits with their digests."""
        if not (request.strict and (theirs := found.digests)):
            return
        leaves = [x for x in self._inventory(None).owned() if (x.layer, x.name) in theirs]
        own = [(*place, digest) for place, digest in self._digests.of(session, leaves).items()]
        shares = session.agree("all", Vote(["digests"], own))
        ours = digests.add_up({(layer, name): d} for share in shares for layer, name, d in share)
        if others := [place for place, digest in theirs.items() if ours.get(place) != digest]:
            layer, name = others[0]
            name += "" if self._model.cut else f" of layer {layer}"
            raise CheckpointError(
                f"{request.folder} was trained on other frozen weights: the values of {name} "
                f"differ ({len(others)} of {len(theirs)} frozen leaves do). Build the model from "
                "the same base weights, with the same seed if init draws them, or pass strict=False"
            )

    def _inventory(self, training: Training | None) -> LayerInventory | ModelInventory:
        model = self._model
        if model.cut is None:
            return LayerInventory(model, training, self._codecs)
        optimizer = training.optimizer_state if training else None
        return ModelInventory(model.weights, model.cut.params, model.cut.state, optimizer)


def _destination(request: m.Save) -> Path:
    folder = locations.locate(request.folder)
    return folder if request.keep is None else rotation.step_folder(folder, request.step)


def _store(rank: int, request: m.Save, seed: int, pieces: Iterable[Piece]) -> str:
    folder, shares = _destination(request), []
    for piece in pieces:
        with files.writing(folder):  # a save that was given up should not go on filling the disk
            if not revisions.is_open(folder, request.revision):
                raise CheckpointError(
                    f"rank {rank} does not see the save that rank 0 has begun in {folder}: every "
                    "rank must see the folder, and only one program may save into it at a time"
                )
        shares.append(piece(folder / request.revision))
        del piece  # or it would hold its arrays while the next is gathered
    return json.dumps([seed, manifest.merge(shares)])
