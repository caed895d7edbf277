"""A leaf as one Zarr array, of which each process writes or reads only a range.

No file holds entries of two slices, so the writers need not know of each other. A file is just a
block's bytes, which is several times as quick to write for a small leaf as going through
TensorStore. TensorStore reads them, and the sharded files that earlier releases had it write.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.checkpoint.format import files, locations
from pipeactor.checkpoint.format.records import Record, record
from pipeactor.core import trees
from pipeactor.errors import CheckpointError

LARGEST_FILE = 1 << 25
"""In bytes. It bounds what a reader under another cut reads beyond its own range."""

_METADATA = "zarr.json"
_ZARR_TYPES = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex(64|128)")

Box = tuple[range, ...]


class LeafRange(NamedTuple):
    """The range from `start` to `stop` of an axis, which all its holders divide at `bounds`."""

    axis: int
    start: int
    stop: int
    bounds: Sequence[int]

    def take(self, whole: Any) -> Any:
        return whole[(*[slice(None)] * self.axis, slice(self.start, self.stop))]


class NamedArray(NamedTuple):
    """The leaf `name`, or that `span` of it."""

    name: str
    array: Any
    span: LeafRange | None = None


def write(folder: Path, arrays: Iterable[NamedArray]) -> dict[str, Any]:
    """Store them all. Gives the manifest's `leaves` and `files` for them."""
    leaves: dict[str, Record] = {}
    contents: dict[str, np.ndarray] = {}
    for name, array, span in arrays:
        leaf, data = _to_zarr_type(array)
        leaves[name], shape = leaf, list(data.shape)
        if span:
            shape[span.axis] = leaf["shape"][span.axis] = span.bounds[-1]
        if data.size:
            leaf["folder"] = _folder_name(name)
            contents |= {f"{leaf['folder']}/{file}": x for file, x in _files(data, shape, span)}
    return {"leaves": leaves, "files": files.write(folder, contents)}


def _files(
    data: np.ndarray, shape: list[int], span: LeafRange | None
) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the contents of each file of `data`, which is that `span` of a leaf."""
    block = _block_shape(shape, data.itemsize, span)
    if not (span and span.start):
        yield _METADATA, np.frombuffer(_metadata(shape, block, data.dtype).encode(), np.uint8)
    for file, _, here in _blocks(_box(shape, span), block):
        entries = data[(*here, ...)]
        # Zarr stores a block that reaches beyond the array's end in full.
        padding = [(0, full - size) for full, size in zip(block, entries.shape, strict=True)]
        yield file, entries if list(entries.shape) == block else np.pad(entries, padding)


def _metadata(shape: list[int], block: list[int], dtype: np.dtype) -> str:
    fields = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name,
        "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": block}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": sys.byteorder}}],
    }
    return json.dumps(fields)


def read(
    folder: Path, written: Mapping[str, Any], leaves: Sequence[tuple[Record, LeafRange | None]]
) -> list[Any]:
    """NumPy arrays, or PRNG keys. Only the files that overlap each range are read, and checked."""
    found = locations.in_parallel(lambda wanted: _read(folder, written, *wanted), leaves)
    return [_from_zarr_type(leaf, data) for (leaf, _), data in zip(leaves, found, strict=True)]


def _read(
    folder: Path, written: Mapping[str, Any], leaf: Record, span: LeafRange | None
) -> np.ndarray:
    extra = [leaf[key] for key in ("words", "bytes") if key in leaf]
    box = _box([*leaf["shape"], *extra], span)
    dtype = "uint32" if "words" in leaf else "uint8" if "bytes" in leaf else leaf["dtype"]
    data = np.empty([len(indices) for indices in box], jnp.dtype(dtype))

    def fetch(local: Path, wanted: Sequence[str]) -> None:
        names = [f"{leaf['folder']}/{file}" for file in wanted]
        if unlisted := [name for name in names if name not in written]:
            raise CheckpointError(f"{folder / unlisted[0]} is not in the manifest")
        files.fetch(folder, local, {name: written[name] for name in names})

    try:
        if data.size:
            with files.staging(folder) as local:
                fetch(local, [_METADATA])
                store = _open(local / leaf["folder"])
                # A file is a write chunk, which a sharded one divides into read chunks.
                blocks = list(_blocks(box, store.chunk_layout.write_chunk.shape or ()))
                fetch(local, [file for file, _, _ in blocks])
                for _, there, here in blocks:
                    data[here] = store[there].read().result()
    except (ValueError, IndexError, OSError) as error:
        raise CheckpointError(f"cannot read {folder / leaf['folder']}: {error}") from error
    return data


def _to_zarr_type(array: Any) -> tuple[Record, np.ndarray]:
    """What Zarr has no type for gets one more axis, of words or of bytes."""
    if trees.is_key(array):
        data, impl = np.asarray(jax.random.key_data(array)), str(jax.random.key_impl(array))
        return record(array) | {"prng": impl, "words": data.shape[-1]}, data
    leaf = record(data := np.asarray(array))
    if getattr(array, "weak_type", False):
        leaf["weak"] = True
    data = np.asarray(data, jnp.dtype(leaf["dtype"]))  # a number's name implies native byte order
    if _ZARR_TYPES.fullmatch(leaf["dtype"]):
        return leaf, data
    return leaf | {"bytes": data.itemsize}, np.ascontiguousarray(data[..., None]).view(np.uint8)


def _from_zarr_type(leaf: Record, data: np.ndarray) -> Any:
    if "prng" in leaf:
        return jax.random.wrap_key_data(jnp.asarray(data), impl=leaf["prng"])
    return data.view(jnp.dtype(leaf["dtype"]))[..., 0] if "bytes" in leaf else data


def _folder_name(name: str) -> str:
    words = re.findall(r"\w+", name, re.ASCII)
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{'.'.join(words)[:100]}-{digest[:12]}"


def _block_shape(shape: Sequence[int], itemsize: int, span: LeafRange | None) -> list[int]:
    """The shape of each file. Along a sliced axis it divides every bound."""
    block = list(shape)
    if span:
        block[span.axis] = math.gcd(*span.bounds)
    for axis in range(len(block)):
        while block[axis] > 1 and math.prod(block) * itemsize > LARGEST_FILE:
            odd_slice = span and axis == span.axis and block[axis] % 2
            block[axis] = 1 if odd_slice else -(-block[axis] // 2)
    return block


def _box(shape: Sequence[int], span: LeafRange | None) -> Box:
    return tuple(
        range(span.start, span.stop) if span and axis == span.axis else range(size)
        for axis, size in enumerate(shape)
    )


def _blocks(box: Box, block: Sequence[int]) -> Iterator[tuple[str, Any, Any]]:
    """Each file that `box` touches, and where they overlap: in the leaf, and in the box."""
    axes = list(zip(box, block, strict=True))
    for numbers in itertools.product(*(range(r.start // n, -(-r.stop // n)) for r, n in axes)):
        there, here = [], []
        for number, (indices, size) in zip(numbers, axes, strict=True):
            start, stop = max(number * size, indices.start), min((number + 1) * size, indices.stop)
            there.append(slice(start, stop))
            here.append(slice(start - indices.start, stop - indices.start))
        yield ".".join(["c", *map(str, numbers)]), tuple(there), tuple(here)


def _open(path: Path) -> Any:
    import tensorstore  # only stages that restore need it

    kvstore = {"driver": "file", "path": f"{path}/"}
    return tensorstore.open({"driver": "zarr3", "kvstore": kvstore}, open=True).result()
