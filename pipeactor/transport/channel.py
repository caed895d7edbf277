"""The interface to the network, which the sockets and the simulation both implement."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

from pipeactor.transport.codec.mesh import StageMesh
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.wire import Message

OnMessage = Callable[[Message], None]
OnLost = Callable[[int, str], None]


class Peer(NamedTuple):
    """Where a process listens. One with a `heartbeat` address is watched for freezing."""

    inbox: str
    heartbeat: str | None = None


class Waiter(Protocol):
    """Blocks the compute thread in `wait`, until any thread calls `wake`. It may wake early."""

    def wait(self) -> object: ...
    def wake(self) -> None: ...


class Channel(Protocol):
    """One process's end of the network. Each peer's messages arrive in order, or it is lost."""

    rank: int
    generation: int
    """It counts restarts, and is stamped on every message."""
    address: Peer
    heartbeat_timeout: float
    on_one_host: bool
    """Whether all ranks are known to share a host."""

    @property
    def mesh(self) -> StageMesh | None:
        """That of this rank's stage, if it has several devices."""

    def send(
        self,
        to: int,
        record: Any,
        payload: Payload | None = None,
        generation: int | None = None,
        *,
        unordered: bool = False,
        more: bool = False,
    ) -> None:
        """Send from any thread, without waiting. Work of a past `generation` sends nothing.

        Args:
            unordered: It may overtake earlier messages, as a small one does by the direct inbox.
            more: Another to the same peer follows at once, and this one may wait for it.
        """

    def waiter(self, source: int) -> Waiter:
        """For the compute thread, which is about to wait for a message from `source`."""

    def add_peers(self, peers: Mapping[int, Peer]) -> None: ...

    def begin_generation(
        self, number: int, peers: Mapping[int, Peer], keep: Collection[int]
    ) -> None:
        """Start afresh, with new connections to all but the peers `keep`."""

    def watch(self, peer: int) -> object:
        """Report the peer's loss from now on, even if nothing is sent to it."""

    def dismiss(self, peer: int, record: Any) -> None:
        """Forget a peer, after a last message that reaches it even if it is frozen for long."""

    def refuse(self, inbox: str, record: Any) -> None:
        """Send one message to a process that is no peer."""

    def connected(self) -> list[int]:
        """The peers that a working connection is open to."""

    def close(self) -> None: ...
