"""What a recovery goes back to: a snapshot on disk, and the changes that were made since."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import secrets

from pipeactor.checkpoint import arguments, transactions
from pipeactor.checkpoint.background import BackgroundSave, new_save
from pipeactor.checkpoint.options import RestoreOptions, SaveOptions
from pipeactor.checkpoint.transactions import Restored
from pipeactor.errors import CheckpointError, StageLost
from pipeactor.launch.folder import PrivateFolder
from pipeactor.protocol import messages as m
from pipeactor.recovery import replay
from pipeactor.recovery.replay import Change
from pipeactor.runtime.caller.deployment import Deployment

logger = logging.getLogger("pipeactor")

LOG_BYTES = 1 << 30
"""Once the changes that are kept take this much, the next snapshot comes early."""

_HEAD_START = 0.75  # of the log's limits, at which a snapshot begins in the background
_REMOVE_SECONDS = 0.5


class Snapshots:
    """The latest snapshot and the replay log. With `every` None, there are no losses to survive.

    Snapshots go into a folder of their own under `parent`, or else into a temporary one.

    Attributes:
        writing: The latest background save, be it a snapshot or the user's. There is one at a time,
            so that the ranks hold one copy of their state at most.
    """

    def __init__(self, deployment: Deployment, parent: str | None, every: int | None) -> None:
        self._deployment, self._driver, self._every = deployment, deployment.driver, every
        self._folder = parent and arguments.join(parent, f"snapshots-{secrets.token_hex(8)}")
        self._temporary: PrivateFolder | None = None
        self._base: str | None = None
        """The checkpoint to go back to. Without one, the layers are as they were loaded."""
        self._borrowed = False
        """Whether a recovery would read the user's checkpoint, which may change or go."""
        self._keep = False
        """After a final loss, the snapshot in the user's folder is all that is left."""
        self._step = self._steps = self._bytes = 0
        """The step of the snapshot, and the steps and bytes in the log."""
        self._log: list[Change] = []
        self._dropped = 0
        """How many changes came before the log."""
        self._positions: dict[str, int] = {}
        """By each revision that may turn up in `_base`, how many changes came before it."""
        self.writing: BackgroundSave | None = None
        self._has_failed = False

    @property
    def enabled(self) -> bool:
        return self._every is not None

    @property
    def possible(self) -> bool:
        hosts = {worker.host for worker in self._driver.controller.roster.members.values()}
        return self._folder is not None or hosts <= {os.uname().nodename}

    @property
    def _is_writing(self) -> bool:
        return self.writing is not None and not self.writing.over

    @property
    def due(self) -> bool:
        """Whether a snapshot should begin now."""
        return (self._borrowed or self._is_full(_HEAD_START)) and self._can_begin()

    def _can_begin(self) -> bool:
        return self.enabled and not self._is_writing and self.possible

    def _is_full(self, fraction: float = 1.0) -> bool:
        most = math.inf if self._every is None else fraction * self._every
        return self._steps >= most or self._bytes >= fraction * LOG_BYTES

    def record(self, change: Change) -> None:
        """Log a change that has just committed."""
        if self.enabled:
            self._log.append(change)
            self._steps, self._bytes = self._steps + change.steps, self._bytes + change.nbytes

    @property
    def is_overfull(self) -> bool:
        """Only for a `Pipeline` on several hosts, which has no folder for a snapshot."""
        return self._is_full() and not self.possible

    def supersede(self, change: Change) -> None:
        """Log a `set_params` of all leaves in place of the earlier ones."""
        self._log, self._bytes = [each for each in self._log if not each.nbytes], 0
        self.record(change)

    def restored(self, request: m.Restore, found: Restored) -> None:
        options = RestoreOptions.of(request)
        if options.optimizer and options.strict and found.is_whole:
            self._positions = {found.revision: self._dropped + len(self._log)}
            self._rebase(request.folder, found.revision, found.step)
        else:
            self.record(replay.restore(self._deployment, request, found.revision))
        self._borrowed = self.enabled

    def saving(self, request: m.Save) -> None:
        """Call it before each save, which may replace the checkpoint even if it fails."""
        is_whole = not SaveOptions.of(request).trainable_only
        if is_whole and request.folder in (self._base, self._folder):
            self._positions[request.revision] = self._dropped + len(self._log)

    def _rebase(self, folder: str, revision: str, step: int) -> None:
        position = self._positions[revision]
        self._base, self._step, self._borrowed, self._has_failed = folder, step, False, False
        self._log, self._dropped = self._log[position - self._dropped :], position
        self._steps = sum(change.steps for change in self._log)
        self._bytes = sum(change.nbytes for change in self._log)
        self._positions = {name: at for name, at in self._positions.items() if at >= position}

    async def wait_for_writing(self) -> None:
        if self.writing is not None:
            await self.writing.wait()

    async def take_if_due(self) -> None:
        """When it returns, the log has room for one more change."""
        if self._is_full() or self._borrowed:
            await self.wait_for_writing()
        if self.due:
            is_urgent = self._is_full() or self._borrowed or self._has_failed
            await self.take(wait=is_urgent or not self._deployment.has_room_for_a_copy)

    async def take(self, *, wait: bool = True) -> None:
        await self.wait_for_writing()
        if self._folder is None:
            # Like the sockets' folder, it is private, and is swept away if this program is killed.
            self._temporary = PrivateFolder()
            self._folder = os.path.join(self._temporary.path, "snapshots")
        request = new_save(self._folder, self._deployment.step_count, SaveOptions(wait=wait))
        self.saving(request)

        def rebase() -> None:
            self._rebase(request.folder, request.revision, request.step)

        def begin_writing() -> None:
            self.writing = BackgroundSave(self._driver, request, rebase)

        self._has_failed = True  # until it succeeds. The next one then says what is wrong
        try:
            await transactions.save(self._driver, request, rebase if wait else begin_writing)
        except CheckpointError as error:
            message = f"restarts need a snapshot (see snapshot_dir), but it failed: {error}"
            raise CheckpointError(message) from error

    async def reinstate(self) -> None:
        """Bring every rank to the last acknowledged state."""
        position = self._dropped
        if self._base is not None:
            found = await transactions.restore(self._driver, m.Restore(0, self._base))
            # A save that the loss interrupted may have been completed all the same.
            if found is None or found.revision not in self._positions:
                raise replay.replaced(self._base)
            position = self._positions[found.revision]
        for change in self._log[position - self._dropped :]:
            await change.redo()

    async def before_close(self) -> None:
        """The ranks have to delete a folder that the caller does not see."""
        lost = isinstance(self._driver.error, StageLost)
        self._keep = lost and self._temporary is None and self._base == self._folder
        if (folder := self._folder) and self._positions and not (lost or os.path.isdir(folder)):
            await self._driver.poll(lambda id, _: m.Remove(id, folder), _REMOVE_SECONDS, [0])

    async def delete(self) -> None:
        """A store or a large snapshot takes long, so the files go on another thread."""
        self._log.clear()
        if self._folder is not None:
            try:
                await asyncio.to_thread(self._delete_files)
            except RuntimeError:  # the interpreter is exiting, and starts no thread
                self._delete_files()

    def _delete_files(self) -> None:
        if self._keep and self._folder is not None:
            logger.warning("kept the snapshot of step %d in %s", self._step, self._folder)
        elif self._folder is not None:
            arguments.remove(self._folder)
        if self._temporary is not None:
            self._temporary.remove()
