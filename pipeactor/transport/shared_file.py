"""Memory that the processes of one host share.

Its file has no name in any folder, so it does not outlive the processes that use it.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
import weakref

_MFD_CLOEXEC = 1


class SharedFile:
    """`size` new bytes, which another process maps with `attach(address)`.

    Raises OSError where the system has no such memory.

    Args:
        sparse: Make each page when it is first written. Otherwise all are made now, so that a
            shortage is an error here, and not a SIGBUS later.
    """

    def __init__(self, size: int, *, sparse: bool) -> None:
        name = f"pipeactor-{secrets.token_hex(12)}"
        fd = _memfd_create(name)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, fd)
            os.ftruncate(fd, size) if sparse else os.posix_fallocate(fd, 0, size)
            self.memory = _map(fd, mmap.ACCESS_WRITE)
            self.close = weakref.finalize(self, cleanup.pop_all().close)
            """Lets no further process attach. The memory goes with its last mapping."""
        self.address = f"/proc/{os.getpid()}/fd/{fd} {name}"


def attach(address: str, *, writable: bool) -> mmap.mmap:
    """Raises OSError on another host, where the path means nothing, or some other file."""
    path, name = address.split()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, unopened := os.open(path, os.O_PATH))
        path = f"/proc/self/fd/{unopened}"
        if name not in os.readlink(path):
            raise OSError(f"{address} is on another host")
        cleanup.callback(os.close, fd := os.open(path, os.O_RDWR if writable else os.O_RDONLY))
        return _map(fd, mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)


def _map(fd: int, access: int) -> mmap.mmap:
    memory = mmap.mmap(fd, 0, access=access)
    memory.madvise(mmap.MADV_DONTDUMP)
    return memory


def _memfd_create(name: str) -> int:
    """From the C library, since conda's Python is built without `os.memfd_create`."""
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    if (create := getattr(libc, "memfd_create", None)) is None:
        raise OSError("this system has no memfd_create")
    if (fd := create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
