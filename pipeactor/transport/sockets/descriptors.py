"""Raises the limit on open files, since some 70 ranks use up the usual 1024."""

from __future__ import annotations

import contextlib
import errno
import os
import resource

PER_RANK = 14
"""What a rank costs the caller: connections, ZeroMQ's sockets and monitors, and output pipes."""
_GENEROUS = 1 << 16


def raise_limit() -> int:
    """Raise this process's soft limit as far as is useful and allowed, and return it."""
    soft, hard = (
        _GENEROUS if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (wanted := min(hard, _GENEROUS)):
        with contextlib.suppress(OSError, ValueError):  # the system has a lower limit of its own
            ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))
            return wanted
    return soft


def make_room(ranks: int) -> None:
    """Fail now rather than midway: libzmq aborts the process when it runs out."""
    needed = len(os.listdir("/dev/fd")) + PER_RANK * (ranks + 2)
    if needed > (limit := raise_limit()):
        raise OSError(
            errno.EMFILE,
            f"{ranks} ranks need about {needed} open files, but the limit is {limit}; raise it "
            "with `ulimit -n`",
        )
