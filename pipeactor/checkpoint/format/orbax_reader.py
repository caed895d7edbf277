"""Reading the arrays of format 1, in which each layer of a list was one Orbax checkpoint."""

from __future__ import annotations

import functools
import logging
import math
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.checkpoint.format.records import Record
from pipeactor.errors import CheckpointError

_LOCK = threading.Lock()
"""Orbax numbers its operations in a global, and `InProcess` has several ranks in one process."""


def read(folder: Path, leaves: Mapping[str, Record]) -> dict[str, Any]:
    """NumPy arrays, and PRNG keys, from a local folder. Its other leaves are not read."""
    wanted = [name for name, leaf in leaves.items() if math.prod(leaf["shape"])]
    try:
        stored = _restore(folder, wanted) if wanted else {}
        return {name: _as_recorded(leaf, stored.get(name)) for name, leaf in leaves.items()}
    except Exception as error:
        raise CheckpointError(f"cannot read {folder}: {error}") from error


def _restore(folder: Path, names: list[str]) -> dict[str, np.ndarray]:
    with _LOCK:
        ocp, me = _orbax(), jax.process_index()
        # It must work alone, without barriers, even in a process that is one shard of several.
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
        wanted = dict.fromkeys(names, 0)
        args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        return ocp.Checkpointer(handler, multiprocessing_options=alone).restore(folder, args=args)


def _as_recorded(leaf: Record, data: np.ndarray | None) -> Any:
    """Orbax was given nothing for an empty leaf, and raw data for keys and rare dtypes."""
    if "prng" in leaf:
        data = np.zeros([*leaf["shape"], leaf["words"]], np.uint32) if data is None else data
        return jax.random.wrap_key_data(jnp.asarray(data), impl=leaf["prng"])
    dtype = jnp.dtype(leaf["dtype"])
    if data is None:
        return np.zeros(leaf["shape"], dtype)
    return data.view(dtype).reshape(leaf["shape"]) if "bytes" in leaf else np.asarray(data)


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint  # slow to import, and only old checkpoints need it

    chatter = logging.getLogger("absl")  # dozens of lines for each layer
    chatter.setLevel(max(chatter.level, logging.WARNING))
    return orbax.checkpoint
