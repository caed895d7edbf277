"""The Hugging Face layout: which files of a folder hold the model, and what their dtypes mean."""

from __future__ import annotations

import json
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from pipeactor.checkpoint.format import files
from pipeactor.errors import CheckpointError

SUFFIX = ".safetensors"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"model-(\d+)-of-(\d+)(-[0-9a-f]{8})?\.safetensors")

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}


def shard_names(count: int, mark: str = "") -> list[str]:
    return [f"model-{i:05}-of-{count:05}{mark}{SUFFIX}" for i in range(1, count + 1)]


def find(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files that hold the model at `path` and, if it has an index, each tensor's file."""
    if path.is_dir():
        with files.reading(path):
            names = sorted(p.name for p in path.iterdir() if p.name[0] != "." and p.is_file())
        found = _choose(path, names)
        if len(found) > 1:
            return [path / name for name in found], {}
        path /= found[0]
    if path.suffix != ".json":
        return [path], {}
    places = {name: path.parent / file for name, file in read_index(path).items()}
    shards = sorted(set(places.values()))
    for shard in shards:
        if not shard.is_file():
            raise CheckpointError(f"{path} names the shard {shard}, which is missing")
    return shards, places


def _choose(folder: Path, names: list[str]) -> list[str]:
    """What `transformers` would take, or else the only thing that could be meant."""
    for name in (SINGLE, INDEX):
        if name in names:
            return [name]
    indexes = [name for name in names if name.endswith(f"{SUFFIX}.index.json")]
    found = indexes or [name for name in names if name.endswith(SUFFIX)]
    if not found:
        raise CheckpointError(f"{folder} has no {SINGLE}, and no other file of that format")
    is_alone = len(found) == 1 and not re.search(r"\d+-of-\d+", found[0])
    if is_alone or found == shard_names(len(found)):
        return found
    raise CheckpointError(
        f"{folder} has neither {SINGLE} nor {INDEX}, so it is not clear what holds the model; "
        f"give the path of one file or index. It has {', '.join(found[:8])}"
        + ", ..."
        * (len(found) > 8)
    )


def read_index(path: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    try:
        with files.reading(path):
            index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
        raise CheckpointError(f'{path} has no "weight_map" from tensors to the names of files')
    return places
