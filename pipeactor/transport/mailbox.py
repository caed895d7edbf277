"""Messages that have arrived, by sender and tag, for a thread or a coroutine to take."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pipeactor.errors import PipelineError
from pipeactor.transport.codec.payload import Payload

if TYPE_CHECKING:
    from pipeactor.transport.sockets.direct_inbox import DirectInbox

Key = tuple[int, Any]


class AbandonedError(PipelineError):
    def __init__(self) -> None:
        super().__init__("the work was given up, because the ranks are restarting or closing")


class Mailbox:
    """A message is removed only by the taker that returns it, so cancelling loses nothing."""

    def __init__(self) -> None:
        self.received: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._queues: dict[Key, deque[Payload]] = {}
        self._wakers: dict[Key, list[Callable[[], Any]]] = {}
        self._lines: weakref.WeakValueDictionary[Key, asyncio.Lock] = weakref.WeakValueDictionary()
        self._final_counts: dict[int, int] = {}
        self._abandoned = False

    def put(self, source: int, tag: Any, payload: Payload) -> None:
        with self._lock:
            self._queues.setdefault((source, tag), deque()).append(payload)
            self.received[source] += 1
            wakers = self._wakers.pop((source, tag), ())
        for wake in wakers:
            wake()
        if source in self._final_counts:
            self._wake_all()

    def expect_no_more(self, source: int, count: int) -> None:
        """`source` has returned, after sending `count` messages here."""
        self._final_counts[source] = count
        self._wake_all()

    def has_returned(self, source: int) -> bool:
        return source in self._final_counts

    def abandon(self) -> None:
        self._abandoned = True
        self._wake_all()

    def awaited(self) -> list[Key]:
        with self._lock:
            return list(self._wakers)

    def _wake_all(self) -> None:
        with self._lock:
            wakers, self._wakers = self._wakers, {}
        for waiting in wakers.values():
            for wake in waiting:
                wake()

    def _poll(self, key: Key, wake: Callable[[], Any]) -> Payload | None:
        with self._lock:
            if self._abandoned:
                raise AbandonedError
            if waiting := self._queues.get(key):
                if len(waiting) == 1:
                    del self._queues[key]
                return waiting.popleft()
            if self._final_counts.get(key[0]) == self.received[key[0]]:
                raise PipelineError(f"rank {key[0]} has returned, but this rank still waits for it")
            self._wakers.setdefault(key, []).append(wake)
            return None

    def take(self, source: int, tag: Any, direct_inbox: DirectInbox | None = None) -> Payload:
        """Block this thread. With a `direct_inbox`, it reads that meanwhile."""
        wait: Callable[[], Any]
        if direct_inbox is None:
            gate = threading.Lock()
            gate.acquire()
            wait, wake = gate.acquire, gate.release
        else:
            wait, wake = direct_inbox.wait, direct_inbox.wake
        while (payload := self._poll((source, tag), wake)) is None:
            wait()
        return payload

    async def receive(self, source: int, tag: Any) -> Payload:
        """First come, first served: a newcomer must not overtake a receiver that is waking."""
        async with self._lines.setdefault((source, tag), asyncio.Lock()):
            return await self._receive((source, tag))

    async def _receive(self, key: Key) -> Payload:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        try:
            while (payload := self._poll(key, wake)) is None:
                await woken.wait()
                woken.clear()
        except asyncio.CancelledError:
            with self._lock:
                if others := [w for w in self._wakers.pop(key, ()) if w is not wake]:
                    self._wakers[key] = others
            raise
        return payload
