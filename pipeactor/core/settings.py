"""The JAX settings that stages inherit: those that change numbers, and the persistent cache's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

_NAMES = (
    "enable_x64",
    "default_prng_impl",
    "threefry_partitionable",
    "default_matmul_precision",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
)
_CACHE_FOLDER = "jax_compilation_cache_dir"
_CACHE_NAMES = (
    _CACHE_FOLDER,
    "jax_enable_compilation_cache",
    "jax_compilation_cache_max_size",
    "jax_persistent_cache_min_compile_time_secs",
    "jax_persistent_cache_min_entry_size_bytes",
    "jax_persistent_cache_enable_xla_caches",
)


def current() -> dict[str, Any]:
    values = {name: getattr(jax, name).value for name in _NAMES}
    return {name: getattr(value, "value", value) for name, value in values.items()}  # no enums


def apply_to_process(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(f"jax_{name}", value)


@contextlib.contextmanager
def applied_to_thread(settings: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(getattr(jax, name)(value))
        yield


def current_cache() -> dict[str, Any]:
    """The settings of JAX's persistent cache, if it has a folder."""
    values = jax.config.values
    if not (folder := str(values[_CACHE_FOLDER] or "")):
        return {}
    folder = folder if "://" in folder else os.path.abspath(folder)
    return {name: values[name] for name in _CACHE_NAMES if name in values} | {_CACHE_FOLDER: folder}


def apply_cache_to_process(cache: dict[str, Any]) -> None:
    """This process's own variables win, since its host may have other folders."""
    for name, value in cache.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
