"""How much memory a rank may spend on speed, and whether it has room for more."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

_COPIES_OF_WEIGHTS = 4  # with their gradients and two moments


def spare_bytes(device: Any, ranks: int, weight_bytes: int) -> int:
    """What training leaves of half the device's memory, before any activations. May be negative.

    It goes by the device's size and never by what is free, so that every run decides alike.
    """
    return device_bytes(device, ranks) // 2 - _COPIES_OF_WEIGHTS * weight_bytes


def device_bytes(device: Any, ranks: int) -> int:
    """The size of an accelerator's memory, or a share of the host's among its own `ranks`."""
    return (device.memory_stats() or {}).get("bytes_limit") or _host_bytes() // ranks


def require_room(devices: Iterable[Any], size: int) -> None:
    """Allocate so many bytes and free them, to fail now rather than when it cannot be undone."""
    for device in devices if size else ():
        if device.platform == "cpu":  # untouched pages cost nothing
            np.empty(size, np.uint8)
        else:
            jnp.empty((-(-size // 4096), 1024), np.float32, device=device).block_until_ready()


def _host_bytes() -> int:
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
        return min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size
