"""Messages that have arrived, by sender and tag, for a thread or a coroutine to take."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from pipeactor.errors import PipelineError
from pipeactor.transport.channel import Waiter

_ABORTS_REMEMBERED = 4096


class Key(NamedTuple):
    """What a message is filed under: its sender, its request and its tag."""

    source: int
    scope: int
    tag: Any


class AbandonedError(PipelineError):
    """The generation is over."""

    def __init__(self) -> None:
        super().__init__("the work was given up, because the ranks are restarting or closing")


class AbortedError(PipelineError):
    """The request has been given up, for a reason that somebody else reports."""


class Mailbox:
    """Queues of messages. Only the taker that returns one removes it, so cancelling loses none."""

    def __init__(self) -> None:
        self.received: Counter[int] = Counter()
        self.aborted: dict[int, None] = {}
        self._lock = threading.Lock()
        self._queues: dict[Key, deque[Any]] = {}
        self._wakers: dict[Key, list[Callable[[], Any]]] = {}
        self._lines: weakref.WeakValueDictionary[Key, asyncio.Lock] = weakref.WeakValueDictionary()
        self._final_counts: dict[int, int] = {}
        self._abandoned = False

    def put(self, key: Key, content: Any) -> None:
        with self._lock:
            if key.scope in self.aborted:
                return
            self._queues.setdefault(key, deque()).append(content)
            self.received[key.source] += 1
            wakers = self._wakers.pop(key, ())
        for wake in wakers:
            wake()
        if key.source in self._final_counts:
            self._wake_all()

    def abort(self, scope: int) -> None:
        """Drop a scope's messages, those still to come included, and interrupt its takers."""
        with self._lock:
            self.aborted[scope] = None
            if len(self.aborted) > _ABORTS_REMEMBERED:
                del self.aborted[next(iter(self.aborted))]
            self._queues = {key: queue for key, queue in self._queues.items() if key.scope != scope}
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

    def poll(self, key: Key, wake: Callable[[], Any]) -> Any:
        """The next message. Or None, and then `wake` is called when it is worth asking again."""
        with self._lock:
            if self._abandoned:
                raise AbandonedError
            if waiting := self._queues.get(key):
                if len(waiting) == 1:
                    del self._queues[key]
                return waiting.popleft()
            if key.scope in self.aborted:
                raise AbortedError
            if self._final_counts.get(key.source) == self.received[key.source]:
                raise PipelineError(
                    f"rank {key.source} has returned, but this rank still waits for it"
                )
            self._wakers.setdefault(key, []).append(wake)
            return None

    def stop_waking(self, key: Key, wake: Callable[[], Any]) -> None:
        with self._lock:
            if others := [w for w in self._wakers.pop(key, ()) if w != wake]:
                self._wakers[key] = others

    def take(self, key: Key, waiter: Waiter) -> Any:
        while (content := self.poll(key, waiter.wake)) is None:
            waiter.wait()
        return content

    async def receive(self, key: Key) -> Any:
        """First come, first served: a newcomer must not overtake a receiver that is waking."""
        async with self._lines.setdefault(key, asyncio.Lock()):
            return await self._receive(key)

    async def _receive(self, key: Key) -> Any:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        try:
            while (content := self.poll(key, wake)) is None:
                await woken.wait()
                woken.clear()
        except asyncio.CancelledError:
            self.stop_waking(key, wake)
            raise
        return content
