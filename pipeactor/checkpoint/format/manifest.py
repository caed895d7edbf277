"""`pipeactor.json`, which makes a folder a checkpoint: it lists all its leaves and files."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pipeactor.checkpoint.format import digests, locations
from pipeactor.errors import CheckpointError

FORMAT = 4
"""The format that is written. docs/checkpoints.md describes it and the earlier ones."""
NAME = "pipeactor.json"
REVISION = re.compile(r"pipeactor-[0-9a-f]{16}")
ARRAYS = "arrays"
"""The part with the Zarr arrays. It is the only one, unless an earlier release saved a list."""


class NewerFormatError(CheckpointError):
    """The manifest is not damaged, but only a later release can read it."""


class MissingError(CheckpointError):
    """The folder has no manifest, so no save into it has finished."""


class DamagedError(CheckpointError):
    """The manifest could be read, but is not as any save wrote it."""


class Manifest(NamedTuple):
    """What a checkpoint holds.

    Attributes:
        revision: The name of the folder with the data.
        layers: How many the list had. A `Model` counts as one.
        parts: By subfolder, the record of each of its `leaves`, the size and checksum of each of
            its `files`, and the other fields that `CheckpointReader` presents.
        is_list: Whether it is of a list of layers, and not of a `Model`.
    """

    revision: str
    layers: int
    step: int
    seed: int
    extra: Any
    parts: dict[str, dict[str, Any]]
    is_list: bool = False
    trainable_only: bool = False


def merge(sections: Iterable[Mapping[str, Mapping[Any, Any]]]) -> dict[str, Any]:
    """One part, from what each writer says of its own leaves and slices."""
    part: dict[str, Any] = {"leaves": {}, "files": {}}
    for section in sections:
        for field, entries in section.items():
            if field == "digests":
                part[field] = digests.add_up([part.get(field, {}), entries])
            else:
                part.setdefault(field, {}).update(entries)
    return part


def encode(manifest: Manifest) -> bytes:
    fields = manifest._asdict()
    head = {"format": FORMAT, "generation": fields.pop("revision")}
    body = json.dumps(head | fields, indent=1).removeprefix("{\n")
    return _with_checksum(f"{body}\n".encode())


def _with_checksum(body: bytes) -> bytes:
    """The first line covers every byte of the others."""
    return b'{"checksum": "%08x",\n' % zlib.crc32(body) + body


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        data = locations.read(path).replace(b"\r\n", b"\n")  # as Git on Windows leaves it
    except OSError as error:
        # A file of the user's may have the name of a step.
        absent = isinstance(error, (FileNotFoundError, NotADirectoryError))
        message = f"no checkpoint can be read: {path}: {locations.reason(error)}"
        raise (MissingError if absent else CheckpointError)(message) from None
    try:
        fields = json.loads(data)
        version = fields["format"]
        if version > FORMAT:
            raise NewerFormatError(
                f"{path} has the newer format {version}, and this version of pipeactor knows only "
                f"formats up to {FORMAT}; upgrade pipeactor"
            )
        if _with_checksum(data.partition(b"\n")[2]) != data:
            raise ValueError("its checksum does not match; it must not be edited or reformatted")
        del fields["checksum"], fields["format"]
        if version < FORMAT:  # 1 is a list, 2 a `Model`, and 3 has one of these as its layout
            fields["is_list"] = fields.pop("layout", version) == 1
            fields["trainable_only"] = version == 3
        manifest = Manifest(fields.pop("generation"), **fields)
        if not REVISION.fullmatch(manifest.revision):
            raise ValueError(f"{manifest.revision!r} is not the name of a generation")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    return manifest
