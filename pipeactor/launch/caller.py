"""Keeping the caller's own JAX off the accelerators that its stages need.

JAX starts every backend that it can at its first array. It then takes 75% of a GPU's memory, or
all of a host's TPU chips. A key or a traced model in the caller is enough for that.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator

import jax

from pipeactor.core import compat

logger = logging.getLogger("pipeactor")

_CPU_ONLY = {"jax_platforms": "cpu", "jax_platform_name": ""}  # the second is the older setting

_lock = threading.Lock()
_blocks = 0
_before: dict[str, str | None] = {}


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """If this process starts JAX's backends within the block, it starts only the CPU's.

    Blocks may overlap in any order. It sets no variable, so the stages do not inherit it.
    """
    global _blocks
    with _lock:
        if not _blocks:
            values = jax.config.values
            for name in _CPU_ONLY.keys() & values.keys():
                _before[name] = values[name]
                jax.config.update(name, _CPU_ONLY[name])
        _blocks += 1
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                for name, value in _before.items():
                    jax.config.update(name, value)


def warn_if_on_accelerator() -> None:
    if compat.has_started_backends() and (platform := jax.default_backend()) != "cpu":
        held = "the host's chips" if platform == "tpu" else "memory on the devices"
        logger.warning(
            f"this process has already started JAX on {platform}, so it holds {held}, which "
            "stages on this host then cannot have. To prevent that, call "
            'jax.config.update("jax_platforms", "cpu") before its first array or key'
        )
