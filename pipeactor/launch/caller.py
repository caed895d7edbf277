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
from pipeactor.errors import PipelineError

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


def held_accelerator() -> str | None:
    """If this process has taken accelerators: a message that says so, and how to avoid it."""
    if not compat.has_started_backends() or (platform := jax.default_backend()) == "cpu":
        return None
    held = "the host's chips" if platform == "tpu" else "memory on the devices"
    return (
        f"this process has already started JAX on {platform}, so it holds {held}, which stages "
        "on this host then cannot have. Let the stages build the model, as in "
        "pa.Model(fn, init=lambda key: Net(nnx.Rngs(key))), or call "
        'jax.config.update("jax_platforms", "cpu") before the first array or key'
    )


def warn_if_on_accelerator() -> None:
    if message := held_accelerator():
        logger.warning(message)


def require_no_chips() -> None:
    """A TPU chip serves one process, so a stage could only fail or wait for it."""
    if (message := held_accelerator()) and jax.default_backend() == "tpu":
        raise PipelineError(message)
