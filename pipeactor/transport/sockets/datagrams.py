"""The direct inbox between ranks on one host: a Unix datagram socket in their private folder.

A datagram goes from one compute thread to the other, without ZeroMQ's I/O thread at either end.
The kernel never drops or splits one. It refuses it instead, and the sender takes the ordinary way.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable

from pipeactor.transport.mailbox import AbandonedError

_LARGEST_BYTES = 64 << 10


class DatagramLink:
    """The way to one peer's `DatagramInbox`. Its user sends and closes under one lock."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        try:
            self._socket.connect(address)
        except OSError:
            self._socket.close()
            raise

    def try_send(self, header: bytes) -> bool:
        """False if the header is too long, or the inbox is full or gone."""
        try:
            return len(header) <= _LARGEST_BYTES and self._socket.send(header) == len(header)
        except OSError:
            return False

    def close(self) -> None:
        self._socket.close()


class DatagramInbox:
    """A socket that one thread reads. That thread makes it, and alone calls `wait` and `drain`.

    It polls for `spin_seconds` before it sleeps, since an idle core is slow to wake.
    """

    def __init__(
        self, folder: str, on_header: Callable[[bytes], None], spin_seconds: float = 0.0
    ) -> None:
        self._spin_seconds = spin_seconds
        self._on_header, self._reader = on_header, threading.get_ident()
        self._reading, self._waking = threading.Lock(), threading.Lock()
        self._closed = self._was_queued = False
        self.address = os.path.join(folder, secrets.token_hex(6))
        self._inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            self._inbox.bind(self.address)
            self._waker = DatagramLink(self.address)
        except OSError:
            self._inbox.close()
            raise
        self.fd = self._inbox.fileno()
        self._poller = select.poll()
        self._poller.register(self.fd, select.POLLIN)

    @property
    def is_late(self) -> bool:
        """Whether the calling thread is handing on a message that arrived some time ago."""
        return self._was_queued and threading.get_ident() == self._reader

    def wait(self, milliseconds: int | None = None) -> bool:
        """Hand on the next message, or return because of `wake`. False if the time ran out."""
        with self._reading:
            if self._closed:
                raise AbandonedError
            self._was_queued = bool(self._poller.poll(0))
            if not (self._was_queued or (milliseconds != 0 and self._arrives(milliseconds))):
                return False
            header = self._inbox.recv(_LARGEST_BYTES)
        if header:
            self._on_header(header)
        return True

    def _arrives(self, milliseconds: int | None) -> bool:
        until = time.perf_counter() + self._spin_seconds
        while time.perf_counter() < until:
            os.sched_yield()
            if self._poller.poll(0):
                return True
        return bool(self._poller.poll(milliseconds))

    def drain(self) -> None:
        """Hand on the messages that are there."""
        with contextlib.suppress(AbandonedError):
            while self.wait(0):
                pass

    def wake(self) -> None:
        if threading.get_ident() != self._reader:
            with self._waking:
                self._waker.try_send(b"")  # a full inbox keeps its reader awake anyway

    def close(self) -> None:
        self._closed = True
        self.wake()
        with self._reading, self._waking:
            self._inbox.close()
            self._waker.close()
