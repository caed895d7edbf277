"""The file that makes a folder a checkpoint: it names the revision, and all that is in it."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pipeactor.errors import CheckpointError

BY_LAYER, WHOLE_TREE = 1, 2
"""The formats: that of a list of layers, and that of a `Model`."""
NAME = "pipeactor.json"
REVISION = re.compile(r"pipeactor-[0-9a-f]{16}")
_KEYS = {"revision": "generation"}
MODEL_WIDE = "optimizer"
"""The part with the optimizer's leaves that belong to no layer."""
ARRAYS = "arrays"
"""The only part of format 2."""


class NewerFormatError(CheckpointError):
    """Not damage: another version could read it."""


class Manifest(NamedTuple):
    """What a checkpoint holds.

    Each of `parts` is a folder of arrays in the folder `revision`, described by:

    leaves: The record of each array, by name.
    files: The size and checksum of each file, by its path within the part.
    state, initial_state: For a layer with state, its tree, and the arrays that it began with.
    """

    revision: str
    layers: int
    step: int
    seed: int
    extra: Any
    parts: dict[str, dict[str, Any]]
    format: int = BY_LAYER


def layer_part(index: int) -> str:
    return f"layer-{index}"


def merge(shares: Iterable[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """The parts, from what each stage wrote of them."""
    parts: dict[str, dict[str, Any]] = {}
    for share in shares:
        for name, part in share.items():
            merged = parts.setdefault(name, part)
            merged["leaves"] |= part["leaves"]
            merged["files"] |= part["files"]
    return parts


def encode(manifest: Manifest) -> bytes:
    fields = {_KEYS.get(name, name): value for name, value in manifest._asdict().items()}
    body = json.dumps({"format": manifest.format, **fields}, indent=1).removeprefix("{\n")
    return _with_checksum(f"{body}\n".encode())


def _with_checksum(body: bytes) -> bytes:
    """The first line covers every byte of the others."""
    return b'{"checksum": "%08x",\n' % zlib.crc32(body) + body


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"no checkpoint can be read: {path}: {error.strerror}") from None
    try:
        fields = json.loads(data)
        version = fields["format"]
        if version > WHOLE_TREE:
            raise NewerFormatError(
                f"{path} has the newer format {version}, and this version of pipeactor knows only "
                f"formats up to {WHOLE_TREE}; upgrade pipeactor"
            )
        if _with_checksum(data.partition(b"\n")[2]) != data:
            raise ValueError("its checksum does not match")
        del fields["checksum"]
        manifest = Manifest(fields.pop(_KEYS["revision"]), **fields)
        if not REVISION.fullmatch(manifest.revision):
            raise ValueError(f"{manifest.revision!r} is not the name of a generation")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    return manifest
