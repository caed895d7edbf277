"""What a recovery goes back to: a snapshot on disk, and the steps that were applied since."""

from __future__ import annotations

import copy
import logging
import os
import secrets
import shutil
from collections.abc import Callable

from pipeactor.controller import transactions
from pipeactor.controller.batches import Batch
from pipeactor.controller.deployment import Deployment
from pipeactor.controller.transactions import Restored
from pipeactor.errors import CheckpointError, PipelineError, StageError, StageLost
from pipeactor.launch.folder import PrivateFolder
from pipeactor.protocol import messages as m

logger = logging.getLogger("pipeactor")

LOG_BYTES = 1 << 30
"""Once the batches that are kept take this much, the next snapshot comes early."""

_REPLAY_ATTEMPTS = 3
_REMOVE_SECONDS = 0.5


class Snapshots:
    """The latest snapshot and the replay log. With `every` None, there are no restarts to serve.

    Snapshots go into a folder of their own under `parent`, or else into a temporary one.
    """

    def __init__(self, deployment: Deployment, parent: str | None, every: int | None) -> None:
        self._deployment, self._driver, self._every = deployment, deployment.driver, every
        self._folder = parent and os.path.join(parent, f"snapshots-{secrets.token_hex(8)}")
        self._temporary: PrivateFolder | None = None
        self._base: str | None = None
        """The checkpoint to go back to. Without one, the layers are as they were loaded."""
        self._borrowed: str | None = None
        """If that is the user's checkpoint, which may change or go, its revision."""
        self._keep = False
        """After a final loss, the snapshot in the user's folder is all that is left."""
        self._step = 0
        self._log: list[Batch] = []
        self._log_bytes = 0

    @property
    def possible(self) -> bool:
        hosts = {worker.host for worker in self._driver.controller.roster.members.values()}
        return self._folder is not None or hosts <= {os.uname().nodename}

    @property
    def due(self) -> bool:
        if self._every is None:
            return False
        if self._borrowed is not None:
            return self.possible
        return len(self._log) >= self._every or self._log_bytes >= LOG_BYTES

    def recorder(self, batch: Batch, size: int) -> Callable[[], None]:
        """Copy a batch of `size` bytes now. The function logs it, once its step has committed."""
        if self._every is None:
            return lambda: None
        kept = copy.deepcopy(batch)

        def record() -> None:
            self._log.append(kept)
            self._log_bytes += size

        return record

    def restored(self, folder: str, found: Restored) -> None:
        self._rebase(folder, found.step, found.revision)

    def saved(self, folder: str, step: int, revision: str) -> None:
        if folder == self._base:
            self._rebase(folder, step, revision)

    def _rebase(self, folder: str, step: int, borrowed: str | None) -> None:
        self._base, self._step, self._borrowed = folder, step, borrowed
        self._log, self._log_bytes = [], 0

    async def take_if_due(self) -> None:
        if self.due:
            await self.take()

    async def take(self) -> None:
        if self._folder is None:
            # Like the sockets' folder, it is private, and is swept away if this program is killed.
            self._temporary = PrivateFolder()
            self._folder = os.path.join(self._temporary.path, "snapshots")
        step = self._step + len(self._log)
        try:
            await transactions.save(self._driver, self._folder, step)
        except CheckpointError as error:
            message = f"restarts need a snapshot (see snapshot_dir), but it failed: {error}"
            raise CheckpointError(message) from error
        self._rebase(self._folder, step, None)

    async def reinstate(self) -> None:
        """Bring every rank to the last acknowledged state."""
        if self._base is None:
            return
        found = await transactions.restore(self._driver, self._base)
        # A snapshot that the loss interrupted may have been completed all the same.
        covered = self._step <= found.step <= self._step + len(self._log)
        if not covered or self._borrowed not in (None, found.revision):
            raise CheckpointError(f"the checkpoint in {self._base} has been replaced by another")
        for step, batch in enumerate(self._log[found.step - self._step :], found.step):
            await self._replay(step, batch)

    async def _replay(self, step: int, batch: Batch) -> None:
        by_rank = self._deployment.by_rank(batch, train=True)
        for attempts_left in reversed(range(_REPLAY_ATTEMPTS)):
            try:
                stack = await self._deployment.stacks.choose(by_rank)
                (result,) = await transactions.step(self._driver, "step", step, by_rank, stack)
            except StageError:  # it worked once, so the cause may pass
                if not attempts_left:
                    raise
            else:
                if not result["skipped"]:
                    return
        raise PipelineError(f"step {step + 1} had a finite gradient, but not when it was replayed")

    async def before_close(self) -> None:
        """The ranks have to delete a folder that the caller does not see."""
        lost = isinstance(self._driver.error, StageLost)
        self._keep = lost and self._temporary is None and self._base == self._folder
        if (folder := self._folder) and self._every and not (lost or os.path.isdir(folder)):
            await self._driver.poll(lambda id, _: m.Remove(id, folder), _REMOVE_SECONDS, [0])

    def delete(self) -> None:
        self._log.clear()
        if self._keep and self._folder is not None:
            logger.warning("kept the snapshot of step %d in %s", self._step, self._folder)
        elif self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._temporary is not None:
            self._temporary.remove()
