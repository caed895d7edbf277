"""Credit-based flow control, which bounds what a `spawn` rank has sent and is unread."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from pipeactor.errors import PipelineError
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.records import Credit, Probe

WINDOW = 128 << 20
"""Bytes per receiver. One message may exceed it."""
_MESSAGE_COST = WINDOW // 1024
_PROBE_INTERVAL = 0.05


class Credits:
    """The flow control of one rank's sends.

    Lives on the rank program's loop.

    Ranks that all send before they receive would wait for each other's credit for ever. A blocked
    sender therefore sends a probe along the chain of waits, and widens its window if it comes back.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._unreturned: Counter[int] = Counter()
        self._overdraft: Counter[int] = Counter()
        self._owed: Counter[int] = Counter()
        self._turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._blocked: dict[int, asyncio.Event] = {}
        self._serials = itertools.count()
        self._last_probe: dict[tuple[int, int], int] = {}

    @contextlib.asynccontextmanager
    async def turn(self, to: int) -> AsyncIterator[None]:
        """Wait, first come first served, until one more message may go."""
        async with self._turns[to]:
            while to != self._comm.rank and self._unreturned[to] >= WINDOW + self._overdraft[to]:
                await self._wait_for_credit(to)
            yield

    async def _wait_for_credit(self, to: int) -> None:
        if self._comm.mailbox.has_returned(to):
            raise PipelineError(f"rank {to} has returned without receiving what it was sent")
        changed = self._blocked[to] = asyncio.Event()
        try:
            async with asyncio.timeout(_PROBE_INTERVAL):
                await changed.wait()
        except TimeoutError:
            self._comm.tell(to, Probe(self._comm.rank, to, next(self._serials)))
        finally:
            del self._blocked[to]

    def spend(self, to: int, payload: Payload) -> None:
        self._unreturned[to] += payload.nbytes + _MESSAGE_COST

    def consumed(self, source: int, payload: Payload) -> None:
        self._owed[source] += payload.nbytes + _MESSAGE_COST
        if self._owed[source] >= WINDOW // 4 and source != self._comm.rank:
            self._comm.tell(source, Credit(self._owed.pop(source)))

    def on_credit(self, source: int, credit: Credit) -> None:
        self._unreturned[source] -= credit.amount
        self._overdraft[source] = max(0, self._overdraft[source] - credit.amount)
        if source in self._blocked:
            self._blocked[source].set()

    def on_probe(self, probe: Probe) -> None:
        origin, to, serial = probe
        if serial <= self._last_probe.get((origin, to), -1):
            return
        self._last_probe[origin, to] = serial
        if origin != self._comm.rank:
            for peer in {*self._blocked, *(key.source for key in self._comm.mailbox.awaited())}:
                self._comm.tell(peer, probe)
        elif to in self._blocked:
            self._overdraft[to] = self._unreturned[to]
            self._blocked[to].set()
