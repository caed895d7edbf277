"""Watches libzmq's events for one connection, and reports when it is lost."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Callable, Iterator

import zmq

TICK = 0.1
_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Monitor:
    """A socket's connection events. Make it before the socket connects."""

    def __init__(self, socket: zmq.Socket) -> None:
        self._socket = socket
        self._events = socket.context.socket(zmq.PAIR)
        # A full monitor would block libzmq's I/O thread while our loop is busy.
        self._events.rcvhwm = self._events.linger = 0
        address = f"inproc://monitor-{id(self)}-{socket.underlying}"
        socket.monitor(address, _EVENTS)
        self._events.connect(address)
        self.fd = self._events.fileno()

    def events(self) -> Iterator[tuple[int, int]]:
        """The pending (event, value) pairs."""
        while not self._events.closed and int(self._events.get(zmq.EVENTS)) & zmq.POLLIN:
            yield struct.unpack("=HI", self._events.recv_multipart()[0])

    def close(self) -> None:
        self._socket.monitor(None, 0)
        self._events.close()


class ConnectionWatch:
    """Calls `on_lost` once, if the socket is not up within `patience` or stays down for `grace`.

    Time is counted in ticks of the loop, so a process that was suspended or blocked accuses nobody
    of the time that it missed.
    """

    def __init__(
        self,
        socket: zmq.Socket,
        loop: asyncio.AbstractEventLoop,
        on_lost: Callable[[bool], None],
        *,
        patience: float,
        grace: float,
    ) -> None:
        self._monitor = Monitor(socket)
        self._loop = loop
        self._on_lost = on_lost
        self._grace = grace
        self._left: float | None = patience
        self._was_up = self._over = False
        self._timer: asyncio.TimerHandle | None = None
        loop.call_soon_threadsafe(self._begin)

    def _begin(self) -> None:
        if not self._over:
            self._loop.add_reader(self._monitor.fd, self._check)
            self._check()

    def _check(self) -> None:
        for event, _ in self._monitor.events():
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._was_up, self._left = True, None
            elif event == zmq.EVENT_DISCONNECTED and self._left is None:
                self._left = self._grace
                if not self._grace:
                    break
        if self._left is None or self._over:
            return
        if self._left <= 0:
            self._over = True
            self._loop.remove_reader(self._monitor.fd)
            self._on_lost(self._was_up)
        elif self._timer is None:
            self._timer = self._loop.call_later(TICK, self._tick)

    def _tick(self) -> None:
        self._timer = None
        if self._left is not None:
            self._left -= TICK
        self._check()

    def close(self) -> None:
        self._over = True
        if self._timer is not None:
            self._timer.cancel()
        if not self._loop.is_closed():
            self._loop.remove_reader(self._monitor.fd)
        self._monitor.close()
