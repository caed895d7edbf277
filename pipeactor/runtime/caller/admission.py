"""A first-in, first-out limit on how many calls are inside the pipeline."""

from __future__ import annotations

import asyncio
from collections import deque

_BYTES_IN_FLIGHT = 64 << 20


class AdmissionQueue:
    """Admits up to `capacity` calls, or one operation alone, in the order in which they came.

    The capacity is `least`, and rises as far as `most` while the calls are small.
    """

    def __init__(self, least: int, most: int | None = None) -> None:
        self.capacity = self._least = least
        self._most = max(least, most or least)
        self._inside, self._alone = 0, False
        self._line: deque[tuple[bool, asyncio.Future[None]]] = deque()

    async def enter(self, *, alone: bool = False) -> None:
        if not self._line and self._take_place(alone):
            return
        admitted = asyncio.get_running_loop().create_future()
        self._line.append((alone, admitted))
        try:
            await admitted
        except asyncio.CancelledError:
            self._admit() if admitted.cancelled() else self.leave()
            raise

    def leave(self) -> None:
        self._inside, self._alone = self._inside - 1, False
        self._admit()

    def fit(self, nbytes: int) -> None:
        """Set the capacity by the size of the latest call's input and result."""
        self.capacity = max(self._least, min(self._most, _BYTES_IN_FLIGHT // max(nbytes, 1)))

    def _take_place(self, alone: bool) -> bool:
        if self._alone or self._inside >= (1 if alone else self.capacity):
            return False
        self._inside, self._alone = self._inside + 1, alone
        return True

    def _admit(self) -> None:
        while self._line:
            alone, admitted = self._line[0]
            if not admitted.cancelled():
                if not self._take_place(alone):
                    return
                admitted.set_result(None)
            self._line.popleft()
