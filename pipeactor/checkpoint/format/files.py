"""Writing files durably, to a disk or an object store, and checking them against checksums.

TensorStore and Orbax only ever read local files: those of an object store are first downloaded into
a temporary folder.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pipeactor.checkpoint.format import locations
from pipeactor.core import trees
from pipeactor.errors import CheckpointError

T = TypeVar("T")

_BLOCK_BYTES = 1 << 20
_BATCH_BYTES = 1 << 25


def batches(items: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Group small arrays, whose files are then handled at once, with a bound on their memory.

    Each list is emptied before the next is filled.
    """
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + nbytes(item)) >= _BATCH_BYTES:
            yield batch
            batch.clear()
            size = 0
    if batch:
        yield batch


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # a store's client has errors of its own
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


def write(folder: Path, contents: Mapping[str, np.ndarray]) -> dict[str, list[Any]]:
    """Make a durable file of each array's bytes. Gives each file's size and checksum."""
    is_local = not locations.is_remote(folder)

    def write_one(name: str) -> list[Any]:
        path, data = folder / name, trees.raw_bytes(contents[name]).data
        with writing(path), locations.accessing(path):
            if is_local:
                path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return [len(data), f"{zlib.crc32(data):08x}"]

    written = dict(zip(contents, locations.in_parallel(write_one, contents), strict=True))
    if is_local:  # only now, so that the file system can commit many files at once
        with writing(folder):
            parents = {folder / parent for name in contents for parent in Path(name).parents}
            locations.in_parallel(sync, [*(folder / name for name in contents), *parents])
    return written


def fetch(folder: Path, local: Path, written: Mapping[str, Sequence[Any]]) -> None:
    """Have these files of `folder` in `local`, and check that they are as `write` left them."""

    def fetch_one(name: str) -> None:
        path, (size, checksum) = folder / name, written[name]
        if name.startswith("/") or ".." in name.split("/"):
            raise CheckpointError(f"the manifest names {name}, which is outside {folder}")
        with reading(path), locations.accessing(path):
            if locations.is_remote(folder):
                (local / name).parent.mkdir(parents=True, exist_ok=True)
                with path.open("rb") as source, (local / name).open("wb") as target:
                    shutil.copyfileobj(source, target, 32 * _BLOCK_BYTES)
            actual_size, actual_checksum = _measure(local / name)
        if actual_size != size:
            raise CheckpointError(f"{path} is damaged: it has {actual_size} bytes, not {size}")
        if actual_checksum != checksum:
            raise CheckpointError(f"{path} is damaged: its checksum does not match")

    if locations.is_remote(folder):
        locations.in_parallel(fetch_one, written)
    else:
        for name in written:
            fetch_one(name)


def _measure(path: Path) -> list[Any]:
    size = checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, f"{checksum:08x}"]
