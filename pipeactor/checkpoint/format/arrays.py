"""Named arrays as one Orbax checkpoint, plus a record of what Orbax would not give back."""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import re
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.checkpoint.format import files, locations
from pipeactor.core import trees
from pipeactor.errors import CheckpointError

Record = dict[str, Any]

_STORED_AS_THEY_ARE = re.compile(
    r"bool|u?int(8|16|32|64)|b?float16|float(32|64|8_e4m3fn|8_e5m2)|complex(64|128)"
)
_LOCK = threading.Lock()
"""Orbax numbers its operations in a global, and `InProcess` has several ranks in one process."""


def record(array: Any) -> Record:
    """It takes anything with a shape and a dtype."""
    dtype = array.dtype
    by_code = isinstance(dtype, np.dtype) and dtype.type.__module__ == "numpy"
    name = dtype.str if by_code and dtype.kind not in "biufc" else dtype.name
    return {"dtype": name, "shape": list(array.shape)}


def leaf_names(prefix: str, paths: Mapping[int, str]) -> dict[int, str]:
    """By position. A class may give two children one key, and these get their positions too."""
    uses = Counter(paths.values())
    return {i: f"{prefix}{path}" + f"#{i}" * (uses[path] > 1) for i, path in paths.items()}


def write(folder: Path, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the part's `leaves` and `files`. Without any data to store, there is no folder."""
    leaves, stored = {}, {}
    for name, array in arrays.items():
        leaves[name], data = _lower(array)
        if data.size:  # Orbax refuses the others
            stored[name] = data
    with files.writing(folder), files.staging(folder) as local:
        if stored:
            with _LOCK:
                _checkpointer().save(local, stored)
        return {"leaves": leaves, "files": files.seal(folder, local, locations.within(local))}


def read(folder: Path, leaves: Mapping[str, Record]) -> dict[str, Any]:
    """NumPy arrays, and PRNG keys, from a local folder. Its other leaves are not read."""
    wanted = {name: 0 for name, leaf in leaves.items() if math.prod(leaf["shape"])}
    stored = {}
    try:
        if wanted:
            with _LOCK:
                ocp = _orbax()
                how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in wanted}
                args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
                stored = _checkpointer().restore(folder, args=args)
        return {name: _lift(leaf, stored.get(name)) for name, leaf in leaves.items()}
    except Exception as error:
        raise CheckpointError(f"cannot read {folder}: {error}") from error


def _lower(array: Any) -> tuple[Record, np.ndarray]:
    leaf = record(array)
    if trees.is_key(array):
        data = np.asarray(jax.random.key_data(array))
        return leaf | {"prng": str(jax.random.key_impl(array)), "words": data.shape[-1]}, data
    data = np.asarray(array)
    data = data.astype(data.dtype.newbyteorder("=")) if not data.dtype.isnative else data
    if _STORED_AS_THEY_ARE.fullmatch(leaf["dtype"]):
        return leaf, data
    return leaf | {"bytes": True}, np.frombuffer(np.asarray(array, _dtype(leaf)).tobytes(), "u1")


def _lift(leaf: Record, data: np.ndarray | None) -> Any:
    if "prng" in leaf:
        data = np.zeros([*leaf["shape"], leaf["words"]], np.uint32) if data is None else data
        return jax.random.wrap_key_data(jnp.asarray(data), impl=leaf["prng"])
    if data is None:
        return np.zeros(leaf["shape"], _dtype(leaf))
    return data.view(_dtype(leaf)).reshape(leaf["shape"]) if "bytes" in leaf else np.asarray(data)


def _dtype(leaf: Record) -> np.dtype:
    return jnp.dtype(leaf["dtype"])


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint  # slow to import, and only stages that save or restore need it

    chatter = logging.getLogger("absl")  # dozens of lines for each layer
    chatter.setLevel(max(chatter.level, logging.WARNING))
    return orbax.checkpoint


@functools.cache
def _numpy_handler() -> Any:
    """Orbax's own writes nothing unless `jax.process_index()` is 0, as on most hosts of a TPU."""
    import tensorstore

    ocp = _orbax()

    class Handler(ocp.type_handlers.NumpyHandler):  # type: ignore[name-defined,misc]
        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            # A write that outlived the first error would go on filling the disk, and would then
            # report to Orbax's loop after that has closed.
            writes = map(self.store, values, infos, args or [None] * len(values))
            for error in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
                raise error
            return []

        async def store(self, value: np.ndarray, info: Any, arg: Any) -> None:
            await info.await_path_creation()
            spec = ocp.type_handlers.get_json_tspec_write(
                info=info,
                arg=arg,
                global_shape=value.shape,
                local_shape=value.shape,
                dtype=value.dtype,
                use_ocdbt=info.is_ocdbt_checkpoint,
                process_index=0,
            )
            array = await tensorstore.open(spec, create=True, open=True, context=info.ts_context)
            await array.write(value, can_reference_source_data_indefinitely=True)

    return Handler()


def _checkpointer() -> Any:
    """One that works alone, without barriers, even in a process that is one shard of several."""
    ocp, me = _orbax(), jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _numpy_handler()),
        # It gets no such array, but warns if it has no handler for them.
        (jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None)),
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, multiprocessing_options=alone, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
