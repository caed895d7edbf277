"""Replacing lost ranks while callers wait."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from pipeactor.controller import deadlines, startup
from pipeactor.controller.deployment import Deployment
from pipeactor.controller.driver import Driver
from pipeactor.controller.snapshots import Snapshots
from pipeactor.errors import StageLost
from pipeactor.protocol.controller import State
from pipeactor.protocol.events import GiveUp, Ready, Recover

logger = logging.getLogger("pipeactor")

T = TypeVar("T")


async def retrying(driver: Driver, attempt: Callable[[], Awaitable[T]]) -> T:
    """Run `attempt`, and again after each recovery that interrupts it."""
    while True:
        await driver.ready()
        try:
            return await attempt()
        except StageLost:
            driver.check()


class Recovery:
    """Carries out the controller's `Recover` commands. A later one cancels an earlier one.

    Attributes:
        state_losses: By replica, how often a rank with layer state has been lost.
    """

    def __init__(
        self,
        deployment: Deployment,
        setup: startup.RankSetup,
        snapshots: Snapshots,
        start_timeout: float,
    ) -> None:
        self._deployment, self._setup, self._snapshots = deployment, setup, snapshots
        self._start_timeout = start_timeout
        self._launching = asyncio.Lock()
        self._unloaded: set[int] = set()
        self.state_losses: Counter[int] = Counter()

    def __call__(self, command: Recover) -> Coroutine[Any, Any, None]:
        deployment, headline = self._deployment, str(command.error).partition("\n")[0]
        logger.warning("%s; restarting it (%d of %d)", headline, command.attempt, command.restarts)
        self._unloaded.update(command.ranks)
        for stage, replica, _ in map(deployment.driver.topology.coords, command.ranks):
            layers = (deployment.layers[i] for i in deployment.partition.layers_on(stage))
            self.state_losses[replica] += any(layer.state is not None for layer in layers)
        launch = deployment.driver.start_task(self._launch(command.ranks))
        return self._recover(command.error, launch)

    async def _launch(self, ranks: list[int]) -> None:
        """It goes on even if its recovery is cancelled, since the next one needs these too."""
        async with self._launching:
            await startup.launch(self._deployment.driver, ranks)

    async def _recover(self, loss: StageLost, launch: asyncio.Task[None]) -> None:
        driver = self._deployment.driver
        try:
            async with deadlines.starting(driver, self._start_timeout):
                await asyncio.shield(launch)
                await startup.connect(driver, sorted(self._unloaded), self._setup)
                await self._deployment.load(sorted(self._unloaded), recovering=True)
                self._unloaded.clear()
            await self._snapshots.reinstate()
            driver.handle(Ready())
        except Exception as cause:
            if driver.controller.state is not State.RECOVERING:  # another loss has caused it
                return
            final = StageLost(f"{loss}\n\nThe recovery failed: {cause}")
            vars(final).update(vars(loss))
            final.__cause__ = cause
            driver.handle(GiveUp(final))
