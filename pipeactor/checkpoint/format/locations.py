"""Folders on a file system and in an object store, behind the few operations that both have.

A URL becomes a `StorePath`. Every failure is an `OSError`, and only a
`FileNotFoundError` means that something is absent: a store that does not answer is not empty.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from pipeactor.checkpoint.format.stores import StorePath

URL = re.compile(r"(\w+)://")
_CLUTTER = re.compile(r"\.DS_Store|\._.*|\.directory|\.nfs\w+|Thumbs\.db|desktop\.ini", re.I)
_PARALLEL_REQUESTS = 8


def locate(folder: str) -> Path:
    if url := URL.match(folder):
        return cast(Path, StorePath(url[1], folder[url.end() :].rstrip("/")))
    return Path(folder).resolve()


def is_remote(path: Any) -> bool:
    return isinstance(path, StorePath)


def is_link(path: Path) -> bool:
    return not is_remote(path) and path.is_symlink()


def reason(error: OSError) -> str:
    return error.strerror or str(error)


@contextlib.contextmanager
def accessing(path: Path) -> Iterator[None]:
    """Makes a store's client forget its listings, and gives its errors the usual classes."""
    if not isinstance(path, StorePath):
        yield
        return
    try:
        # fsspec keeps listings for ever, although other ranks change the folder.
        path.client.invalidate_cache()
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from None
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


def names(folder: Path) -> list[str]:
    """What a folder holds, if it exists, but for what file managers and NFS leave everywhere."""
    try:
        with accessing(folder):
            return [child.name for child in _children(folder)]
    except FileNotFoundError:
        return []


def within(folder: Path) -> list[str]:
    """The relative paths of all files below a folder, again without such clutter."""
    with accessing(folder):
        if isinstance(folder, StorePath):
            paths = folder.below("file")
            return sorted(p for p in paths if not any(map(_CLUTTER.fullmatch, p.split("/"))))
        return sorted(path.relative_to(folder).as_posix() for path in _files(folder))


def is_leftover_folder(path: Path) -> bool:
    """Whether it is only the folders that a store has kept after their files were deleted."""
    if not is_remote(path):
        return False
    with contextlib.suppress(FileNotFoundError), accessing(path):
        return path.is_dir() and not any(_files(path))
    return True


def exists(file: Path) -> bool:
    try:
        with accessing(file):
            file.stat()
    except FileNotFoundError:
        return False
    return True


def read(file: Path) -> bytes:
    with accessing(file):
        return file.read_bytes()


def remove(file: Path) -> bool:
    """Delete a file, and say whether it was there."""
    try:
        with accessing(file):
            file.unlink()
    except FileNotFoundError:
        return False
    return True


def remove_tree(folder: Path) -> None:
    """Delete all that `within` lists, and the folders that are then empty."""
    in_parallel(remove, [folder / name for name in within(folder)])
    if isinstance(folder, StorePath):
        with accessing(folder):
            left = folder.below("directory")  # none, unless the namespace is hierarchical
    else:
        left = [Path(path).relative_to(folder).as_posix() for path, _, _ in os.walk(folder)][1:]
    for depth in sorted({name.count("/") for name in left}, reverse=True):
        in_parallel(remove_if_empty, [folder / n for n in left if n.count("/") == depth])
    remove_if_empty(folder)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError), accessing(folder):
        if not is_remote(folder) or (folder.is_dir() and not _children(folder)):
            folder.rmdir()


def in_parallel(request: Callable[[Any], Any], items: Collection[Any]) -> list[Any]:
    """A store or a disk takes long to answer each request, but answers many at once.

    A request must be safe to repeat.
    """
    with ThreadPoolExecutor(_PARALLEL_REQUESTS, "pipeactor-store") as pool:
        try:
            results = pool.map(request, items)
        except RuntimeError:  # the interpreter is exiting, and starts no thread
            pool.shutdown()
            results = map(request, items)
        return list(results)


def _children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))


def _files(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(FileNotFoundError):
        for child in _children(folder):
            yield from _files(child) if child.is_dir() and not is_link(child) else [child]
