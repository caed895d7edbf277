"""A rank's part in saving and restoring. It touches only the files of what it holds."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeactor.checkpoint import manifest, revisions
from pipeactor.checkpoint.manifest import Manifest
from pipeactor.checkpoint.state import StateCodec
from pipeactor.compute.keys import Keys
from pipeactor.errors import CheckpointError
from pipeactor.protocol import messages as m
from pipeactor.worker import ties
from pipeactor.worker.inventory import LayerInventory
from pipeactor.worker.model_inventory import ModelInventory
from pipeactor.worker.session import Session
from pipeactor.worker.stage_model import StageModel
from pipeactor.worker.training import Training


class Checkpoints:
    """Writes and reads one rank's share. Make it while the layers' state is the initial one."""

    def __init__(self, model: StageModel) -> None:
        self._model = model
        self.training: Training | None = None
        # However a `Model` is cut, it is the same as one layer.
        self._layers = 1 if model.cut else model.partition.bounds[-1]
        self._format = manifest.WHOLE_TREE if model.cut else manifest.BY_LAYER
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
        if not folder.is_dir():
            raise CheckpointError(
                f"rank {session.rank} does not see {folder}, which rank 0 has just made: every "
                "rank must see the folder, and only one program may save into it at a time"
            )
        return json.dumps(self._inventory().write(session, folder))

    def capture(self, session: Session, request: m.Save) -> Callable[[], str]:
        share = self.write(session, request)
        return lambda: share

    def publish(self, request: m.Save, shares: Sequence[str]) -> None:
        """On rank 0: make what all ranks have written the checkpoint."""
        parts = manifest.merge(map(json.loads, shares))
        seed, extra = self._model.keys.seed, json.loads(request.extra)
        new = Manifest(
            request.revision, self._layers, request.step, seed, extra, parts, self._format
        )
        revisions.commit(Path(request.folder).resolve(), new)

    def discard(self, request: m.Save) -> None:
        revisions.discard(Path(request.folder).resolve(), [request.revision])

    def read(
        self, session: Session, request: m.Restore
    ) -> tuple[Manifest | None, list[str], Callable[[], None]]:
        """Read and check this rank's share. Only the function that it gives changes the model."""
        folder, model = Path(request.folder).resolve(), self._model
        found = manifest.read(folder)
        if found.layers != self._layers:
            note = " (a Model counts as one)" * (
                manifest.WHOLE_TREE in (found.format, self._format)
            )
            raise CheckpointError(
                f"{folder} is for another model: it has {found.layers} layers, and this one "
                f"{self._layers}{note}"
            )
        changes = self._inventory().read(folder, found)

        def apply() -> None:
            while changes:
                changes.pop()()
            ties.share_values(session, model.catalog, model.weights, list(model.catalog.ties))
            if self.training is not None:
                model.keys = Keys(found.seed)

        return found, [], apply

    def _inventory(self) -> LayerInventory | ModelInventory:
        model, training = self._model, self.training
        if model.cut is None:
            return LayerInventory(model, training, self._codecs)
        optimizer = training.optimizer_state if training else None
        return ModelInventory(model.weights, model.cut.params, model.cut.state, optimizer)
