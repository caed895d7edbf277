"""Operations that run in their turn, with no request inside the pipeline."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from pipeactor.controller import deadlines
from pipeactor.controller.admission import AdmissionQueue
from pipeactor.controller.driver import Cluster
from pipeactor.controller.persistence import Persistence
from pipeactor.controller.recovery import Recovery
from pipeactor.controller.snapshots import Snapshots
from pipeactor.errors import CheckpointError, PipelineError
from pipeactor.protocol import messages as m

logger = logging.getLogger("pipeactor")

T = TypeVar("T")


@dataclass
class Exclusive:
    """An operation runs again if a rank is replaced. The next waits until the ranks are done."""

    cluster: Cluster
    recovery: Recovery
    admission: AdmissionQueue
    persistence: Persistence
    snapshots: Snapshots | None
    timeout: float | None
    closed: bool = False

    async def run(self, what: str, operation: Callable[[], Awaitable[T]]) -> T:
        async with deadlines.within(self.cluster, self.timeout, what):
            await self.admission.enter(alone=True)
            settled = False
            try:
                result = await self.recovery.retrying(operation)
                settled = self.snapshots is None or not self.snapshots.due
                return result
            finally:
                if settled or self.closed:
                    self.admission.leave(alone=True)
                else:
                    self._leave_when_settled()

    async def on_disk(self, what: str, operation: Callable[[], Awaitable[T]]) -> T:
        """`run` for a save or a restore, after which the folder is the user's again.

        `timeout` suits a step, not a disk, so it bounds only the wait for earlier work.
        """
        async with deadlines.within(self.cluster, self.timeout, f"the wait for {what} to begin"):
            await self.admission.enter(alone=True)
        try:
            return await self.recovery.retrying(operation)
        finally:
            if self.closed:
                self.admission.leave(alone=True)
            else:
                settling, task = self._leave_when_settled(), asyncio.current_task()
                if task is None or not task.cancelling():
                    await asyncio.wait([settling])

    def _leave_when_settled(self) -> asyncio.Task[None]:
        task = self.cluster.start_task(self._settle())
        task.add_done_callback(lambda _: self.admission.leave(alone=True))
        return task

    async def _settle(self) -> None:
        """The ranks may still be at an operation that its caller has left."""
        with contextlib.suppress(PipelineError):
            await self.recovery.retrying(lambda: self.cluster.ask(lambda id, _: m.Flush(id)))
            await self.recovery.retrying(self._do_chores)

    async def _do_chores(self) -> None:
        """Work that must come before the next operation, unseen by callers."""
        if self.snapshots is not None and self.snapshots.due:
            try:
                await self.snapshots.take()
            except CheckpointError as error:
                logger.warning("%s", error)
        await self.persistence.tidy()
