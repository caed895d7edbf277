"""Getting files onto a disk or into a store, and proving later that they are unchanged.

Orbax and TensorStore only ever see local files: those of an object store pass through a
temporary folder, a layer or a leaf at a time.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeactor.checkpoint.format import locations
from pipeactor.errors import CheckpointError

_BLOCK_BYTES = 1 << 20


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # Orbax and TensorStore wrap a full disk in several classes
        raise CheckpointError(f"cannot write {path}: {error}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {locations.reason(error)}") from None


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """The local folder that stands for `folder`. On a file system, that is `folder` itself."""
    if not locations.is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="pipeactor-staging-") as temporary:
        yield Path(temporary, folder.name)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def seal(folder: Path, local: Path, names: Sequence[str]) -> dict[str, list[Any]]:
    """Make these files of `local` durable in `folder`. Gives each one's size and checksum."""
    if locations.is_remote(folder):
        with locations.accessing(folder):
            locations.in_parallel(lambda name: _copy(local / name, folder / name), names)
    else:
        parents = dict.fromkeys(str(parent) for name in names for parent in Path(name).parents)
        for name in (*names, *parents):
            sync(folder / name)
    return {name: _measure(local / name) for name in names}


def fetch(folder: Path, local: Path, sealed: Mapping[str, Sequence[Any]]) -> None:
    """Have these files of `folder` in `local`, and check that they are as they were sealed."""

    def fetch_one(name: str) -> None:
        path, (size, checksum) = folder / name, sealed[name]
        if name.startswith("/") or ".." in name.split("/"):
            raise CheckpointError(f"the manifest names {name}, which is outside {folder}")
        with reading(path), locations.accessing(path):
            if locations.is_remote(folder):
                (local / name).parent.mkdir(parents=True, exist_ok=True)
                _copy(path, local / name)
            actual_size, actual_checksum = _measure(local / name)
        if actual_size != size:
            raise CheckpointError(f"{path} is damaged: it has {actual_size} bytes, not {size}")
        if actual_checksum != checksum:
            raise CheckpointError(f"{path} is damaged: its checksum does not match")

    if locations.is_remote(folder):
        locations.in_parallel(fetch_one, sealed)
    else:
        for name in sealed:
            fetch_one(name)


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 32 * _BLOCK_BYTES)


def _measure(path: Path) -> list[Any]:
    size = checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, f"{checksum:08x}"]
