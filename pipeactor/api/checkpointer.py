"""The caller's side of `save`, `saved` and `restore`."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass

from pipeactor.checkpoint import transactions
from pipeactor.checkpoint.background import BackgroundSave, new_save
from pipeactor.checkpoint.options import RestoreOptions, SaveOptions
from pipeactor.checkpoint.transactions import Restored
from pipeactor.protocol import messages as m
from pipeactor.recovery.operations import Operations
from pipeactor.recovery.replay import Change
from pipeactor.recovery.snapshots import Snapshots
from pipeactor.runtime.caller.deployment import Deployment

logger = logging.getLogger("pipeactor")

_NAMES_LOGGED = 20


@dataclass
class Checkpointer:
    """Queues saves and restores behind the steps, and tells the recovery about them."""

    deployment: Deployment
    operations: Operations
    snapshots: Snapshots
    _unreported: BackgroundSave | None = None

    async def save(self, folder: str, extra: str, options: SaveOptions) -> None:
        driver, snapshots = self.deployment.driver, self.snapshots

        def begin_writing(request: m.Save) -> None:
            self._unreported = snapshots.writing = BackgroundSave(driver, request, lambda: None)
            snapshots.record(Change(self._unreported.redo))

        async def attempt() -> None:
            await snapshots.wait_for_writing()
            await driver.ready()
            self._report()
            wait = options.wait or not self.deployment.has_room_for_a_copy
            step = self.deployment.step_count
            request = new_save(folder, step, options._replace(wait=wait), extra)
            snapshots.saving(request)
            begin = functools.partial(begin_writing, request)
            await transactions.save(driver, request, (lambda: None) if wait else begin)

        await self.operations.on_disk("save()", attempt)

    async def saved(self) -> None:
        """Wait for the save that is being written, and raise its error, once."""
        if (save := self._unreported) is not None:
            await save.wait()
            if save is self._unreported:
                self._report()

    def _report(self) -> None:
        save, self._unreported = self._unreported, None
        if save is not None and save.error is not None:
            step, folder = save.request.step, save.request.folder
            save.error.add_note(f"This ended the background save of step {step} into {folder}.")
            raise save.error

    async def restore(self, request: m.Restore) -> Restored | None:
        deployment, options = self.deployment, RestoreOptions.of(request)

        def on_commit(found: Restored) -> None:
            deployment.compare_inits &= not (options.strict and found.is_whole)
            if options.optimizer:
                deployment.step_count = found.step
            self.snapshots.restored(request, found)

        async def attempt() -> Restored | None:
            await self.snapshots.wait_for_writing()
            return await transactions.restore(deployment.driver, request, on_commit)

        found = await self.operations.on_disk("restore()", attempt)
        if found is not None and (names := found.lacking):
            listed = ", ".join(names[:_NAMES_LOGGED]) + ", ..." * (len(names) > _NAMES_LOGGED)
            message = "%s lacks %d of the leaves, which keep their values: %s"
            logger.warning(message, request.folder, len(names), listed)
        return found
