"""Making ranks on the caller's own host reachable from other hosts.

A stage listens on its route to the coordinator. On the coordinator's host that may be loopback,
and which of the host's addresses would serve better shows only once a rank joins from elsewhere.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from pipeactor.protocol.messages import Hello, Move
from pipeactor.transport.sockets import addresses


async def move_off_loopback(
    members: dict[int, Hello], ask: Callable[..., Awaitable[dict[int, Any]]]
) -> None:
    """Changes `members`. `ask` is the cluster's."""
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
    for rank, (inbox, heartbeat) in (await ask(lambda id, _: Move(id, host), hidden)).items():
        if inbox == members[rank].inbox:
            raise ValueError(
                f"rank {rank} was started with --host {hosts[rank]}, which rank {remote} cannot "
                f"reach from {hosts[remote]}; leave --host out, or give {host}"
            )
        members[rank] = members[rank]._replace(inbox=inbox, heartbeat=heartbeat)
