"""Runs steps, saves and other exclusive operations in turn, and again after a recovery."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from pipeactor.errors import CheckpointError, PipelineError
from pipeactor.protocol import messages as m
from pipeactor.recovery.recovery import retrying
from pipeactor.recovery.snapshots import Snapshots
from pipeactor.runtime.caller import deadlines
from pipeactor.runtime.caller.admission import AdmissionQueue
from pipeactor.runtime.caller.driver import Driver

logger = logging.getLogger("pipeactor")

T = TypeVar("T")


@dataclass
class Operations:
    """Runs one operation at a time. The next waits until the ranks are done with it."""

    driver: Driver
    admission: AdmissionQueue
    snapshots: Snapshots
    timeout: float | None

    async def run(self, what: str, operation: Callable[[], Awaitable[T]]) -> T:
        async with deadlines.within(self.driver, self.timeout, what):
            await self.admission.enter(alone=True)
            settled = False
            try:
                result = await retrying(self.driver, operation)
                settled = not self.snapshots.due
                return result
            finally:
                self._leave(settled)

    async def on_disk(self, what: str, operation: Callable[[], Awaitable[T]]) -> T:
        """`run` for a save or a restore, after which the folder is the user's again.

        `timeout` suits a step, not a disk, so it bounds only the wait for earlier work.
        """
        async with deadlines.within(self.driver, self.timeout, f"the wait for {what} to begin"):
            await self.admission.enter(alone=True)
        try:
            return await retrying(self.driver, operation)
        finally:
            settling, task = self._leave(False), asyncio.current_task()
            if settling is not None and not (task and task.cancelling()):
                await asyncio.wait([settling])

    def _leave(self, settled: bool) -> asyncio.Task[None] | None:
        if settled or self.driver.error is not None:
            self.admission.leave()
            return None
        task = self.driver.start_task(self._settle())
        task.add_done_callback(lambda _: self.admission.leave())
        return task

    async def _settle(self) -> None:
        """Wait for ranks that are still at an operation, and take a snapshot if one is due."""
        try:
            await retrying(self.driver, lambda: self.driver.ask(lambda id, _: m.Flush(id)))
            await retrying(self.driver, self.snapshots.take_if_due)
        except CheckpointError as error:
            logger.warning("%s", error)
        except PipelineError:
            pass  # the next operation meets it too
