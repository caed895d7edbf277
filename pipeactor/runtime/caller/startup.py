"""Starting ranks: launching their processes, introducing them, and starting JAX in them."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeactor.core import pickling, settings
from pipeactor.core.topology import Topology
from pipeactor.errors import PipelineError, StageTimeout
from pipeactor.launch import output
from pipeactor.launch.base import Fleet, Launcher
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.driver import Driver
from pipeactor.transport.pulls import bulk
from pipeactor.transport.sockets import addresses, descriptors


@dataclass
class RankSetup:
    """What every rank starts JAX with, a replacement too.

    Attributes:
        found: By rank, the bytes that each of its devices may use, and their platform.
    """

    devices: int
    mesh: dict[str, int] | None = None
    tracing: bool = False
    cache: dict[str, Any] = field(default_factory=settings.current_cache)
    settings: dict[str, Any] = field(default_factory=settings.current)
    found: dict[int, tuple[int, str]] = field(default_factory=dict)


async def open_driver(
    launcher: Launcher, topology: Topology, devices: int, heartbeat_timeout: float, patience: float
) -> Driver:
    """A driver that listens for ranks, of which none has been started yet."""
    descriptors.make_room(topology.size)
    try:
        async with asyncio.timeout(patience):
            fleet = await launcher._open(topology, devices)
    except TimeoutError:
        message = (
            f"starting (start_timeout) took longer than {patience:g} s: the launcher is not ready"
        )
        raise StageTimeout(message, rank=0, stage=0) from None
    try:
        if fleet.shelf is None and not bulk.is_available():
            raise PipelineError(
                "stages in processes of their own need Linux: this jaxlib has no transfer server. "
                "pa.InProcess() works without it"
            )
        return Driver(topology, fleet, heartbeat_timeout)
    except BaseException:
        await asyncio.shield(fleet.close(0.0))
        raise


def ship(fleet: Fleet, value: Any, what: str) -> tuple[bytes, list[Any]] | int:
    """Code and its data for a rank: pickled, or on the shelf if the rank lives in this process."""
    if (shelf := fleet.shelf) is not None:
        shelf[len(shelf)] = value
        return len(shelf) - 1
    try:
        return pickling.dumps_apart(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled for the stages: {error}") from error


async def launch(driver: Driver, ranks: Sequence[int]) -> None:
    await driver.fleet.start(ranks, driver.channel.address.inbox)


async def connect(driver: Driver, newcomers: Sequence[int], setup: RankSetup) -> None:
    """Wait until all ranks have joined, introduce them, and start JAX in the new ones."""
    topology, roster = driver.topology, driver.controller.roster
    await driver.wait_until(lambda: not roster.missing())
    await _move_off_loopback(driver, roster.members)
    peers = [(roster.members[rank].inbox, roster.members[rank].heartbeat) for rank in driver.ranks]
    shape = (topology.stages, topology.replicas, topology.shards)
    await driver.ask(lambda id, _: m.Connect(id, shape, peers, driver.channel.heartbeat_timeout))
    leaders = [rank for rank in newcomers if topology.shards > 1 and rank % topology.shards == 0]
    worlds = await driver.ask(lambda id, _: m.Reserve(id), leaders)
    here = (os.path.abspath(sys.path[0]), logging.root.level, output.output_files())
    hosts = Counter(member.host for member in roster.members.values())

    def record(id: int, rank: int) -> m.Setup:
        world = worlds.get(rank - rank % topology.shards)
        return m.Setup(
            id,
            setup.settings,
            setup.devices,
            setup.mesh,
            world,
            *here,
            setup.cache,
            setup.tracing,
            hosts[roster.members[rank].host],
        )

    setup.found |= await driver.ask(record, newcomers)


async def _move_off_loopback(driver: Driver, members: dict[int, m.Hello]) -> None:
    """Make the ranks on this host reachable from other hosts.

    A rank listens on its route to the coordinator. Here that may be loopback, and which address
    would serve better shows only once a rank has joined from elsewhere.
    """
    hosts = {
        rank: addresses.split_address(hello.inbox)[0]
        for rank, hello in sorted(members.items())
        if hello.inbox.startswith("tcp://")
    }
    hidden = [rank for rank, host in hosts.items() if addresses.is_loopback(host)]
    remotes = (rank for rank, host in hosts.items() if not addresses.is_this_host(host))
    if not hidden or (remote := next(remotes, None)) is None:
        return
    host = addresses.route_to(hosts[remote])
    moved = await driver.ask(lambda id, _: m.Move(id, host), hidden)
    for rank, (inbox, heartbeat) in moved.items():
        if inbox == members[rank].inbox:
            raise ValueError(
                f"rank {rank} was started with --host {hosts[rank]}, which rank {remote} cannot "
                f"reach from {hosts[remote]}; leave --host out, or give {host}"
            )
        members[rank] = members[rank]._replace(inbox=inbox, heartbeat=heartbeat)
