"""JAX's persistent cache for the shards of a stage, which must all hit it or all miss it.

On GPUs the shards tune each new program together, so one that misses waits for ever for one that
hit. Only the first shard writes, so on each host's own disk the others would always miss.
"""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax

logger = logging.getLogger("pipeactor")

_FOLDER, _ENABLED = "jax_compilation_cache_dir", "jax_enable_compilation_cache"


def use_together(name: str, is_first: bool, all_gather: Callable[[Any], list[Any]]) -> None:
    """Keep the cache on only if every shard sees the same folder. Call it before compiling.

    They get the subfolder `name`, since another stage's write could come between their reads.
    """
    values = jax.config.values
    parent = str(values[_FOLDER] or "") if values[_ENABLED] else ""
    folder = parent and os.path.join(parent, name)
    with contextlib.ExitStack() as stack:
        mark = folder if "://" in folder else ""
        if is_first and folder and not mark:
            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".", dir=folder))
                mark = os.path.basename(file.name)
        mark = all_gather(mark)[0]
        sees = bool(mark and folder) and (mark == folder or os.path.isfile(f"{folder}/{mark}"))
        is_shared = all(all_gather(sees))
    if is_shared:
        jax.config.update(_FOLDER, folder)
    elif folder:
        jax.config.update(_ENABLED, False)
        if is_first:
            logger.warning(
                "the compilation cache is off for %s: its shards do not all share %s", name, parent
            )
