"""A second inbox, which a rank's compute thread reads by itself.

Waking the event loop for a tiny message costs more than the message. Those whose order does not
matter may come this way instead, and lie in ZeroMQ's queue until they are wanted.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import zmq

from pipeactor.transport.mailbox import AbandonedError
from pipeactor.transport.sockets.auth import SocketAuth

_NO_WAIT = int(zmq.NOBLOCK)


class DirectInbox:
    """A socket that one thread blocks on. That thread makes it, and alone calls `wait`."""

    def __init__(
        self, context: zmq.Context, auth: SocketAuth, on_header: Callable[[bytes], None]
    ) -> None:
        self._on_header, self._reader = on_header, threading.get_ident()
        self._reading, self._waking = threading.Lock(), threading.Lock()
        self._closed = self._was_queued = False
        self._inbox, self._waker = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        try:
            self.address = auth.listen(self._inbox)
        except BaseException:
            self._inbox.close(0)
            self._waker.close(0)
            raise
        self._inbox.bind(address := f"inproc://direct-{id(self)}")
        self._waker.sndhwm = 0
        self._waker.connect(address)

    @property
    def is_late(self) -> bool:
        """Whether the calling thread is handing on a message that arrived some time ago."""
        return self._was_queued and threading.get_ident() == self._reader

    def wait(self) -> None:
        """Hand on the next message, or return because of `wake`."""
        with self._reading:
            if self._closed:
                raise AbandonedError
            try:
                header, self._was_queued = self._inbox.recv(_NO_WAIT), True
            except zmq.Again:
                header, self._was_queued = self._inbox.recv(), False
        if header:
            self._on_header(header)

    def wake(self) -> None:
        if threading.get_ident() != self._reader:
            with self._waking:
                if not self._waker.closed:
                    self._waker.send(b"")

    def close(self) -> None:
        self._closed = True
        self.wake()
        with self._reading, self._waking:
            self._inbox.close(0)
            self._waker.close(0)
