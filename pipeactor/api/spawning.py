"""Running one program on every rank."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from pipeactor.api import options
from pipeactor.controller import deadlines
from pipeactor.controller.driver import Cluster
from pipeactor.core import checks
from pipeactor.core.topology import Topology
from pipeactor.errors import StageError
from pipeactor.launch.base import Launcher
from pipeactor.protocol import messages as m
from pipeactor.transport.codec import payload as payloads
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
    cluster = Cluster(topology, checks.integer("devices", devices), heartbeat_timeout)
    try:
        async with deadlines.starting(cluster, start_timeout):
            await cluster.launch(launcher)
            program = cluster.ship(main, "main")
            await cluster.gather(cluster.ranks)
        return await _Run(cluster).results(program)
    finally:
        await cluster.close()


class _Run:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._stuck: dict[int, m.Stuck] = {}
        self._sent_in_all: dict[int, list[int]] = {}
        cluster.on_stuck = self._on_stuck

    async def results(self, program: payloads.Payload) -> list[Any]:
        cluster = self._cluster
        return await asyncio.gather(
            *(cluster.start_task(self._one(r, program)) for r in cluster.ranks)
        )

    async def _one(self, rank: int, program: payloads.Payload) -> Any:
        cluster = self._cluster
        answers = await cluster.ask(lambda id, _: m.Spawn(id), [rank], lambda _: program)
        result, self._sent_in_all[rank] = answers[rank]
        self._stuck.pop(rank, None)
        for peer, sent in enumerate(self._sent_in_all[rank]):
            if peer not in self._sent_in_all:
                cluster.channel.send(peer, m.Returned(rank, sent))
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
        stage = self._cluster.topology.coords(rank)[0]
        self._cluster.fail(StageError(f"deadlock: {'; '.join(waits)}", rank=rank, stage=stage))
