"""Shared memory for collectives among the ranks of one host.

The files have no name in any folder, so none outlives the processes that use it. Every page is
allocated up front: a shortage is then an `OSError` here, and not a SIGBUS at some later write.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

SEGMENT_BYTES = 4 << 20


class Segment:
    """This rank's memory. Raises OSError if the system has none to share."""

    def __init__(self) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd_create")
        name = f"pipeactor-{secrets.token_hex(12)}"
        fd = os.memfd_create(name)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, fd)
            os.posix_fallocate(fd, 0, SEGMENT_BYTES)
            self.memory = np.frombuffer(mmap.mmap(fd, SEGMENT_BYTES), np.uint8)
            weakref.finalize(self, cleanup.pop_all().close)
        self.address = f"/proc/{os.getpid()}/fd/{fd} {name}"


def _attach(address: str) -> np.ndarray:
    """A peer's memory, read-only. On another host its path means nothing, or some other file."""
    path, name = address.split()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, unopened := os.open(path, os.O_PATH))
        path = f"/proc/self/fd/{unopened}"
        if name not in os.readlink(path):
            raise OSError(f"{address} is on another host")
        cleanup.callback(os.close, fd := os.open(path, os.O_RDONLY))
        return np.frombuffer(mmap.mmap(fd, SEGMENT_BYTES, access=mmap.ACCESS_READ), np.uint8)


class TeamSegments:
    """One team's segments as this rank sees them, kept from one collective to the next.

    A rank offers its segment to one collective at a time. Until all ranks have offered theirs, it
    writes only to the `free_half`. So a write cannot disturb a slower rank's reads for an earlier
    collective, even if the writer was cancelled or aborted in the middle of that one.

    Attributes:
        memories: By rank, once attached. Only this rank's is writable.
        free_half: The offset of a half that nobody reads, if the last collective ran to its end.
    """

    def __init__(self) -> None:
        self._own: Segment | None = None
        self.memories: list[np.ndarray] = []
        self.free_half: int | None = None
        self._offered = self._given_up = False

    @contextlib.contextmanager
    def offer(self) -> Iterator[str | None]:
        """The address of this rank's segment, or None if it is in use or cannot be had."""
        if self._own is None and not self._given_up:
            with contextlib.suppress(OSError):
                self._own = Segment()
        if self._own is None or self._offered:
            yield None
            return
        self._offered = True
        try:
            yield self._own.address
        finally:
            self._offered = False

    def attach(self, addresses: Sequence[str]) -> None:
        """`memories` stays empty if one is out of reach."""
        own = self._own
        assert own is not None
        if not self.memories:
            with contextlib.suppress(OSError):
                self.memories = [own.memory if a == own.address else _attach(a) for a in addresses]

    def give_up(self) -> None:
        """Some rank cannot reach another's segment, so the team has no use for any."""
        self._own, self.memories, self._given_up = None, [], True
