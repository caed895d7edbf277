"""JAX's transfer server, made safe to use with one peer.

The server trusts its caller completely, and most mistakes end in a hang or in wrong bytes. So:
only finished, non-empty, single-device arrays that the sender owns are offered (see `payload`), a
pull's shapes come from those very arrays, each UUID is random and pulled once, nothing is handed
on before it has arrived, and a pull that stalls is reported. No server is reused after a fault.
A lack of memory for a pull is no fault of the peer: the message is handed on with that error.
"""

from __future__ import annotations

import asyncio
import functools
import operator
import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.core import compat
from pipeactor.core.failure import is_out_of_memory
from pipeactor.core.layouts import is_host
from pipeactor.core.trees import nbytes
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.wire import Message, Offer
from pipeactor.transport.sockets.addresses import join_address

_CHUNK_BYTES = 1 << 20
_CHUNKS_AT_ONCE = 4  # each is a buffer that the server keeps
_SLOWEST_BYTES_PER_SECOND = 2 << 20
_TICK = 0.25
_DISCARD_ATTEMPTS = 10  # each after twice as long, so for about four minutes


_dtype_name = functools.lru_cache(maxsize=256)(operator.attrgetter("name"))


@functools.lru_cache(maxsize=256)
def _struct(shape: tuple[int, ...], dtype: str, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)


class PeerTransfers:
    """Offers to one peer and pulls from it. Its own server keeps one peer from stalling others."""

    def __init__(
        self,
        devices: Sequence[Any],
        host: str,
        loop: asyncio.AbstractEventLoop,
        on_arrival: Callable[[Message], None],
        on_fault: Callable[[str], None],
        patience: float,
    ) -> None:
        from jax.experimental import transfer  # only jaxlib's Linux builds have it

        address = join_address(host, 0)  # the default is every interface
        # Raw buffers save a copy, but donating one would corrupt its pull. Only on a CPU can
        # `offer` rule that out.
        self._raw = is_host(devices[0])
        self._server: Any = transfer.start_transfer_server(
            devices[0].client,
            address,
            [address],
            _CHUNKS_AT_ONCE,
            _CHUNK_BYTES,
            use_raw_buffers=self._raw,
        )
        self._address = self._server.address()
        self._places = {device: place for place, device in enumerate(devices)}
        self._shardings = list(map(jax.sharding.make_single_device_sharding, devices))
        self._loop, self._on_arrival, self._on_fault = loop, on_arrival, on_fault
        self._patience = patience
        self._offered: dict[int, list[Any]] = {}
        self._connection: Any = None
        self._arriving: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        # The loop writes the first of each pair, the waiting thread the second.
        self._queued = self._arrived = 0
        self._requested_bytes = self.pulled_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self._waiter = threading.Thread(target=self._wait, name="pipeactor-pull", daemon=True)
        self._waiter.start()

    @property
    def pinned_bytes(self) -> int:
        return sum(array.nbytes for arrays in list(self._offered.values()) for array in arrays)

    @property
    def busy(self) -> bool:
        """Whether a message has yet to be handed on, so that later ones must queue behind it."""
        return self._queued != self._arrived

    def offer(self, arrays: list[jax.Array]) -> Offer:
        uuid = secrets.randbits(63)
        # While NumPy has a view of a buffer, a program that is given it to overwrite takes a copy.
        self._offered[uuid] = list(map(np.asarray, arrays)) if self._raw else arrays
        self._server.await_pull(uuid, arrays)
        specs = [(a.shape, _dtype_name(a.dtype)) for a in arrays]
        if len(self._places) == 1:
            return Offer(self._address, uuid, specs)
        return Offer(self._address, uuid, specs, [self._places[a.devices().pop()] for a in arrays])

    def release(self, uuid: int) -> None:
        self._offered.pop(uuid, None)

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
                self._loop.call_later(_TICK, self._discard, message._replace(payload=None), 1)
                message = message._replace(offer=None)
        self._enqueue(message)

    def _discard(self, message: Message, attempt: int) -> None:
        """Pull what there was no room for, since only that makes the sender's server let go."""
        if self._closed or message.offer is None:
            return
        try:
            arrays = self._pull(message.offer)
        except Exception:
            if attempt < _DISCARD_ATTEMPTS:
                self._loop.call_later(_TICK * 2**attempt, self._discard, message, attempt + 1)
        else:
            self._enqueue(message._replace(record=None, payload=Payload(b"", [], bulk=arrays)))

    def _enqueue(self, message: Message) -> None:
        self._queued += 1
        self._arriving.put(message)
        if self._timer is None:
            self._check_progress(-1, 0.0)

    def _pull(self, offer: Offer) -> list[jax.Array]:
        if self._connection is None:
            self._connection = self._server.connect(offer.address)
        with jax.enable_x64(True):  # or a 64-bit array would be asked for at half its size
            places = zip(offer.arrays, offer.devices or [0] * len(offer.arrays), strict=True)
            shapes = [_struct(*spec, self._shardings[place]) for spec, place in places]
            arrays = self._connection.pull(offer.uuid, shapes)
        self._requested_bytes += sum(map(nbytes, arrays))
        return arrays

    def _wait(self) -> None:
        while (message := self._arriving.get()) is not None:
            try:
                if message.payload is not None:
                    self._await_bulk(message.payload)
            except Exception as error:
                if not self._closed:
                    self._loop.call_soon_threadsafe(self._on_fault, f"a pull failed: {error}")
                return
            self._on_arrival(message)
            self._arrived += 1
            message = None  # hold nothing while idle

    def _await_bulk(self, payload: Payload) -> None:
        for array in payload.bulk:
            try:
                array.block_until_ready()
            except Exception as error:  # some devices allocate only when the data comes
                if not is_out_of_memory(error):
                    raise
                payload.error = error.with_traceback(None)
            self.pulled_bytes += nbytes(array)

    def _check_progress(self, arrived: int, waited: float) -> None:
        self._timer = None
        if not self.busy:
            return
        waited = waited + _TICK if arrived == self._arrived else 0.0
        pending = self._requested_bytes - self.pulled_bytes
        if waited > self._patience + pending / _SLOWEST_BYTES_PER_SECOND:
            self._on_fault(
                f"a pull of {pending} bytes from it stalled for {waited:.0f} s; a firewall or a "
                "stray connection may block its transfer server"
            )
            return
        self._timer = self._loop.call_later(_TICK, self._check_progress, self._arrived, waited)

    def stop(self) -> None:
        """On the loop: fail the pending pulls, and report nothing more."""
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        self._arriving.put(None)
        if self.busy and self._connection is not None:
            compat.fail_pending_pulls(self._connection)

    def dispose(self) -> None:
        """After `stop`, off the loop: free the server and with it what nobody pulled."""
        self._waiter.join()
        self._connection = self._server = None
        self._offered.clear()
