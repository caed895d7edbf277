"""What this machine has, found without starting a JAX backend."""

from __future__ import annotations

import os


def cores() -> list[int]:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def share_of(items: list[int], rank: int, size: int) -> list[int]:
    """A rank's contiguous share, or nothing if there are fewer items than ranks."""
    if len(items) < size:
        return []
    return items[rank * len(items) // size : (rank + 1) * len(items) // size]
