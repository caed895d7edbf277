"""Operations that run in their turn, with no request inside the pipeline."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from pipeactor.caller import deadlines
from pipeactor.caller.cluster import Cluster
from pipeactor.caller.persistence import Persistence
from pipeactor.caller.recovery import Recovery
from pipeactor.caller.snapshots import Snapshots
from pipeactor.caller.turnstile import Turnstile
from pipeactor.comm import messages as m
from pipeactor.errors import CheckpointError, PipelineError

logger = logging.getLogger("pipeactor")

T = TypeVar("T")


@dataclass
class Exclusive:
    """An operation runs again if a rank is replaced. The next waits until the ranks are done."""

    cluster: Cluster
    recovery: Recovery
    turnstile: Turnstile
    persistence: Persistence
    snapshots: Snapshots | None
    timeout: float | None
    closed: bool = False

    async def run(self, what: str, operation: Callable[[], Awaitable[T]]) -> T:
        async with deadlines.within(self.cluster, self.timeout, what):
            await self.turnstile.enter(alone=True)
            settled = False
            try:
                result = await self.recovery.retrying(operation)
                settled = self.snapshots is None or not self.snapshots.due
                return result
            finally:
                if settled or self.closed:
                    self.turnstile.leave(alone=True)
                else:
                    self._leave_when_settled()

    async def on_disk(self, what: str, operation: Callable[[], Awaitable[T]]) -> T:
        """`run` for a save or a restore, after which the folder is the user's again.

        `timeout` suits a step, not a disk, so it bounds only the wait for earlier work.
        """
        async with deadlines.within(self.cluster, self.timeout, f"the wait for {what} to begin"):
            await self.turnstile.enter(alone=True)
        try:
            return await self.recovery.retrying(operation)
        finally:
            if self.closed:
                self.turnstile.leave(alone=True)
            else:
                settling, task = self._leave_when_settled(), asyncio.current_task()
                if task is None or not task.cancelling():
                    await asyncio.wait([settling])

    def _leave_when_settled(self) -> asyncio.Task[None]:
        task = self.cluster.start_task(self._settle())
        task.add_done_callback(lambda _: self.turnstile.leave(alone=True))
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
