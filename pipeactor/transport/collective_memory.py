"""The shared memory of collectives among the ranks of one host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from pipeactor.transport.shared_file import SharedFile, attach

SEGMENT_BYTES = 4 << 20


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
        self._own: SharedFile | None = None
        self.memories: list[np.ndarray] = []
        self.free_half: int | None = None
        self._offered = self._given_up = False

    @contextlib.contextmanager
    def offer(self) -> Iterator[str | None]:
        """The address of this rank's segment, or None if it is in use or cannot be had."""
        if self._own is None and not self._given_up:
            with contextlib.suppress(OSError):
                self._own = SharedFile(SEGMENT_BYTES, sparse=False)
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
                maps = (
                    own.memory if address == own.address else attach(address, writable=False)
                    for address in addresses
                )
                self.memories = [np.frombuffer(each, np.uint8) for each in maps]

    def give_up(self) -> None:
        """Some rank cannot reach another's segment, so the team has no use for any."""
        self._own, self.memories, self._given_up = None, [], True
