"""The `External` launcher, for ranks that Slurm, a shell or anything else starts."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pipeactor.core.topology import Topology
from pipeactor.launch.base import Fleet, Launcher
from pipeactor.transport.sockets import addresses
from pipeactor.transport.sockets import token as tokens
from pipeactor.transport.sockets.auth import SocketAuth

logger = logging.getLogger("pipeactor")


@dataclass(frozen=True)
class External(Launcher):
    """Listens at `address` for `python -m pipeactor.stage --rank N`, started in any order.

    >>> Pipeline(layers, stages=2, launcher=External("127.0.0.1:7700"))

    Args:
        address: HOST:PORT. It listens on the one address that HOST resolves to here. To listen on
            every interface, give "0.0.0.0:PORT" or "[::]:PORT".
        token: The shared secret. The default is PIPEACTOR_TOKEN, and then the file
            `~/.config/pipeactor/token`, which is made on first use.
    """

    address: str = "127.0.0.1:7700"
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        addresses.split_address(self.address)
        if self.token is not None and not isinstance(self.token, str):
            raise TypeError(f"token must be a str, not {type(self.token).__name__}")
        if self.token is not None and not self.token.strip():
            raise ValueError("token must not be empty")

    async def _open(self, topology: Topology, devices: int) -> Fleet:
        host, port = addresses.split_address(self.address)
        address = addresses.resolve(host)
        if addresses.is_loopback_alias(host):
            logger.warning(
                f"{host} resolves to {address} here, so only stages on this host can join. For "
                f"other hosts, give External and the stages an address of this host that they can "
                f'reach (see `hostname -I`), or use External("0.0.0.0:{port}") for every interface'
            )
        return _ExternalFleet(SocketAuth(tokens.find(self.token), host=address), port)


class _ExternalFleet(Fleet):
    starts_ranks = False

    def __init__(self, auth: SocketAuth, port: int) -> None:
        self.auth, self.port = auth, port

    async def start(self, ranks: Sequence[int], coordinator: str) -> None:
        address = coordinator.removeprefix("tcp://")
        logger.info("waiting at %s for someone to start ranks %s", address, list(ranks))

    async def resize(
        self, topology: Topology, moves: Mapping[int, int], gone: Sequence[int]
    ) -> None:
        if new := sorted(set(range(topology.size)) - set(moves.values())):
            logger.warning("stages=%d needs someone to start ranks %s", topology.stages, new)

    async def close(self, grace: float) -> None:
        """The processes are not ours to end. They leave when they are told to."""
