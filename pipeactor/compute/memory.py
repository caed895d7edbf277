"""How much memory a rank has, whether it has room for more, and what its allocator keeps."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from pipeactor.core import trees
from pipeactor.plan.host_memory import UNCOUNTED

_USABLE = 0.9
_SMALLEST_WATCHED = 4 << 20
_LARGE_WEIGHT = 16 << 20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_MADV_COLLAPSE, _HUGE_PAGE, _WIDEST_GAP = 25, 2 << 20, 64 << 10


def usable_bytes(device: Any, devices_on_host: int) -> int:
    """Most of an accelerator's memory, or of a CPU device's share of its host's.

    It goes by the device's size and never by what is free, so that every run decides alike.
    """
    size = (device.memory_stats() or {}).get("bytes_limit")
    return int(_USABLE * size) if size else share_of_host(devices_on_host)


def share_of_host(devices: int) -> int:
    return int(_USABLE * _host_bytes() / devices)


@functools.cache
def free_eagerly() -> None:
    """From now on, have glibc give the system back every large array that is freed."""
    with contextlib.suppress(AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 10)
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TOP_PAD, 1 << 20)


def trim() -> None:
    """Give the system back what glibc holds free now, as it does after compiling."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def trim_after(arrays: Iterable[Any]) -> None:
    """While weights are made: `trim` after large ones, whose freed parts few others would fit."""
    if sum(map(trees.nbytes, arrays)) >= _LARGE_WEIGHT:
        trim()


def use_huge_pages(arrays: Iterable[Any]) -> None:
    """Move these CPU arrays into huge pages, which are read faster. Linux can, from 6.1 on.

    Only a page that they fill is moved, since the rest of any other would then take memory too.
    """
    shards = (s.data for a in arrays if isinstance(a, jax.Array) for s in a.addressable_shards)
    large = (each for each in shards if trees.nbytes(each) > _WIDEST_GAP and not trees.is_key(each))
    runs: list[list[int]] = []
    for start, size in sorted((each.unsafe_buffer_pointer(), each.nbytes) for each in large):
        if not runs or start - runs[-1][1] > _WIDEST_GAP:
            runs.append([start, start])
        runs[-1][1] = start + size
    for start, stop in runs if sys.platform == "linux" else ():
        first = start + -start % _HUGE_PAGE
        if (size := stop - stop % _HUGE_PAGE - first) > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), _MADV_COLLAPSE)


class Ceiling:
    """The resident size that a CPU stage stays under, by trimming when a program might pass it.

    A plan leaves room for what glibc usually keeps. This is for when it keeps more.
    """

    def __init__(self, room: float = math.inf) -> None:
        """`room` is what may be added to the present size."""
        self._limit = room if room == math.inf else room + _resident_bytes() - UNCOUNTED

    def make_room(self, size: int) -> None:
        is_watched = size >= _SMALLEST_WATCHED and self._limit < math.inf
        if is_watched and _resident_bytes() + size > self._limit:
            trim()


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def allocated_by(compiled: Any) -> int:
    """The bytes that a compiled program allocates on each device."""
    if (found := compiled.memory_analysis()) is None:
        return 0
    return found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes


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
