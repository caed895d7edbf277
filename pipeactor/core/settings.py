"""The JAX settings that stages inherit: those that change results, and the persistent cache's."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

import jax

from pipeactor.core import compat

# It lists what stays behind, so that a flag which a later JAX adds is inherited.
_NOT_INHERITED = re.compile(
    # A process's own devices and connections.
    r"platform|backend|devices?$|sort_devices|pjrt|mock_|cpu_(collectives|enable_async|get_)"
    r"|cross_host|between_hosts|distributed|mtls|proxy|recoverability|preemption|cache"
    # Diagnostics. Some would stop the programs that a stage runs for itself.
    r"|_log_|logging|debug|dump|traceback|guard|pgle|profile|pprint|verbose|source_(url|file)"
    r"|captured_constants|tracer_leaks|enable_checks|no_tracing|no_execution|disable_jit"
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
    """The inherited settings as this thread sees them, so with its context managers applied."""
    values = {name: _plain(v) for name, v in jax.config.values.items() if _is_inherited(name)}
    return {name: v for name, v in values.items() if isinstance(v, bool | int | float | str | None)}


def apply_to_process(settings: dict[str, Any]) -> None:
    own = jax.config.values
    for name, value in settings.items():
        if name not in own:  # the module that defines it reads this when a layer imports it
            os.environ.update({} if value is None else {name.upper(): str(value)})
        elif value != _plain(own[name]):
            jax.config.update(name, _like(own[name], value))


@contextlib.contextmanager
def applied_to_thread(settings: dict[str, Any]) -> Iterator[None]:
    own, public = jax.config.values, _public_context_managers()
    with contextlib.ExitStack() as stack:
        for name in settings.keys() & own.keys():
            manager = public.get(name)
            if manager is None and settings[name] != _plain(own[name]):
                manager = compat.context_manager_of(name)
            if manager is not None:
                stack.enter_context(manager(_like(own[name], settings[name])))
        yield


@functools.cache
def _is_inherited(name: str) -> bool:
    return name.startswith("jax_") and not _NOT_INHERITED.search(name)


@functools.cache
def _public_context_managers() -> dict[str, Any]:
    return {each.name: each for each in vars(jax).values() if type(each) is type(jax.enable_x64)}


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) else value


def _like(old: Any, value: Any) -> Any:
    return type(old)(value) if isinstance(old, enum.Enum) else value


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
