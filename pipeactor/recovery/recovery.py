"""Replacing lost ranks, or going on with another number of them, while callers wait."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from pipeactor.errors import StageError, StageLost
from pipeactor.protocol.controller import State
from pipeactor.protocol.events import GiveUp, Ready, Recover, Reshape
from pipeactor.recovery.snapshots import Snapshots
from pipeactor.runtime.caller import deadlines, startup
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.runtime.caller.driver import Driver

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
    """Carries out the controller's `Recover` and `Reshape`. A later one cancels an earlier one.

    Args:
        cut_anew: Gives the deployment a cut for the driver's topology, once the ranks have joined.
            It gets the new number of each rank that is left, if any have been lost for good.

    Attributes:
        state_losses: By replica, how often a rank with layer state has been lost.
    """

    def __init__(
        self,
        deployment: Deployment,
        setup: startup.RankSetup,
        snapshots: Snapshots,
        start_timeout: float,
        cut_anew: Callable[[dict[int, int] | None], Awaitable[None]],
    ) -> None:
        self._deployment, self._setup, self._snapshots = deployment, setup, snapshots
        self._start_timeout, self._cut_anew = start_timeout, cut_anew
        self._launching = asyncio.Lock()
        self._launches: list[asyncio.Task[None]] = []
        self._unloaded: set[int] = set()
        self._is_cut = self._has_room = True
        self._moves: dict[int, int] | None = None
        self.state_losses: Counter[int] = Counter()

    def __call__(self, command: Recover | Reshape) -> Coroutine[Any, Any, None]:
        driver, headline = self._deployment.driver, str(command.error).partition("\n")[0]
        if isinstance(command, Recover):
            counts = command.attempt, command.restarts
            logger.warning("%s; restarting it (%d of %d)", headline, *counts)
            ranks, reshape = command.ranks, None
        else:
            level = logging.INFO if command.requested else logging.WARNING
            count = command.topology.stages
            logger.log(level, "%s; going on with %d stage%s", headline, count, "s" * (count > 1))
            ranks, reshape = list(driver.ranks), command
            self._unloaded, self._is_cut = set(), False
            moves, earlier = command.moves, self._moves
            if earlier is not None:
                moves = {old: moves[new] for old, new in earlier.items() if new in moves}
            self._moves = None if command.requested else moves
            while self._launches:
                self._launches.pop().cancel()
        self._unloaded.update(ranks)
        self._count_state_losses(ranks)
        launch = driver.start_task(self._launch(ranks, reshape))
        self._launches = [*(each for each in self._launches if not each.done()), launch]
        return self._recover(command, launch)

    def _count_state_losses(self, ranks: Iterable[int]) -> None:
        deployment = self._deployment
        for stage, replica, _ in map(deployment.driver.topology.coords, ranks):
            every = range(len(deployment.layers))
            own = deployment.partition.layers_on(stage) if self._is_cut else every
            self.state_losses[replica] += any(deployment.layers[i].state is not None for i in own)

    async def _launch(self, ranks: list[int], reshape: Reshape | None) -> None:
        """It goes on even if its recovery is cancelled, since the next one needs these too."""
        driver = self._deployment.driver
        async with self._launching:
            if reshape is not None:
                self._has_room = False
                await driver.resize_fleet(reshape)
                self._has_room = True
            await startup.launch(driver, ranks)

    async def _recover(self, command: Recover | Reshape, launch: asyncio.Task[None]) -> None:
        driver, have_started = self._deployment.driver, False
        try:
            async with deadlines.starting(driver, self._start_timeout):
                await asyncio.shield(launch)
                await startup.connect(driver, sorted(self._unloaded), self._setup)
                have_started = True
                if not self._is_cut:
                    moves, self._moves = self._moves, None
                    await self._cut_anew(moves)
                    self._is_cut = True
                await self._deployment.load(sorted(self._unloaded), recovering=True)
                self._unloaded.clear()
            await self._snapshots.reinstate()
            driver.handle(Ready())
        except Exception as cause:
            if driver.controller.state is not State.RECOVERING:  # another loss has caused it
                return
            gone = [] if have_started or not self._has_room else driver.controller.roster.missing()
            if not have_started and isinstance(cause, StageError) and cause.rank is not None:
                gone = [cause.rank]  # its device may be what has gone
            driver.handle(GiveUp(_failed(command, cause), gone))


def _failed(command: Recover | Reshape, cause: Exception) -> StageLost:
    what = "The recovery"
    if isinstance(command, Reshape):
        what = f"Going on with stages={command.topology.stages}"
    error = StageLost(f"{command.error}\n\n{what} failed: {cause}")
    vars(error).update(vars(command.error))
    error.__cause__ = cause
    return error
