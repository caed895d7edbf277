"""What a recovery goes back to: a snapshot on disk, and the steps that were applied since."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
import shutil

from pipeactor.controller import steps
from pipeactor.controller.deployment import Deployment
from pipeactor.controller.persistence import Persistence, Restored
from pipeactor.errors import CheckpointError, PipelineError, StageError, StageLost
from pipeactor.launch.folder import PrivateFolder

logger = logging.getLogger("pipeactor")

LOG_BYTES = 1 << 30
"""Once the batches that are kept take this much, the next snapshot comes early."""

_REPLAY_ATTEMPTS = 3
_REMOVE_SECONDS = 0.5


class Snapshots:
    """They go into a folder of their own under `parent`, or else into a temporary one."""

    def __init__(
        self, deployment: Deployment, persistence: Persistence, parent: str | None, every: int
    ) -> None:
        self._deployment, self._persistence, self._every = deployment, persistence, every
        self._folder = parent and os.path.join(parent, f"snapshots-{secrets.token_hex(8)}")
        self._temporary: PrivateFolder | None = None
        self._base: str | None = None
        """The checkpoint to go back to. Without one, the layers are as they were loaded."""
        self._borrowed: str | None = None
        """If that is the user's checkpoint, which may change or go, its revision."""
        self._keep = False
        """After a final loss, the snapshot in the user's folder is all that is left."""
        self._step = 0
        self._log: list[list[steps.Order]] = []
        self._log_bytes = 0

    @property
    def possible(self) -> bool:
        return self._folder is not None or self._deployment.cluster.is_local

    @property
    def due(self) -> bool:
        if self._borrowed is not None:
            return self.possible
        return len(self._log) >= self._every or self._log_bytes >= LOG_BYTES

    def record(self, orders: list[steps.Order]) -> None:
        self._log.append(orders)
        self._log_bytes += sum({id(order): order.payload.nbytes for order in orders}.values())

    def restored(self, folder: str, found: Restored) -> None:
        self._rebase(folder, found.step, found.revision)

    def saved(self, folder: str, step: int, revision: str) -> None:
        if folder == self._base:
            self._rebase(folder, step, revision)

    def _rebase(self, folder: str, step: int, borrowed: str | None) -> None:
        self._base, self._step, self._borrowed = folder, step, borrowed
        self._log, self._log_bytes = [], 0

    async def take(self) -> None:
        if self._folder is None:
            # Like the sockets' folder, it is private, and is swept away if this program is killed.
            self._temporary = PrivateFolder()
            self._folder = os.path.join(self._temporary.path, "snapshots")
        step = self._step + len(self._log)
        try:
            await self._persistence.save(self._folder, step)
        except CheckpointError as error:
            message = f"restarts need a snapshot (see snapshot_dir), but it failed: {error}"
            raise CheckpointError(message) from error
        self._rebase(self._folder, step, None)

    async def reinstate(self) -> None:
        """Bring every rank to the last acknowledged state."""
        if self._base is None:
            return
        found = await self._persistence.restore(self._base, self._check)
        # A snapshot that the loss interrupted may have been completed all the same.
        for step, orders in enumerate(self._log[found.step - self._step :], found.step):
            await self._replay(step, orders)

    def _check(self, found: Restored) -> None:
        covered = self._step <= found.step <= self._step + len(self._log)
        if not covered or self._borrowed not in (None, found.revision):
            raise CheckpointError(f"the checkpoint in {self._base} has been replaced by another")

    async def _replay(self, step: int, orders: list[steps.Order]) -> None:
        for attempts_left in reversed(range(_REPLAY_ATTEMPTS)):
            try:
                (result,) = await steps.run(self._deployment, "step", step, orders)
            except StageError:  # it worked once, so the cause may pass
                if not attempts_left:
                    raise
            else:
                if not result["skipped"]:
                    return
        raise PipelineError(f"step {step + 1} had a finite gradient, but not when it was replayed")

    async def before_close(self) -> None:
        """The ranks have to delete a folder that the caller does not see."""
        lost = isinstance(self._deployment.cluster.error, StageLost)
        self._keep = lost and self._temporary is None and self._base == self._folder
        if self._folder is not None and not os.path.isdir(self._folder):
            with contextlib.suppress(PipelineError, TimeoutError):
                await asyncio.wait_for(self._persistence.remove(self._folder), _REMOVE_SECONDS)

    def delete(self) -> None:
        self._log.clear()
        if self._keep and self._folder is not None:
            logger.warning("kept the snapshot of step %d in %s", self._step, self._folder)
        elif self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._temporary is not None:
            self._temporary.remove()
