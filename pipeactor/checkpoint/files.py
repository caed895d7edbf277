"""Getting files onto the disk, and proving later that they are unchanged."""

from __future__ import annotations

import contextlib
import errno
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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


def within(folder: Path) -> list[str]:
    """The relative paths of all files below a folder."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def seal(folder: Path) -> dict[str, list[Any]]:
    """Make a folder durable. Gives each file's size and checksum."""
    for parent, _, names in os.walk(folder):
        for name in (*names, "."):
            sync(Path(parent, name))
    return {name: _measure(folder / name) for name in within(folder)}


def seal_files(folder: Path, names: Sequence[str]) -> dict[str, list[Any]]:
    """`seal`, for some files of a folder that other processes write into as well."""
    paths = [folder / name for name in names]
    for path in dict.fromkeys([*paths, *(path.parent for path in paths), folder]):
        sync(path)
    return {name: _measure(folder / name) for name in names}


def verify(folder: Path, sealed: Mapping[str, Sequence[Any]]) -> None:
    for name, (size, checksum) in sealed.items():
        path = folder / name
        try:
            actual_size, actual_checksum = _measure(path)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        if actual_size != size:
            raise CheckpointError(f"{path} is damaged: it has {actual_size} bytes, not {size}")
        if actual_checksum != checksum:
            raise CheckpointError(f"{path} is damaged: its checksum does not match")


def _measure(path: Path) -> list[Any]:
    size = checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, f"{checksum:08x}"]
