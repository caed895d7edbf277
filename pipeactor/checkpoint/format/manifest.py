"""The file that makes a folder a checkpoint: it names the revision, and all that is in it."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pipeactor.checkpoint.format import digests, locations
from pipeactor.errors import CheckpointError

BY_LAYER, WHOLE_TREE = 1, 2
"""The layouts, and the formats of whole checkpoints: of a list of layers, and of a `Model`."""
TRAINABLE_ONLY = 3
"""The format of a checkpoint in either layout that omits the frozen leaves."""
NAME = "pipeactor.json"
REVISION = re.compile(r"pipeactor-[0-9a-f]{16}")
MODEL_WIDE = "optimizer"
"""The part with the optimizer's leaves that belong to no layer."""
ARRAYS = "arrays"
"""The only part of a `Model`."""


class NewerFormatError(CheckpointError):
    """Not damage: another version could read it."""


class MissingError(CheckpointError):
    """The folder has no manifest, so no save into it has finished."""


class DamagedError(CheckpointError):
    """The manifest could be read, but is not as any save wrote it."""


class Manifest(NamedTuple):
    """What a checkpoint holds.

    Each of `parts` is a folder of arrays in the folder `revision`, described by:

    leaves: The record of each array, by name.
    files: The size and checksum of each file, by its path within the part.
    digests: Of each frozen leaf that is omitted, by name. Older checkpoints have none.
    state, initial_state: For a layer with state, its tree, and the arrays that it began with.
    """

    revision: str
    layers: int
    step: int
    seed: int
    extra: Any
    parts: dict[str, dict[str, Any]]
    layout: int = BY_LAYER
    trainable_only: bool = False

    @property
    def format(self) -> int:
        return TRAINABLE_ONLY if self.trainable_only else self.layout

    @property
    def digests(self) -> dict[tuple[int, str], str]:
        """By layer and name. A `Model` is layer 0."""
        layers = {layer_part(index): index for index in range(self.layers)}
        return {
            (layers.get(where, 0), name): digest
            for where, part in self.parts.items()
            for name, digest in part.get("digests", {}).items()
        }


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
            if merged is not part and "digests" in part:
                merged["digests"] = digests.add_up([merged.get("digests", {}), part["digests"]])
    return parts


def encode(manifest: Manifest) -> bytes:
    fields = manifest._asdict()
    head = {"format": manifest.format, "layout": fields.pop("layout")}
    if not fields.pop("trainable_only"):
        del head["layout"]  # the releases that read formats 1 and 2 take no other field
    head["generation"] = fields.pop("revision")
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
        if version > TRAINABLE_ONLY:
            raise NewerFormatError(
                f"{path} has the newer format {version}, and this version of pipeactor knows only "
                f"formats up to {TRAINABLE_ONLY}; upgrade pipeactor"
            )
        if _with_checksum(data.partition(b"\n")[2]) != data:
            raise ValueError("its checksum does not match; it must not be edited or reformatted")
        del fields["checksum"], fields["format"]
        kind = {"trainable_only": True} if version == TRAINABLE_ONLY else {"layout": version}
        manifest = Manifest(fields.pop("generation"), **fields, **kind)
        if not REVISION.fullmatch(manifest.revision):
            raise ValueError(f"{manifest.revision!r} is not the name of a generation")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    return manifest
