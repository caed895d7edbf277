"""The JAX settings that change numbers, which stages inherit from their caller."""

from __future__ import annotations

import contextlib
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
