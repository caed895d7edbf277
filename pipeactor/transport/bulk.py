"""Moving large arrays between ranks: the sender offers them, and the receiver pulls."""

from __future__ import annotations

import asyncio
import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

from pipeactor.transport.codec.mesh import StageMesh
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.transfer_server import PeerTransfers


@functools.cache
def is_available() -> bool:
    """Whether this jaxlib has the transfer server, which only its Linux builds do."""
    try:
        importlib.import_module("jax.experimental.transfer")
    except (ImportError, AttributeError):
        return False
    return True


class BulkTransport:
    """One rank's offers and pulls, with a transfer server for each peer, started on first use.

    `on_arrival(message)` runs on a thread that waited for a pull, `on_lost` on the loop.
    """

    def __init__(
        self,
        auth: SocketAuth,
        on_arrival: Callable[[Message], None],
        on_lost: Callable[[int, str], None],
    ) -> None:
        self.device: Any = None
        self.mesh: StageMesh | None = None
        self.patience = 10.0
        self.peers: dict[int, PeerTransfers] = {}
        self._auth, self._on_arrival, self._on_lost = auth, on_arrival, on_lost
        self._loop = asyncio.get_running_loop()
        self._pulled_earlier = 0
        self._disposals: list[threading.Thread] = []

    @property
    def pulled_bytes(self) -> int:
        return self._pulled_earlier + sum(peer.pulled_bytes for peer in list(self.peers.values()))

    @property
    def pinned_bytes(self) -> int:
        return sum(peer.pinned_bytes for peer in list(self.peers.values()))

    def to(self, peer: int) -> PeerTransfers:
        if peer not in self.peers:
            on_fault = functools.partial(self._on_lost, peer)
            devices = self.mesh.devices if self.mesh else [self.device]
            self.peers[peer] = PeerTransfers(
                devices, self._auth.host, self._loop, self._on_arrival, on_fault, self.patience
            )
        return self.peers[peer]

    def drop(self, peer: int) -> None:
        """Fail the pulls from a peer, and free what it has not pulled."""
        if transfers := self.peers.pop(peer, None):
            self._pulled_earlier += transfers.pulled_bytes
            transfers.stop()
            thread = threading.Thread(target=transfers.dispose, daemon=True)
            self._disposals = [*(t for t in self._disposals if t.is_alive()), thread]
            thread.start()

    def join(self, timeout: float) -> None:
        """Wait for the servers of dropped peers to go."""
        for thread in self._disposals:
            thread.join(timeout)
