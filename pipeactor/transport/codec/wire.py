"""A message as ZeroMQ frames: the auth tag and a msgpack header, then the larger inline leaves."""

from __future__ import annotations

import hmac
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack

from pipeactor.transport import records
from pipeactor.transport.codec.payload import MAX_STRUCTURE_BYTES, Payload

MAX_HEADER_BYTES = MAX_STRUCTURE_BYTES + (8 << 20)
_KEPT_BUFFER_BYTES = 1 << 20


class Offer(NamedTuple):
    """Where to pull a message's bulk, and each array's (shape, dtype).

    `devices` gives each array's place among the rank's devices, if it has several. `window` has the
    server's sizes, which the receiver's must match. Without one, the arrays must be asked for.
    `server` is larger for each new server of the sender's, whose port may have been used before.
    """

    address: str
    uuid: int
    arrays: list[tuple[tuple[int, ...], str]]
    devices: Sequence[int] = ()
    window: tuple[int, int, int, bool] | None = None
    server: int = 0


class Message(NamedTuple):
    """A record, with its sender and the pytree that comes with it."""

    source: int
    generation: int
    record: Any
    payload: Payload | None = None
    offer: Offer | None = None


class MalformedError(Exception):
    """A message is unauthenticated, too large or unreadable."""

    pass


class _Scratch(threading.local):
    """Making a packer takes longer than packing a small header."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer()


class Codec:
    """Encodes messages whose records are of the classes `own`, or the transport's."""

    def __init__(self, own: Sequence[type[Any]], auth_tag: bytes) -> None:
        self._classes, self._auth_tag = (*own, *records.RECORDS), auth_tag
        self._codes = {cls: code for code, cls in enumerate(self._classes)}
        self._scratch = _Scratch()

    def encode(self, message: Message) -> list[Any]:
        source, generation, record, payload, offer = message
        tree = payload and (payload.skeleton, payload.specs, payload.inline_bytes)
        fields = (self._codes[type(record)], source, generation, record, tree, offer)
        header = self._auth_tag + self._scratch.packer.pack(fields)
        if len(header) > _KEPT_BUFFER_BYTES:
            self._scratch.packer = msgpack.Packer()
        return [header, *payload.frames] if payload else [header]

    def decode(self, header: bytes | memoryview, frames: list[Any]) -> Message:
        """Nothing is unpickled here, and nothing is parsed unless the auth tag is right."""
        size = len(self._auth_tag)
        if not hmac.compare_digest(header[:size], self._auth_tag):
            raise MalformedError("its sender does not know the token")
        if len(header) - size > MAX_HEADER_BYTES:
            raise MalformedError(f"its header exceeds {MAX_HEADER_BYTES} bytes")
        try:
            fields = msgpack.unpackb(header[size:], use_list=False)
            code, source, generation, record, tree, offer = fields
            payload = tree and Payload(tree[0], tree[1], frames, [], tree[2])
            record = self._classes[code]._make(record)
            return Message(source, generation, record, payload, offer and Offer(*offer))
        except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
            raise MalformedError(f"its header is malformed ({error!r})") from error
