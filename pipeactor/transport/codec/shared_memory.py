"""Memory that a caller shares with the stages on its host, for large inputs and results.

The caller owns it, and lends each request one block for its input and one for its result. Stages
never write to the first kind, so an input can be sent again after a restart. Only the pages in
use exist.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable

import numpy as np

from pipeactor.transport.shared_file import SharedFile, attach

BLOCK_BYTES = 256 << 20
_BLOCKS_OF_EACH_KIND = 32
_KEPT_BYTES = 32 << 20  # of a vacated block, for the next request
_SIZE = 2 * _BLOCKS_OF_EACH_KIND * BLOCK_BYTES


class Block:
    """A part of the pool that is lent for one input or result.

    `used` bytes of `memory` are taken. The block is vacated when nothing refers to it.
    """

    __slots__ = ("_vacate", "memory", "number", "used")

    def __init__(
        self, number: int, memory: np.ndarray, vacate: Callable[[Block], None] | None = None
    ) -> None:
        self.number, self.memory, self.used, self._vacate = number, memory, 0, vacate

    def __del__(self) -> None:
        if self._vacate is not None:
            self._vacate(self)


class SharedMemoryPool:
    """Shared memory in blocks of one size.

    Without an `address`, a new one. Raises OSError where the system has no such memory.
    """

    def __init__(self, address: str | None = None) -> None:
        self._file = None if address else SharedFile(_SIZE, sparse=True)
        self.address: str = self._file.address if self._file else str(address)
        memory = self._file.memory if self._file else attach(self.address, writable=True)
        self._map: mmap.mmap | None = memory
        self._blocks = list(np.frombuffer(memory, np.uint8).reshape(-1, BLOCK_BYTES))
        numbers = range(len(self._blocks))
        self._vacant = [list(numbers[0::2]), list(numbers[1::2])]

    def block(self, number: int) -> Block:
        return Block(number, self._blocks[number])

    def lend(self, *, for_result: bool) -> Block | None:
        """The block that was vacated last, whose pages are warm, or None if all are taken."""
        if not (vacant := self._vacant[for_result]):
            return None
        number = vacant.pop()
        return Block(number, self._blocks[number], self._vacate)

    def _vacate(self, block: Block) -> None:
        if self._map is None:
            return
        if block.used > _KEPT_BYTES:
            with contextlib.suppress(OSError):
                start = block.number * BLOCK_BYTES + _KEPT_BYTES
                self._map.madvise(mmap.MADV_REMOVE, start, BLOCK_BYTES - _KEPT_BYTES)
        self._vacant[block.number % 2].append(block.number)

    def close(self) -> None:
        """The memory goes with the last block that refers to it."""
        if self._file is not None:
            self._file.close()
        self._map, self._blocks, self._vacant = None, [], [[], []]
