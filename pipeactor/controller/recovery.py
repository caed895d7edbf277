"""Replacing lost ranks while callers wait."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pipeactor.controller import deadlines
from pipeactor.controller.deployment import Deployment
from pipeactor.errors import PipelineClosed, StageLost

logger = logging.getLogger("pipeactor")

T = TypeVar("T")


class Recovery:
    """`reinstate()` brings the ranks, new and old, back to the last acknowledged state."""

    def __init__(
        self,
        deployment: Deployment,
        restarts: int,
        start_timeout: float,
        reinstate: Callable[[], Awaitable[None]],
    ) -> None:
        self._deployment, self._cluster = deployment, deployment.cluster
        self._restarts = self._left = restarts
        self._start_timeout, self._reinstate = start_timeout, reinstate
        self._task: asyncio.Task[None] | None = None
        self._unloaded: set[int] = set()
        self.state_losses: Counter[int] = Counter()
        """By replica, how often a rank with layer state has been lost."""
        self.last_loss: StageLost | None = None
        self._cluster.on_lost = self._on_lost

    @property
    def under_way(self) -> bool:
        return self._task is not None

    async def healthy(self) -> None:
        """Wait until the ranks can be used. Raises if they never will."""
        while self._task is not None:
            await asyncio.wait([self._task])
            if self._task is not None and self._task.done():  # cancelled before it began
                break
        self._cluster.check()

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            await self.healthy()
            try:
                return await attempt()
            except StageLost:
                if self._task is None and self._cluster.error is not None:
                    raise

    def _on_lost(self, error: StageLost) -> None:
        if self._task is None and self._left:
            self._task = self._cluster.start_task(self._recover(error))

    async def _recover(self, error: StageLost) -> None:
        try:
            while self._left:
                self._left -= 1
                self.last_loss = error
                used, headline = self._restarts - self._left, str(error).partition("\n")[0]
                logger.warning("%s; restarting it (%d of %d)", headline, used, self._restarts)
                try:
                    await self._attempt()
                    return self._cluster.check()  # a loss just now found this task still running
                except StageLost as again:
                    error = again
        except PipelineClosed:
            pass
        except Exception as cause:
            self._left = 0
            final = StageLost(f"{error}\n\nThe recovery failed: {cause}")
            vars(final).update(vars(error))
            final.__cause__ = cause
            self._cluster.fail(final)
        finally:
            self._task = None

    async def _attempt(self) -> None:
        cluster, deployment = self._cluster, self._deployment
        async with deadlines.starting(cluster, self._start_timeout):
            replaced = await cluster.replace_lost()
            self._unloaded.update(replaced)
            for rank in replaced:
                stage, replica, _ = cluster.topology.coords(rank)
                if any(deployment.layers[i].state is not None for i in deployment.layers_of(stage)):
                    self.state_losses[replica] += 1
            await cluster.gather(sorted(self._unloaded))
            await deployment.load(sorted(self._unloaded))
            self._unloaded.clear()
        await self._reinstate()
