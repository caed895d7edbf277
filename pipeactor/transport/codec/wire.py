"""A message as ZeroMQ frames: the auth tag and a msgpack header, then the larger inline leaves."""

from __future__ import annotations

import hmac
import threading
from typing import Any, NamedTuple

import msgpack

from pipeactor.protocol.messages import RECORDS
from pipeactor.transport.codec.payload import Payload

MAX_HEADER_BYTES = 16 << 20
_KEPT_BUFFER_BYTES = 1 << 20

_CODES = {record: code for code, record in enumerate(RECORDS)}


class Offer(NamedTuple):
    """Where to pull a message's bulk, and each array's (shape, dtype)."""

    address: str
    uuid: int
    arrays: list[tuple[tuple[int, ...], str]]


class Message(NamedTuple):
    source: int
    generation: int
    record: Any
    payload: Payload | None = None
    offer: Offer | None = None


class MalformedError(Exception):
    pass


class _Scratch(threading.local):
    """Making a packer takes longer than packing a small header."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer()


_scratch = _Scratch()


def encode(message: Message, auth_tag: bytes) -> list[Any]:
    source, generation, record, payload, offer = message
    tree = payload and (payload.skeleton, payload.specs, payload.inline_bytes)
    header = _scratch.packer.pack((_CODES[type(record)], source, generation, record, tree, offer))
    if len(header) > _KEPT_BUFFER_BYTES:
        _scratch.packer = msgpack.Packer()
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the tree's structure needs a header of {len(header)} bytes; the limit is "
            f"{MAX_HEADER_BYTES}. Keep large data in leaves, not in keys or static fields"
        )
    return [auth_tag + header, *payload.frames] if payload else [auth_tag + header]


def decode(header: bytes | memoryview, frames: list[Any], auth_tag: bytes) -> Message:
    """Nothing is unpickled here, and nothing is parsed unless the auth tag is right."""
    if not hmac.compare_digest(header[: len(auth_tag)], auth_tag):
        raise MalformedError("its sender does not know the token")
    if len(header) - len(auth_tag) > MAX_HEADER_BYTES:
        raise MalformedError(f"its header exceeds {MAX_HEADER_BYTES} bytes")
    try:
        body = header[len(auth_tag) :]
        code, source, generation, fields, tree, offer = msgpack.unpackb(body, use_list=False)
        payload = tree and Payload(tree[0], tree[1], frames, [], tree[2])
        return Message(
            source, generation, RECORDS[code]._make(fields), payload, offer and Offer(*offer)
        )
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise MalformedError(f"its header is malformed ({error!r})") from error
