"""The connection to one peer: a socket that any thread may send on, and a heartbeat."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

import zmq

from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.monitor import ConnectionWatch

_LONGEST_PING_INTERVAL = 0.4
_RECONNECT_GRACE = 0.6
_LEAST_CONNECT_PATIENCE = 5.0
_LONGEST_HEARTBEAT = 24 * 3600.0
_MORE, _NOW = int(zmq.SNDMORE), int(zmq.NOBLOCK)


class Link:
    """Calls `on_lost(reason)` on the loop if the peer dies, freezes or cannot be reached."""

    def __init__(
        self,
        context: zmq.Context,
        auth: SocketAuth,
        loop: asyncio.AbstractEventLoop,
        inbox: str,
        on_lost: Callable[[str], None],
        heartbeat_timeout: float,
    ) -> None:
        self._auth, self._loop, self._on_lost = auth, loop, on_lost
        self._timeout = min(heartbeat_timeout, _LONGEST_HEARTBEAT)
        self._lock = threading.Lock()
        self._sockets: list[tuple[zmq.Socket, ConnectionWatch]] = []
        self._outbox = context.socket(zmq.PUSH)
        self.lost = False
        self._broken = self._parting = False
        # ZeroMQ would reconnect, but what was in flight is gone: a broken link stays broken.
        self._open(self._outbox, inbox, 0.0, "its connection closed")

    def listen_for_heartbeat(self, context: zmq.Context, heartbeat: str) -> None:
        """libzmq's own threads ping and answer, so a peer that holds the GIL is not lost."""
        socket = context.socket(zmq.PULL)
        socket.heartbeat_ivl = max(1, int(1000 * min(_LONGEST_PING_INTERVAL, self._timeout / 2)))
        socket.heartbeat_timeout = max(1, int(1000 * self._timeout))
        socket.reconnect_ivl = 20
        # If it is we who were suspended, the ping times out too, but the peer answers again.
        reason = f"it has not answered for {self._timeout:g} s, so it is frozen or unreachable"
        self._open(socket, heartbeat, _RECONNECT_GRACE, reason)

    def _open(self, socket: zmq.Socket, address: str, grace: float, reason: str) -> None:
        def on_lost(was_up: bool) -> None:
            self.lost = True
            self._broken = self._broken or socket is self._outbox
            if not self._parting:
                self._on_lost(reason if was_up else f"it cannot be reached at {address}")
            elif self._broken:
                self._loop.call_soon(self.close)

        patience = max(self._timeout, _LEAST_CONNECT_PATIENCE)
        watch = ConnectionWatch(socket, self._loop, on_lost, patience=patience, grace=grace)
        self._sockets.append((socket, watch))
        self._auth.connect(socket, address)

    def send(self, frames: list[Any]) -> None:
        """Never waits for the peer. Once the link is lost, which is reported, it does nothing."""
        with self._lock:
            if self.lost or self._outbox.closed:
                return
            try:
                for frame in frames[:-1]:
                    self._outbox.send(frame, _NOW | _MORE)
                self._outbox.send(frames[-1], _NOW)
            except zmq.Again:
                pass  # libzmq has given the peer up, as the watch is about to report

    def try_send(self, header: bytes) -> bool:
        """As `DatagramLink.try_send`, but a link is never full."""
        self.send([header])
        return True

    def part(self, frames: list[Any]) -> None:
        """Send a last message, and stay open until the peer is gone: a frozen one may yet wake."""
        self._parting, self.lost = True, self._broken
        self.send(frames)
        if self._broken:
            self.close()

    def close(self, linger: float = 0.0) -> None:
        with self._lock:
            for socket, watch in self._sockets:
                watch.close()
                socket.close(int(1000 * linger) if socket is self._outbox else 0)
            self._sockets.clear()
