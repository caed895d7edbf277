"""The sending side of JAX's transfer server, for one peer.

A send that passes the memlock limit breaks its connection for good, and only the receiver learns
of it. It then asks for the arrays again and gets them in a message. Later offers go to a new server
with a smaller window, which grows back while nothing fails.
"""

from __future__ import annotations

import functools
import logging
import operator
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pipeactor.core.sharding import is_host
from pipeactor.transport.codec.wire import Offer
from pipeactor.transport.pulls import window as windows

logger = logging.getLogger("pipeactor")

_CALM_SECONDS = 30.0  # without a failure, after which the window grows by a step

_dtype_name = functools.lru_cache(maxsize=256)(operator.attrgetter("name"))


@dataclass(eq=False)
class _Server:
    """A transfer server. Without a window there is none, and the receiver asks for every array."""

    serial: int
    window: windows.Window | None
    server: Any = None
    address: str = ""
    offers: int = 0


class Sender:
    """Offers arrays to one peer. With a server for each, one peer cannot stall the others.

    `dispose(things)` lets go of a list's items on another thread, since a server is slow to stop.
    """

    def __init__(
        self, devices: Sequence[Any], host: str, dispose: Callable[[list[Any]], None]
    ) -> None:
        self._devices, self._host, self._dispose = devices, host, dispose
        self._on_cpu = is_host(devices[0])
        self._limit, self._link = windows.memlock_limit(), windows.link_mbits(host)
        self._places = {device: place for place, device in enumerate(devices)}
        self._offered: dict[int, tuple[_Server, list[Any]]] = {}
        self._servers: dict[int, _Server] = {}
        self._failures, self._resized = 0, 0.0
        self._current = self._start()

    @property
    def pinned_bytes(self) -> int:
        return sum(array.nbytes for _, arrays in list(self._offered.values()) for array in arrays)

    def offer(self, arrays: list[jax.Array]) -> Offer:
        if self._failures and time.monotonic() > self._resized + _CALM_SECONDS:
            self._resize(self._failures - 1)
        offer = self._offer(self._current, arrays)
        # While NumPy has a view of a buffer, a program that is given it to overwrite takes a copy.
        kept = list(map(np.asarray, arrays)) if self._on_cpu else arrays
        self._offered[offer.uuid] = self._current, kept
        self._current.offers += 1
        return offer

    def canary(self, serial: int) -> Offer | None:
        """An offer of one byte, whose pull fails at once if that server's connection is broken."""
        if (server := self._servers.get(serial)) is None:
            return None
        byte = jax.device_put(np.zeros(1, np.uint8), self._devices[0]).block_until_ready()
        return self._offer(server, [byte])

    def release(self, uuid: int) -> None:
        if (entry := self._offered.pop(uuid, None)) is not None:
            entry[0].offers -= 1
            if entry[0] is not self._current and not entry[0].offers:
                self._close(entry[0])

    def offered(self, uuid: int) -> list[Any] | None:
        entry = self._offered.get(uuid)
        return entry and entry[1]

    def on_broken(self, serial: int) -> None:
        """Close that server, which frees the receiver's thread if it waits for the lost bytes."""
        if (server := self._servers.get(serial)) is None:
            return
        if server is self._current:
            self._resize(self._failures + 1)
            logger.info("a send passed the memlock limit; the window is %s", self._current.window)
        self._close(server)

    def close(self) -> None:
        """Free the servers, and with them what nobody pulled."""
        for server in list(self._servers.values()):
            self._close(server)
        self._offered.clear()

    def _offer(self, server: _Server, arrays: list[jax.Array]) -> Offer:
        uuid = secrets.randbits(63)
        if server.server is not None:
            server.server.await_pull(uuid, arrays)
        specs = [(a.shape, _dtype_name(a.dtype)) for a in arrays]
        several = len(self._places) > 1
        places = [self._places[a.devices().pop()] for a in arrays] if several else []
        return Offer(server.address, uuid, specs, places, server.window, server.serial)

    def _resize(self, failures: int) -> None:
        self._failures, self._resized = failures, time.monotonic()
        old, self._current = self._current, self._start()
        if not old.offers:
            self._close(old)

    def _start(self) -> _Server:
        window = windows.choose(self._limit, self._link, self._on_cpu, self._failures)
        started = _Server(time.monotonic_ns(), window)
        if window is not None:
            started.server = window.start_server(self._devices[0].client, self._host)
            started.address, self._servers[started.serial] = started.server.address(), started
        return started

    def _close(self, server: _Server) -> None:
        if server.server is not None:
            del self._servers[server.serial]
            last, server.server = [server.server], None
            self._dispose(last)
