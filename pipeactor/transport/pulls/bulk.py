"""Moving large arrays between ranks: the sender offers them, and the receiver pulls."""

from __future__ import annotations

import asyncio
import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeactor.transport.codec.mesh import StageMesh
from pipeactor.transport.codec.payload import Payload, pack_tree
from pipeactor.transport.codec.wire import Message, Offer
from pipeactor.transport.pulls.receiver import Receiver
from pipeactor.transport.pulls.sender import Sender
from pipeactor.transport.records import Ack, Broken, Canary, Resend, Resent, Stalled
from pipeactor.transport.sockets.auth import SocketAuth

RECORDS = frozenset((Ack, Stalled, Canary, Broken, Resend, Resent))
"""What `BulkTransport.handle` takes."""


@functools.cache
def is_available() -> bool:
    """Whether this jaxlib has the transfer server, which only its Linux builds do."""
    try:
        importlib.import_module("jax.experimental.transfer")
    except (ImportError, AttributeError):
        return False
    return True


class BulkTransport:
    """One rank's offers and pulls, with transfer servers for each peer, started on first use.

    `on_arrival(message)` runs on a thread that waited for a pull, `on_lost` on the loop.
    """

    def __init__(
        self,
        auth: SocketAuth,
        on_arrival: Callable[[Message], None],
        on_lost: Callable[[int, str], None],
        send: Callable[[int, Any, Payload | None], None],
    ) -> None:
        self.device: Any = None
        self.mesh: StageMesh | None = None
        self.patience = 10.0
        self.senders: dict[int, Sender] = {}
        self.receivers: dict[int, Receiver] = {}
        self._auth, self._on_arrival, self._on_lost, self._send = auth, on_arrival, on_lost, send
        self._loop = asyncio.get_running_loop()
        self._pulled_earlier = 0
        self._disposals: list[threading.Thread] = []

    @property
    def pulled_bytes(self) -> int:
        receivers = list(self.receivers.values())
        return self._pulled_earlier + sum(each.pulled_bytes for each in receivers)

    @property
    def pinned_bytes(self) -> int:
        return sum(each.pinned_bytes for each in list(self.senders.values()))

    @property
    def _devices(self) -> list[Any]:
        return list(self.mesh.devices) if self.mesh else [self.device]

    def sender(self, peer: int) -> Sender:
        if peer not in self.senders:
            self.senders[peer] = Sender(self._devices, self._auth.host, self._dispose)
        return self.senders[peer]

    def receiver(self, peer: int) -> Receiver:
        if peer not in self.receivers:
            self.receivers[peer] = Receiver(
                self._devices,
                self._auth.host,
                self._loop,
                self._on_arrival,
                functools.partial(self._on_lost, peer),
                lambda record: self._send(peer, record, None),
                self._dispose,
                self.patience,
            )
        return self.receivers[peer]

    def handle(self, peer: int, record: Any, payload: Payload | None) -> None:
        """Take one of `RECORDS`."""
        sender, receiver = self.senders.get(peer), self.receivers.get(peer)
        match record:
            case Ack(uuid) if sender:
                sender.release(uuid)
            case Stalled(server) if sender and (offer := sender.canary(server)):
                self._send(peer, Canary(offer), None)
            case Canary(offer) if receiver:
                receiver.on_canary(Offer(*offer))
            case Broken(server) if sender:
                sender.on_broken(server)
            case Resend(uuid) if sender and (arrays := sender.offered(uuid)):
                self._send(peer, Resent(uuid), _in_frames(arrays))
            case Resent(uuid) if receiver and payload:
                receiver.on_resent(uuid, payload)

    def drop(self, peer: int) -> None:
        """Fail the pulls from a peer, and free what it has not pulled."""
        if sender := self.senders.pop(peer, None):
            sender.close()
        if receiver := self.receivers.pop(peer, None):
            self._pulled_earlier += receiver.pulled_bytes
            receiver.stop()
            self._in_background(receiver.dispose)

    def _dispose(self, things: list[Any]) -> None:
        self._in_background(things.clear)

    def _in_background(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        self._disposals = [*(t for t in self._disposals if t.is_alive()), thread]

    def join(self, timeout: float) -> None:
        """Wait for the servers of dropped peers to go."""
        for thread in self._disposals:
            thread.join(timeout)


def _in_frames(arrays: list[Any]) -> Payload:
    """The arrays as part of a message, or why they cannot be read."""
    try:
        return pack_tree([np.asarray(array) for array in arrays])
    except Exception as error:
        return pack_tree(f"a pull failed, and its arrays could not be sent again: {error}")
