"""The file that makes a folder a checkpoint: it names the revision, and all that is in it."""

from __future__ import annotations

import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from pipeactor.errors import CheckpointError

FORMAT = 1
NAME = "pipeactor.json"
REVISION = re.compile(r"pipeactor-[0-9a-f]{16}")
_KEYS = {"revision": "generation"}
MODEL_WIDE = "optimizer"
"""The part with the optimizer's leaves that belong to no layer."""


class NewerFormatError(CheckpointError):
    """Not damage: another version could read it."""


class Manifest(NamedTuple):
    """What a checkpoint holds.

    Each of `parts` is one Orbax checkpoint in the folder `revision`, described by:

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


def layer_part(index: int) -> str:
    return f"layer-{index}"


def encode(manifest: Manifest) -> bytes:
    fields = {_KEYS.get(name, name): value for name, value in manifest._asdict().items()}
    body = json.dumps({"format": FORMAT, **fields}, indent=1).removeprefix("{\n")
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
        version = fields.pop("format")
        if version > FORMAT:
            raise NewerFormatError(
                f"{path} has the newer format {version}, and this version of pipeactor knows only "
                f"format {FORMAT}; upgrade pipeactor"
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
