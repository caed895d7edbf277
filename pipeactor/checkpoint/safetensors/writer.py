"""Writes tensors into safetensors files a few rows at a time, and then replaces the old files.

The library writes only files whose tensors are all in memory, so the header is made here.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeactor.checkpoint.format import files
from pipeactor.checkpoint.safetensors import layout, reader
from pipeactor.core import trees
from pipeactor.errors import CheckpointError

_CODES = {dtype: code for code, dtype in layout.DTYPES.items()}
_METADATA = "__metadata__"


class SafetensorsWriter:
    """Call `begin`, `write` for all rows of all tensors in any order, `publish`, and `close`.

    Until `publish`, the files are in a hidden folder. Whenever the process ends, a reader finds
    either the earlier tensors or the new ones.

    Args:
        path: A folder, or one `.safetensors` file.
        types: The shape and dtype of each tensor.
        shard_bytes: The most that a folder's file holds, unless one tensor is larger.
    """

    def __init__(self, path: Path, types: Mapping[str, Any], shard_bytes: int) -> None:
        for name, each in types.items():
            if name == _METADATA:
                raise ValueError(f"safetensors keeps the name {_METADATA} for itself")
            if each.dtype not in _CODES:
                raise TypeError(f"{name} has the dtype {each.dtype}, which safetensors lacks")
        self._is_file = path.suffix == layout.SUFFIX and not path.is_dir()
        self._target = path if self._is_file else path / layout.SINGLE
        self._folder = self._target.parent
        self._staging = self._folder / f".{self._target.name}.partial"
        self._types = types
        self._shards = _divide(types, math.inf if self._is_file else shard_bytes)
        self._places: dict[str, tuple[Path, int]] = {}
        self._cleanup = contextlib.ExitStack()

    def begin(self) -> None:
        with files.writing(self._folder):
            self._staging.mkdir(parents=True, exist_ok=True)
            self._lock()
            self._cleanup.callback(shutil.rmtree, self._staging, ignore_errors=True)
            for leftover in self._staging.iterdir():  # of a process that was killed
                leftover.unlink()
            for number, names in enumerate(self._shards):
                header, starts = _header({name: self._types[name] for name in names})
                (path := self._staged(number)).write_bytes(header)
                self._places |= {name: (path, len(header) + starts[name]) for name in names}

    def _lock(self) -> None:
        self._cleanup.callback(os.close, descriptor := os.open(self._staging, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another export is writing {self._target}") from None
        except OSError:  # some file systems have no locks
            pass

    def write(self, name: str, first_row: int, rows: np.ndarray) -> None:
        path, start = self._places[name]
        with files.writing(self._folder), path.open("r+b") as file:
            file.seek(start + first_row * math.prod(rows.shape[1:]) * rows.itemsize)
            file.write(trees.raw_bytes(rows).data)

    def publish(self) -> None:
        with files.writing(self._folder):
            for number in range(len(self._shards)):
                files.sync(self._staged(number))
            earlier = [] if self._is_file else self._indexed()
            if len(self._shards) > 1:
                self._publish_shards()
            else:  # readers prefer this file to an index
                self._staged(0).replace(self._target)
            files.sync(self._folder)
        if not self._is_file:
            with contextlib.suppress(OSError):
                self._remove_stale(earlier)
        reader.reopen(self._folder)

    def close(self) -> None:
        self._cleanup.close()

    def _staged(self, number: int) -> Path:
        return self._staging / str(number)

    def _publish_shards(self) -> None:
        """The earlier shards may have the usual names, so the new ones first get others."""
        count, folder = len(self._shards), self._folder
        interim = layout.shard_names(count, f"-{secrets.token_hex(4)}")
        for number, name in enumerate(interim):
            self._staged(number).replace(folder / name)
        self._write_index(interim)
        self._target.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # without hard links, they keep those names
            for name, usual in zip(interim, layout.shard_names(count), strict=True):
                (folder / usual).unlink(missing_ok=True)
                (folder / usual).hardlink_to(folder / name)
            self._write_index(layout.shard_names(count))

    def _write_index(self, file_names: list[str]) -> None:
        pairs = zip(file_names, self._shards, strict=True)
        index = {
            "metadata": {"total_size": sum(map(trees.nbytes, self._types.values()))},
            "weight_map": {name: file for file, names in pairs for name in names},
        }
        (path := self._staging / layout.INDEX).write_text(json.dumps(index, indent=2) + "\n")
        files.sync(path)
        files.sync(self._folder)
        path.replace(self._folder / layout.INDEX)
        files.sync(self._folder)

    def _indexed(self) -> list[str]:
        """The files that the folder's index names now."""
        try:
            return list(layout.read_index(self._folder / layout.INDEX).values())
        except CheckpointError:
            return []

    def _remove_stale(self, earlier: Iterable[str]) -> None:
        if len(self._shards) == 1:
            (self._folder / layout.INDEX).unlink(missing_ok=True)
            kept = {layout.SINGLE}
        else:
            kept = set(layout.read_index(self._folder / layout.INDEX).values())
        replaced = {name for name in earlier if name.endswith(layout.SUFFIX)}
        for path in list(self._folder.iterdir()):
            if path.name not in kept and (
                path.name in replaced or layout.SHARD.fullmatch(path.name)
            ):
                path.unlink()


def _divide(types: Mapping[str, Any], limit: float) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    size = 0
    for name, each in types.items():
        if shards[-1] and size + trees.nbytes(each) > limit:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += trees.nbytes(each)
    return shards


def _header(types: Mapping[str, Any]) -> tuple[bytes, dict[str, int]]:
    """A file's header, and where each tensor starts after it. The widest come first, to align."""
    entries: dict[str, Any] = {_METADATA: {"format": "pt"}}  # transformers asks for that
    starts, end = {}, 0
    for name, each in sorted(types.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + trees.nbytes(each)
        offsets = starts[name], end
        entries[name] = {"dtype": _CODES[each.dtype], "shape": each.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, starts
