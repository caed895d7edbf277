"""A message as ZeroMQ frames: the badge and a msgpack header, then the larger inline leaves."""

from __future__ import annotations

import hmac
import threading
from typing import Any, NamedTuple

import msgpack

from pipeactor.comm.messages import RECORDS
from pipeactor.comm.parcel import Parcel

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
    epoch: int
    record: Any
    parcel: Parcel | None = None
    offer: Offer | None = None


class MalformedError(Exception):
    pass


class _Scratch(threading.local):
    """Making a packer takes longer than packing a small header."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer()


_scratch = _Scratch()


def encode(message: Message, badge: bytes) -> list[Any]:
    source, epoch, record, parcel, offer = message
    tree = parcel and (parcel.skeleton, parcel.specs, parcel.inline_bytes)
    header = _scratch.packer.pack((_CODES[type(record)], source, epoch, record, tree, offer))
    if len(header) > _KEPT_BUFFER_BYTES:
        _scratch.packer = msgpack.Packer()
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the tree's structure needs a header of {len(header)} bytes; the limit is "
            f"{MAX_HEADER_BYTES}. Keep large data in leaves, not in keys or static fields"
        )
    return [badge + header, *parcel.frames] if parcel else [badge + header]


def decode(header: bytes | memoryview, frames: list[Any], badge: bytes) -> Message:
    """Nothing is unpickled here, and nothing is parsed unless the badge is right."""
    if not hmac.compare_digest(header[: len(badge)], badge):
        raise MalformedError("its sender does not know the token")
    if len(header) - len(badge) > MAX_HEADER_BYTES:
        raise MalformedError(f"its header exceeds {MAX_HEADER_BYTES} bytes")
    try:
        body = header[len(badge) :]
        code, source, epoch, fields, tree, offer = msgpack.unpackb(body, use_list=False)
        parcel = tree and Parcel(tree[0], tree[1], frames, [], tree[2])
        return Message(source, epoch, RECORDS[code]._make(fields), parcel, offer and Offer(*offer))
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise MalformedError(f"its header is malformed ({error!r})") from error
