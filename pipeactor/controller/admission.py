"""The queue in which calls and operations wait for their turn."""

from __future__ import annotations

import asyncio
from collections import deque


class AdmissionQueue:
    """Admits up to `capacity` calls, or one operation alone, in the order in which they came."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._free = capacity
        self._line: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def enter(self, *, alone: bool = False) -> None:
        places = self.capacity if alone else 1
        if not self._line and self._free >= places:
            self._free -= places
            return
        admitted = asyncio.get_running_loop().create_future()
        self._line.append((places, admitted))
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():
                self._free += places
            self._admit()
            raise

    def leave(self, *, alone: bool = False) -> None:
        self._free += self.capacity if alone else 1
        self._admit()

    def _admit(self) -> None:
        while self._line:
            places, admitted = self._line[0]
            if not admitted.cancelled():
                if self._free < places:
                    return
                self._free -= places
                admitted.set_result(None)
            self._line.popleft()
