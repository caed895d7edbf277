"""`spawn`, which runs one function on every rank."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from pipeactor.api import options
from pipeactor.core import checks
from pipeactor.core.topology import Topology
from pipeactor.errors import StageError
from pipeactor.launch.base import Launcher
from pipeactor.protocol import messages as m
from pipeactor.protocol.events import GiveUp
from pipeactor.runtime.caller import deadlines, startup
from pipeactor.runtime.caller.driver import Driver
from pipeactor.transport.codec.payload import Payload, pack_tree
from pipeactor.transport.collectives.group import Group


async def spawn(
    main: Callable[[Group], Any],
    topology: Topology,
    launcher: Launcher | None = None,
    devices: int = 1,
    *,
    heartbeat_timeout: float = 10.0,
    start_timeout: float = 600.0,
) -> list[Any]:
    """Run `await main(group)` on every rank, and return the results by rank.

    >>> async def main(group):
    ...     return await group.all_reduce(group.rank, "sum")
    >>> await spawn(main, Topology(stages=3))
    [3, 3, 3]

    The first failure ends all ranks, and is raised as `StageError` or `StageLost`.
    """
    checks.function("main", main)
    if not isinstance(topology, Topology):
        raise TypeError(f"topology must be a Topology, not {type(topology).__name__}")
    launcher = options.checked_launcher(launcher)
    start_timeout = checks.seconds("start_timeout", start_timeout)
    heartbeat_timeout = checks.seconds("heartbeat_timeout", heartbeat_timeout)
    setup = startup.RankSetup(checks.integer("devices", devices))
    driver = await startup.open_driver(
        launcher, topology, setup.devices, heartbeat_timeout, start_timeout
    )
    try:
        async with deadlines.starting(driver, start_timeout):
            await startup.launch(driver, driver.ranks)
            program = pack_tree((startup.ship(driver.fleet, main, "main"),))
            await startup.connect(driver, driver.ranks, setup)
        return await _Programs(driver).results(program)
    finally:
        await driver.close()


class _Programs:
    """Awaits the ranks' programs, and tells those that still run when one has returned."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._stuck: dict[int, m.Stuck] = {}
        self._returned: set[int] = set()
        driver.on_stuck = self._on_stuck

    async def results(self, program: Payload) -> list[Any]:
        driver = self._driver
        return await asyncio.gather(
            *(driver.start_task(self._one(r, program)) for r in driver.ranks)
        )

    async def _one(self, rank: int, program: Payload) -> Any:
        answers = await self._driver.ask(lambda id, _: m.Spawn(id), [rank], lambda _: program)
        result, counts = answers[rank]
        self._returned.add(rank)
        self._stuck.pop(rank, None)
        for peer, sent in enumerate(counts):
            if peer not in self._returned:
                self._driver.channel.send(peer, m.Returned(rank, sent))
        return result

    def _on_stuck(self, rank: int, report: m.Stuck) -> None:
        """It is a deadlock if ranks wait in a circle, with nothing on its way between them."""
        self._stuck[rank] = report
        circle: list[int] = []
        while rank not in circle:
            circle.append(rank)
            waiter = self._stuck[rank]
            awaited = self._stuck.get(waiter.source)
            if awaited is None or awaited.sent[rank] != waiter.received[waiter.source]:
                return
            rank = waiter.source
        waits = [
            f"rank {r} waits for rank {self._stuck[r].source} in {self._stuck[r].what}"
            for r in sorted(circle)
        ]
        stage = self._driver.topology.coords(rank)[0]
        error = StageError(f"deadlock: {'; '.join(waits)}", rank=rank, stage=stage)
        self._driver.handle(GiveUp(error))
