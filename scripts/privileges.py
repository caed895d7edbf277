"""Running with an ordinary user's rights, since root's exemptions would hide what fails for others.

As a script, it runs the command that follows with those rights.
"""

from __future__ import annotations

import ctypes
import functools
import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

MEMLOCK_BYTES = 8 << 20
"""What most distributions let a user lock."""

WITHOUT = [sys.executable, "-I", "-S", os.path.abspath(__file__)]
"""Put it before a command that must not inherit the privileges of what starts it."""

_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION_3 = 24, 38, 0x20080522

# Capabilities belong to a thread, and pass to the threads and processes that it starts.
_keeper = ThreadPoolExecutor(1, "privileged")


@functools.cache
def drop() -> None:
    """Give up all capabilities and any larger memlock limit, for good. Call it before JAX runs.

    The user stays the same, so that the checkout and the interpreter remain readable.
    """
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    soft, hard = (each if 0 <= each < MEMLOCK_BYTES else MEMLOCK_BYTES for each in limits)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))
    if sys.platform != "linux":
        return
    privileged(lambda: None)  # starts the keeper while there is something to keep
    libc = ctypes.CDLL(None, use_errno=True)

    def prctl(option: int, value: int) -> int:
        return libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    for capability in range(64):
        prctl(_PR_CAPBSET_DROP, capability)  # only root may, and only those that exist
    header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    # Without no_new_privs, root would regain at `exec` whatever is left in the bounding set.
    if prctl(_PR_SET_NO_NEW_PRIVS, 1) or libc.capset(header, nothing):
        raise OSError(ctypes.get_errno(), "cannot drop this process's capabilities")


def privileged(call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Make one call, such as `subprocess.run`, with the rights that the process began with."""
    return _keeper.submit(call, *args, **kwargs).result()


if __name__ == "__main__":
    drop()
    os.execvp(sys.argv[1], sys.argv[1:])
