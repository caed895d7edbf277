"""Folders on a file system and in an object store, behind the few operations that both have.

A URL becomes an `etils.epath.Path`, as in Orbax. Every failure is an `OSError`, and only a
`FileNotFoundError` means that something is absent: a store that does not answer is not empty.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

URL = re.compile(r"(\w+)://")
_CLUTTER = re.compile(r"\.DS_Store|\._.*|\.directory|\.nfs\w+|Thumbs\.db|desktop\.ini", re.I)
_PARALLEL_REQUESTS = 8


def locate(folder: str) -> Path:
    """`pathlib` would make `gs:/` of `gs://`, and `epath` a bucket of the local folder `/gs`."""
    if not URL.match(folder):
        return Path(folder).resolve()
    from etils import epath  # only a program that uses an object store need wait for it

    return cast(Path, epath.Path(folder))


def is_remote(path: Any) -> bool:
    return not isinstance(path, Path)


def is_link(path: Path) -> bool:
    return not is_remote(path) and path.is_symlink()


def reason(error: OSError) -> str:
    return error.strerror or str(error)


@contextlib.contextmanager
def accessing(path: Path) -> Iterator[None]:
    """Makes a store's client forget its listings, and gives its errors the usual classes."""
    if not is_remote(path):
        yield
        return
    from etils.epath import backend

    try:
        # fsspec keeps listings for ever, although other ranks change the folder.
        with contextlib.suppress(ImportError):  # then epath uses TensorFlow, or says so itself
            backend.fsspec_backend.fs(path).invalidate_cache()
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
        return sorted("/".join(path.parts[len(folder.parts) :]) for path in _files(folder))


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
    """Whether it was there."""
    try:
        with accessing(file):
            file.unlink()
    except FileNotFoundError:
        return False
    return True


def remove_tree(folder: Path) -> None:
    """All that `within` lists, and the folders that are then empty."""
    paths = [folder / name for name in within(folder)]
    if is_remote(folder):
        in_parallel(remove, paths)
        return
    for path in paths:
        remove(path)
    for parent, _, _ in os.walk(folder, topdown=False):
        remove_if_empty(Path(parent))


def remove_if_empty(folder: Path) -> None:
    if not is_remote(folder):  # there, a folder ends with its last file
        with contextlib.suppress(OSError):
            folder.rmdir()


def in_parallel(request: Callable[[Any], Any], items: Iterable[Any]) -> None:
    """A store takes long to answer each request, but answers many at once."""
    with ThreadPoolExecutor(_PARALLEL_REQUESTS, "pipeactor-store") as pool:
        list(pool.map(request, items))


def _children(folder: Path) -> list[Path]:
    # A store lists a folder in itself, if someone has made an empty object of its name.
    return sorted(p for p in folder.iterdir() if p != folder and not _CLUTTER.fullmatch(p.name))


def _files(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(FileNotFoundError):
        for child in _children(folder):
            yield from _files(child) if child.is_dir() and not is_link(child) else [child]
