"""The receiving side of JAX's transfer server, for one peer.

The server trusts its caller completely, and most mistakes end in a hang or in wrong bytes. So:
only finished, non-empty, single-device arrays that the sender owns are offered (see `payload`), a
pull's shapes come from those very arrays, each UUID is random and pulled once, nothing is handed
on before it has arrived, and a pull that stalls is reported. No server is reused after a fault.
A lack of memory for a pull is no fault of the peer: the message is handed on with that error.
Nor is a failed pull: its arrays are asked for again, and come in a message (see `sender`).
"""

from __future__ import annotations

import asyncio
import functools
import math
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from pipeactor.core import compat
from pipeactor.core.failure import is_out_of_memory
from pipeactor.core.sharding import is_host
from pipeactor.transport.codec.payload import Payload, to_device, unpack_tree
from pipeactor.transport.codec.wire import Message, Offer
from pipeactor.transport.pulls.window import Window
from pipeactor.transport.records import Ack, Broken, Resend, Stalled

_SLOWEST_BYTES_PER_SECOND = 2 << 20
_TICK = 0.05
_DISCARD_SECONDS, _DISCARD_ATTEMPTS = 0.25, 10  # each waits twice as long, so for four minutes


@functools.lru_cache(maxsize=256)
def _struct(shape: tuple[int, ...], dtype: str, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)


def _nbytes(offer: Offer) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in offer.arrays)


@dataclass(eq=False)
class _Connection:
    """The connection to one of the peer's servers, from a server of the same sizes."""

    serial: int
    server: Any = None
    connection: Any = None
    broken: bool = False
    canaries: list[jax.Array] = field(default_factory=list)


