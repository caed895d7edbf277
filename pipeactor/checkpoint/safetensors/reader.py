"""`open_safetensors`: a mapping whose tensors are read only where they are needed."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from pipeactor.checkpoint import arguments
from pipeactor.checkpoint.format import files
from pipeactor.checkpoint.safetensors import layout
from pipeactor.errors import CheckpointError
from pipeactor.ir import stored
from pipeactor.transport.codec.payload import aligned_empty

_ENTRIES_AT_ONCE = 1 << 19

_opened: weakref.WeakSet[Safetensors] = weakref.WeakSet()


def open_safetensors(path: str | os.PathLike[str]) -> Safetensors:
    """A mapping from a tensor's name to its array. Opening it reads only the files' headers.

    >>> weights = open_safetensors("SmolLM2-135M")
    >>> model = Model(predict, init=lambda key: {"table": weights["model.embed_tokens.weight"]})

    In a model's `init`, each stage reads only what makes its own weights, so every stage must find
    the files at this path. Raises `CheckpointError` if a file is missing or damaged.

    Args:
        path: A folder in the Hugging Face layout, a `.safetensors` file, or an index of shards.
    """
    _opened.add(weights := Safetensors(arguments.local_path("path", path)))
    return weights


def reopen(folder: Path) -> None:
    """This process has written into `folder`, so a stage that starts later must read that."""
    for weights in list(_opened):
        with contextlib.suppress(CheckpointError, OSError):  # its next read says what is wrong
            if folder.samefile(weights.path if weights.path.is_dir() else weights.path.parent):
                weights._places = _read_headers(weights.path)


class _File(NamedTuple):
    """A file, and what shows that it is still the one whose header was read."""

    path: Path
    size: int
    host: str
    modified: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> _File:
        return cls(path, status.st_size, os.uname().nodename, status.st_mtime_ns)

    def is_like(self, other: _File) -> bool:
        """Another host may have a copy of its own, made at another time."""
        return self == other if self.host == other.host else self.size == other.size


class _Place(NamedTuple):
    """Where a tensor's bytes are, and what they mean."""

    file: _File
    offset: int
    shape: tuple[int, ...]
    dtype: str


class Safetensors(Mapping[str, jax.Array]):
    """What `open_safetensors` gives. It pickles without the tensors.

    Attributes:
        path: What was opened.
    """

    # Those of a Mapping would read every tensor.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, path: Path) -> None:
        self.path, self._places = path, _read_headers(path)

    @property
    def files(self) -> list[Path]:
        """The files that hold the tensors."""
        return sorted({place.file.path for place in self._places.values()})

    def __getitem__(self, name: str) -> jax.Array:
        place = self._place(name)
        if place.dtype not in layout.DTYPES:
            raise CheckpointError(
                f"{name} in {place.file.path} has the dtype {place.dtype}, which cannot be read"
            )
        return stored.read(_Tensor(self, name, place.shape, layout.DTYPES[place.dtype]))

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"open_safetensors({str(self.path)!r})"

    def _place(self, name: str) -> _Place:
        if name not in self._places:
            near = difflib.get_close_matches(str(name), self._places, 1)
            hint = f"; the nearest name is {near[0]!r}" if near else ""
            raise stored.MissingArrayError(f"{self.path} has no tensor {name!r}{hint}")
        return self._places[name]


@dataclass(frozen=True)
class _Tensor:
    """A `StoredArray`. The library would hold it twice, and has no 8-bit floats for NumPy."""

    weights: Safetensors
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, box: stored.Box) -> np.ndarray:
        """It takes little more memory than its result, which a CPU device need not copy."""
        file, offset, shape, dtype = self.weights._place(self.name)
        result = aligned_empty(tuple(stop - start for start, stop in box), self.dtype)
        rows, (first, _) = np.atleast_1d(result), box[0] if box else (0, 1)
        row_size, inner = math.prod(shape[1:]), [slice(*edges) for edges in box[1:]]
        count = max(1, _ENTRIES_AT_ONCE // max(1, row_size))
        with files.reading(file.path), file.path.open("rb") as opened:
            is_same = file.is_like(_File.of(file.path, os.fstat(opened.fileno())))
            if not is_same or (shape, layout.DTYPES.get(dtype)) != (self.shape, self.dtype):
                raise CheckpointError(f"{file.path} has changed since open_safetensors read it")
            opened.seek(offset + first * row_size * self.dtype.itemsize)
            for start in range(0, len(rows), count):
                block = rows[start : start + count]
                data = opened.read(len(block) * row_size * self.dtype.itemsize)
                block[...] = np.frombuffer(data, self.dtype).reshape(len(block), *shape[1:])[
                    :, *inner
                ]
        return result


def _read_headers(path: Path) -> dict[str, _Place]:
    shards, indexed = layout.find(path)
    headers = {shard: _read_header(shard) for shard in shards}
    places = {name: place for header in headers.values() for name, place in header.items()}
    for name, shard in indexed.items():
        if name not in headers[shard]:
            raise CheckpointError(f"the index says that {name} is in {shard}, which lacks it")
        places[name] = headers[shard][name]
    return dict(sorted(places.items()))


def _read_header(path: Path) -> dict[str, _Place]:
    """The library checks that the tensors fill the rest of the file, with no gap."""
    with files.reading(path), path.open("rb") as opened:
        file, head = _File.of(path, os.fstat(opened.fileno())), opened.read(32)
        if head.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is only a pointer of Git LFS; run git lfs pull")
        offset, places = 8 + int.from_bytes(head[:8], "little"), {}
        try:
            with safe_open(path, "numpy") as tensors:
                for name in tensors.offset_keys():
                    entry = tensors.get_slice(name)
                    shape, dtype = tuple(entry.get_shape()), entry.get_dtype()
                    bits = int(number[0]) if (number := re.search(r"\d+", dtype)) else 8
                    places[name] = _Place(file, offset, shape, dtype)
                    offset += math.prod(shape) * bits // 8
        except SafetensorError as error:
            raise CheckpointError(
                f"{path} is cut short, damaged or of another format: {error}"
            ) from None
    return places
