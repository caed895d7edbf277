"""Virtual time, processes and the network between them. One seed decides all that happens."""

from __future__ import annotations

import asyncio
import itertools
import random
import selectors
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from greenlet import getcurrent, greenlet

from pipeactor.core.topology import CALLER
from pipeactor.transport.channel import OnLost, OnMessage, Peer
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.mailbox import AbandonedError


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps to the next timer instead of waiting for it."""

    def __init__(self) -> None:
        self.now = 0.0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout: float | None = None) -> list[Any]:
                loop.now += timeout or 0.0
                return []

        super().__init__(Selector())

    def time(self) -> float:
        return self.now

    def run_in_executor(self, executor: Any, job: Callable[..., Any], *args: Any) -> Any:
        """A thread would finish at no fixed virtual time, so the job runs here."""

        async def run() -> Any:
            return job(*args)

        return self.create_task(run())


class World:
    """What all processes share.

    Attributes:
        on_point: Called wherever a fault could strike, with the process and the point's name.
        digest: A checksum of every delivery and its time, which shows that a seed replays.
    """

    on_point: Callable[[Process, str], None]

    def __init__(self, seed: int) -> None:
        self.random, self.loop = random.Random(seed), VirtualLoop()
        self.processes: dict[str, Process] = {}
        self.violations: list[str] = []
        self.delivered: Counter[tuple[int, str]] = Counter()
        self.digest = 0
        self.pids = itertools.count()
        self.loop.set_exception_handler(lambda _, context: self.violations.append(repr(context)))

    def delay(self) -> float:
        """Mostly short, but now and then long enough for whole requests to overtake."""
        return self.random.expovariate(1.0) * (0.1 if self.random.random() < 0.03 else 0.001)

    def require(self, condition: object, otherwise: str) -> None:
        if not condition:
            self.violations.append(otherwise)


class Process:
    """A simulated process: a `Channel`, and a `Waiter` for its one compute thread."""

    on_message: OnMessage
    on_lost: OnLost
    on_one_host, mesh = False, None

    def __init__(self, world: World, rank: int) -> None:
        self.world, self.rank, self.pid = world, rank, next(world.pids)
        self.address = Peer(f"process {self.pid}")
        self.generation, self.heartbeat_timeout = 0, 10.0
        self.alive, self.frozen = True, False
        self.thread: greenlet | None = None
        self._peers: dict[int, Process] = {}
        self._watchers: list[Process] = []
        self._last_arrival: dict[int, float] = {}
        self._held: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._woken = False
        world.processes[self.address.inbox] = self

    # Being scheduled.

    def schedule(self, delay: float, callback: Callable[..., None], *args: Any) -> None:
        self.world.loop.call_later(delay, self._run, callback, args)

    def _run(self, callback: Callable[..., None], args: tuple[Any, ...]) -> None:
        if self.frozen:
            self._held.append((callback, args))
        elif self.alive:
            callback(*args)

    def start_thread(self, body: Callable[[], None]) -> None:
        self.thread = greenlet(body)
        self.wake()

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            self.schedule(self.world.delay(), self._resume)

    def _resume(self) -> None:
        self._woken = False
        if self.thread is not None and not self.thread.dead:
            self.thread.switch()

    def wait(self) -> None:
        if self.alive:
            getcurrent().parent.switch()
        if not self.alive:
            raise AbandonedError

    def point(self, name: str) -> None:
        """A place in the protocol. A thread that is killed or frozen here goes no further."""
        if self.alive:
            self.world.on_point(self, name)
        if getcurrent() is self.thread and (self.frozen or not self.alive):
            self.wake()
            self.wait()

    # Faults.

    def kill(self) -> None:
        if self.alive:
            self.alive = self.frozen = False
            self._report_to(self._watchers, self.world.delay(), "its connection closed")

    def freeze(self, seconds: float) -> None:
        def thaw() -> None:
            self.frozen = False
            while self._held and not self.frozen:
                self._run(*self._held.popleft())

        self.frozen = True
        self.world.loop.call_later(seconds, thaw)
        if seconds > self.heartbeat_timeout:
            self._report_to(self._watchers, self.heartbeat_timeout, "it is frozen")

    def _report_to(self, watchers: list[Process], delay: float, reason: str) -> None:
        def report(watcher: Process) -> None:
            if watcher._peers.get(self.rank) is self:
                watcher.on_lost(self.rank, reason)

        for watcher in watchers:
            watcher.schedule(delay + self.world.delay(), report, watcher)

    # The channel.

    def send(
        self,
        to: int,
        record: Any,
        payload: Any = None,
        generation: int | None = None,
        *,
        unordered: bool = False,
        more: bool = False,
    ) -> None:
        self.point(f"before sending {type(record).__name__}")
        if to in self._peers and generation in (None, self.generation) and self.alive:
            self.watch(to)
            message = Message(self.rank, self.generation, record, payload)
            self._transmit(self._peers[to], message, unordered)

    def _transmit(self, peer: Process, message: Message, unordered: bool = False) -> None:
        now = self.world.loop.now
        when = now + self.world.delay()
        if not unordered:
            when = max(when, self._last_arrival.get(peer.pid, 0.0) + 1e-7)
            self._last_arrival[peer.pid] = when
        peer.schedule(when - now, peer._deliver, message)

    def _deliver(self, message: Message) -> None:
        world, name = self.world, type(message.record).__name__
        world.delivered[self.rank, name] += 1
        world.digest = zlib.crc32(f"{world.loop.now} {self.pid} {name}".encode(), world.digest)
        self.on_message(message)
        self.point(f"after receiving {name}")

    def waiter(self, source: int) -> Process:
        return self

    def add_peers(self, peers: Mapping[int, Peer]) -> None:
        self._peers |= {rank: self.world.processes[peer.inbox] for rank, peer in peers.items()}

    def begin_generation(
        self, number: int, peers: Mapping[int, Peer], keep: Collection[int]
    ) -> None:
        self.generation = number
        self.add_peers(peers)

    def watch(self, peer: int) -> None:
        other = self._peers[peer]
        if peer != CALLER and self not in other._watchers:
            other._watchers.append(self)
            if not other.alive:
                other._report_to([self], 0.0, "it cannot be reached")

    def dismiss(self, peer: int, record: Any) -> None:
        if other := self._peers.pop(peer, None):
            self._transmit(other, Message(self.rank, self.generation, record))

    def refuse(self, inbox: str, record: Any) -> None:
        self._transmit(self.world.processes[inbox], Message(self.rank, self.generation, record))

    def connected(self) -> list[int]:
        return [rank for rank, peer in self._peers.items() if peer.alive]

    def close(self) -> None:
        self.alive = False
