"""A leaf as one Zarr array, of which each process writes or reads only a range.

No file holds entries of two slices, so the writers need not know of each other.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.checkpoint.format import arrays, files
from pipeactor.checkpoint.format.arrays import Record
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


def write(folder: Path, name: str, array: Any, part: LeafRange | None) -> dict[str, Any]:
    """Stores `array`: the leaf `name`, or that part of it. Gives `leaves` and `files`."""
    leaf, data = _lower(array)
    shape = list(data.shape)
    if part:
        shape[part.axis] = leaf["shape"][part.axis] = part.bounds[-1]
    if not data.size:
        return {"leaves": {name: leaf}, "files": {}}
    leaf["folder"], block = _folder_name(name), _block_shape(shape, data.itemsize, part)
    box, first = _box(shape, part), not (part and part.start)
    metadata = {
        "shape": shape,
        "data_type": data.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": block}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
    }
    with files.writing(folder / leaf["folder"]), files.staging(folder) as local:
        mode = {"create": True} if first else {"open": True, "assume_metadata": True}
        spec = {"metadata": metadata, "store_data_equal_to_fill_value": True, **mode}
        store, written = _open(local / leaf["folder"], spec), [_METADATA] * first
        for file, there, here in _blocks(box, block):
            store[there].write(data[here]).result()
            written.append(file)
        sealed = files.seal(folder, local, [f"{leaf['folder']}/{file}" for file in written])
    return {"leaves": {name: leaf}, "files": sealed}


def read(folder: Path, leaf: Record, sealed: Mapping[str, Any], part: LeafRange | None) -> Any:
    """A NumPy array, or PRNG keys. Only the files that hold `part` are read, and checked."""
    extra = [leaf[key] for key in ("words", "bytes") if key in leaf]
    box = _box([*leaf["shape"], *extra], part)
    dtype = "uint32" if "words" in leaf else "uint8" if "bytes" in leaf else leaf["dtype"]
    data = np.empty([len(indices) for indices in box], jnp.dtype(dtype))

    def fetch(local: Path, wanted: Sequence[str]) -> None:
        names = [f"{leaf['folder']}/{file}" for file in wanted]
        if unlisted := [name for name in names if name not in sealed]:
            raise CheckpointError(f"{folder / unlisted[0]} is not in the manifest")
        files.fetch(folder, local, {name: sealed[name] for name in names})

    try:
        if data.size:
            with files.staging(folder) as local:
                fetch(local, [_METADATA])
                store = _open(local / leaf["folder"], {"open": True})
                # A file is a write chunk. TensorStore divides a large one into read chunks.
                blocks = list(_blocks(box, store.chunk_layout.write_chunk.shape or ()))
                fetch(local, [file for file, _, _ in blocks])
                for _, there, here in blocks:
                    data[here] = store[there].read().result()
    except (ValueError, IndexError, OSError) as error:
        raise CheckpointError(f"cannot read {folder / leaf['folder']}: {error}") from error
    if "prng" in leaf:
        return jax.random.wrap_key_data(jnp.asarray(data), impl=leaf["prng"])
    return data.view(jnp.dtype(leaf["dtype"]))[..., 0] if "bytes" in leaf else data


def _lower(array: Any) -> tuple[Record, np.ndarray]:
    """What Zarr has no type for gets one more axis, of words or of bytes."""
    leaf = arrays.record(array)
    if getattr(array, "weak_type", False):
        leaf["weak"] = True
    if trees.is_key(array):
        data = np.asarray(jax.random.key_data(array))
        return leaf | {"prng": str(jax.random.key_impl(array)), "words": data.shape[-1]}, data
    data = np.asarray(array)
    if _ZARR_TYPES.fullmatch(leaf["dtype"]):
        return leaf, data
    return leaf | {"bytes": data.itemsize}, np.ascontiguousarray(data[..., None]).view(np.uint8)


def _folder_name(name: str) -> str:
    words = re.findall(r"\w+", name, re.ASCII)
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{'.'.join(words)[:100]}-{digest[:12]}"


def _block_shape(shape: Sequence[int], itemsize: int, part: LeafRange | None) -> list[int]:
    """The shape of each file. Along a sliced axis it divides every bound."""
    block = list(shape)
    if part:
        block[part.axis] = math.gcd(*part.bounds)
    for axis in range(len(block)):
        while block[axis] > 1 and math.prod(block) * itemsize > LARGEST_FILE:
            odd_slice = part and axis == part.axis and block[axis] % 2
            block[axis] = 1 if odd_slice else -(-block[axis] // 2)
    return block


def _box(shape: Sequence[int], part: LeafRange | None) -> Box:
    return tuple(
        range(part.start, part.stop) if part and axis == part.axis else range(size)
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


def _open(path: Path, options: Mapping[str, Any]) -> Any:
    import tensorstore  # only stages that save or restore need it

    kvstore = {"driver": "file", "path": f"{path}/"}
    context = {"file_io_sync": False}  # sealing does that
    spec = {"driver": "zarr3", "kvstore": kvstore, "context": context, **options}
    return tensorstore.open(spec).result()