class Receiver:
    """Pulls from one peer, and hands on its messages in order.

    `ask(record)` sends the peer a record. `on_arrival` runs on the thread that waits for the pulls,
    and everything else on the loop.
    """

    def __init__(
        self,
        devices: Sequence[Any],
        host: str,
        loop: asyncio.AbstractEventLoop,
        on_arrival: Callable[[Message], None],
        on_fault: Callable[[str], None],
        ask: Callable[[Any], None],
        dispose: Callable[[list[Any]], None],
        patience: float,
    ) -> None:
        self._devices, self._host, self._loop = devices, host, loop
        self._shardings = list(map(jax.sharding.make_single_device_sharding, devices))
        self._on_arrival, self._on_fault = on_arrival, on_fault
        self._ask, self._dispose, self._patience = ask, dispose, patience
        self._connections: dict[int, _Connection] = {}
        self._arriving: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._resent: queue.SimpleQueue[Payload | None] = queue.SimpleQueue()
        # The loop writes the first of each pair, the waiting thread the second.
        self._queued = self._arrived = 0
        self._requested_bytes = self._received_bytes = 0
        self.pulled_bytes = 0
        self._awaited: Offer | None = None
        self._asked_for: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self._waiter = threading.Thread(target=self._wait, name="pipeactor-pull", daemon=True)
        self._waiter.start()

    @property
    def busy(self) -> bool:
        """Whether a message has yet to be handed on, so that later ones must queue behind it."""
        return self._queued != self._arrived

    def receive(self, message: Message) -> None:
        """Start the message's pull, if it has one. `on_arrival` gets messages in this order."""
        if message.offer is not None and message.payload is not None:
            try:
                message.payload.bulk = self._pull(message.offer)
            except Exception as error:
                if not is_out_of_memory(error):
                    self._on_fault(f"a pull from it could not start: {error}")
                    return
                message.payload.error = error.with_traceback(None)
                later = message._replace(payload=None)
                self._loop.call_later(_DISCARD_SECONDS, self._discard, later, 1)
                message = message._replace(offer=None)
        self._enqueue(message)

    def on_canary(self, offer: Offer) -> None:
        if (through := self._connections.get(offer.server)) and not through.broken:
            through.canaries += self._pull(offer)
            self._watch()

    def on_resent(self, uuid: int, payload: Payload) -> None:
        if uuid == self._asked_for:
            self._resent.put(payload)

    def _discard(self, message: Message, attempt: int) -> None:
        """Pull what there was no room for, since only that makes the sender's server let go."""
        if self._closed or message.offer is None:
            return
        if (through := self._connections.get(message.offer.server)) is None or through.broken:
            self._ask(Ack(message.offer.uuid))  # that server goes with its last offer
            return
        try:
            arrays = self._pull(message.offer)
        except Exception:
            if attempt < _DISCARD_ATTEMPTS:
                delay = _DISCARD_SECONDS * 2**attempt
                self._loop.call_later(delay, self._discard, message, attempt + 1)
        else:
            self._enqueue(message._replace(record=None, payload=Payload(b"", [], bulk=arrays)))

    def _enqueue(self, message: Message) -> None:
        self._queued += 1
        if message.offer is not None:
            self._requested_bytes += _nbytes(message.offer)
        self._arriving.put(message)
        self._watch()

    def _pull(self, offer: Offer) -> list[jax.Array]:
        """The arrays on their way, or none if they cannot be pulled."""
        if offer.window is None or (through := self._connect(offer)).broken:
            return []
        with jax.enable_x64(True):  # or a 64-bit array would be asked for at half its size
            places = zip(offer.arrays, offer.devices or [0] * len(offer.arrays), strict=True)
            shapes = [_struct(*spec, self._shardings[place]) for spec, place in places]
            return through.connection.pull(offer.uuid, shapes)

    def _connect(self, offer: Offer) -> _Connection:
        if (through := self._connections.get(offer.server)) is None:
            assert offer.window is not None
            window = Window(*offer.window)._replace(in_place=is_host(self._devices[0]))
            server = window.start_server(self._devices[0].client, self._host)
            through = _Connection(offer.server, server, server.connect(offer.address))
            self._connections[offer.server] = through
        return through

    def _wait(self) -> None:
        while (message := self._arriving.get()) is not None:
            if message.offer is not None and message.payload is not None:
                self._await_bulk(message.offer, message.payload)
            if self._closed:
                return
            self._on_arrival(message)
            self._arrived += 1
            message = None  # hold nothing while idle

    def _await_bulk(self, offer: Offer, payload: Payload) -> None:
        self._awaited, failed = offer, not payload.bulk
        for array in payload.bulk:
            try:
                array.block_until_ready()
            except Exception as error:  # some devices allocate only when the data comes
                if not is_out_of_memory(error):
                    failed = True
                    break
                payload.error = error.with_traceback(None)
        self._awaited = None
        if not failed:
            self.pulled_bytes += _nbytes(offer)
        elif not self._closed:
            self._loop.call_soon_threadsafe(self._ask_again, offer)
            self._await_resent(offer, payload)
        self._received_bytes += _nbytes(offer)

    def _ask_again(self, offer: Offer) -> None:
        if not self._closed:
            self._break(offer.server)
            self._asked_for = offer.uuid
            self._ask(Resend(offer.uuid))

    def _await_resent(self, offer: Offer, payload: Payload) -> None:
        payload.bulk = []
        if (resent := self._resent.get()) is None:
            return
        try:
            if isinstance(arrays := unpack_tree(resent), str):
                raise RuntimeError(arrays)
            places = zip(arrays, offer.devices or [0] * len(arrays), strict=True)
            payload.bulk = [to_device(array, self._devices[place]) for array, place in places]
            jax.block_until_ready(payload.bulk)
        except Exception as error:
            payload.error = error.with_traceback(None)

    def _break(self, serial: int) -> None:
        """Give up a connection, and fail the pulls on it, which would hold up every program."""
        if (through := self._connections.get(serial)) and not through.broken:
            through.broken, through.canaries = True, []
            self._ask(Broken(serial))
            compat.fail_pending_pulls(through.connection)

    def _watch(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(_TICK, self._check_progress, self._arrived, 1)

    def _check_progress(self, arrived: int, ticks: int) -> None:
        """`ticks` have passed since the count of messages handed on became `arrived`."""
        self._timer = None
        waiting = [each.serial for each in self._connections.values() if self._poll_canaries(each)]
        if not self.busy and not waiting:
            for serial in sorted(self._connections)[:-1]:  # the peer has moved on from these
                self._dispose([self._connections.pop(serial)])
            return
        ticks = ticks if arrived == self._arrived else 0
        waited, pending = ticks * _TICK, self._requested_bytes - self._received_bytes
        if waited > self._patience + pending / _SLOWEST_BYTES_PER_SECOND:
            self._on_fault(
                f"a pull of {pending} bytes from it stalled for {waited:.0f} s; a firewall or a "
                "stray connection may block its transfer server"
            )
            return
        # If the last send of a pull fails, nothing tells. But the next pull fails at once.
        if ticks in (1, 2, 4, 8, 16) or ticks % 20 == 19:
            awaited = self._awaited
            for serial in {*waiting, *([awaited.server] if awaited else [])}:
                self._ask(Stalled(serial))
        self._timer = self._loop.call_later(_TICK, self._check_progress, self._arrived, ticks + 1)

    def _poll_canaries(self, through: _Connection) -> bool:
        """Look at a connection's canaries, and say whether any is still on its way."""
        ready = [each for each in through.canaries if each.is_ready()]  # type: ignore[attr-defined]
        for canary in ready:
            try:
                canary.block_until_ready()
            except Exception:
                self._break(through.serial)
                return False
            through.canaries = [each for each in through.canaries if each is not canary]
        return bool(through.canaries)

    def stop(self) -> None:
        """On the loop: fail the pending pulls, and report nothing more."""
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        self._arriving.put(None)
        self._resent.put(None)
        for through in self._connections.values():
            if (self.busy or through.canaries) and not through.broken:
                compat.fail_pending_pulls(through.connection)

    def dispose(self) -> None:
        """After `stop`, off the loop: free the servers."""
        self._waiter.join()
        self._connections.clear()
