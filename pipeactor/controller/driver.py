"""The caller's hold on its ranks: admitting, asking, watching, replacing and ending them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from pipeactor.controller import reachability
from pipeactor.controller.requests import Requests, fresh
from pipeactor.core import pickling, settings
from pipeactor.core.failure import Failure
from pipeactor.core.topology import Topology
from pipeactor.errors import PipelineClosed, PipelineError, StageLost
from pipeactor.launch.base import ExitInfo, Fleet, Launcher
from pipeactor.launch.process import STDERR_LINES
from pipeactor.launch.waiting import until
from pipeactor.protocol import messages as m
from pipeactor.protocol.roster import Roster
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.shared_memory import SharedMemoryPool
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.sockets import descriptors
from pipeactor.transport.sockets.channel import Channel, Peer
from pipeactor.worker.actor import versions
from pipeactor.worker.process import output

logger = logging.getLogger("pipeactor")

_LEAVE_SECONDS = 2.0
_STIR_SECONDS = 0.5
_CLOSED = "the pipeline is closed"


class Cluster:
    """Once a rank is lost, `error` is set, and every request raises it until `replace_lost`."""

    fleet: Fleet
    channel: Channel

    def __init__(
        self, topology: Topology, devices: int, heartbeat_timeout: float, use_mesh: bool = False
    ) -> None:
        self.topology, self.devices = topology, devices
        self.ranks = range(topology.size)
        self.requests = Requests()
        self.roster = Roster(topology.size, versions())
        self.error: PipelineError | None = None
        self.tracing = False
        self.pool: SharedMemoryPool | None = None
        self.on_lost: Callable[[StageLost], None] = lambda error: None
        self.on_stuck: Callable[[int, m.Stuck], None] = lambda rank, report: None
        self._heartbeat_timeout, self._use_mesh = heartbeat_timeout, use_mesh
        self._settings = settings.current()
        self._loop = asyncio.get_running_loop()
        self._lost: set[int] = set()
        self._changed = asyncio.Event()
        self._stderr: dict[int, deque[str]] = defaultdict(lambda: deque(maxlen=STDERR_LINES))
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing: asyncio.Task[None] | None = None
        self._stirring: asyncio.TimerHandle | None = None

    async def launch(self, launcher: Launcher) -> None:
        """Start the processes. `gather` then waits for them."""
        descriptors.make_room(self.topology.size)
        self.fleet = await launcher._open(self.topology, self.devices)
        self.fleet.on_exit = self._on_exit
        if self._closing is not None:  # it found nothing to close yet
            await self.fleet.close(0.0)
            self.check()
        self._stir()
        self.channel = Channel(
            self.fleet.auth, m.CALLER, self._on_message, self._declare_lost, self.fleet.port
        )
        self.channel.generation = secrets.randbits(48)
        self.channel.heartbeat_timeout = self._heartbeat_timeout
        await self.fleet.start(self.ranks, self.channel.address.inbox)

    def _stir(self) -> None:
        """A loop sleeps through a Ctrl-C that hits another thread, or comes as it lies down."""
        self._stirring = self._loop.call_later(_STIR_SECONDS, self._stir)

    async def share_memory(self, ranks: Sequence[int]) -> None:
        """Have these ranks open `pool`, which stays None where ZeroMQ frames have to do."""
        if self.fleet.auth.folder is None or self.topology.shards > 1:
            return
        if self.pool is None and len(ranks) == self.topology.size:
            with contextlib.suppress(OSError):
                self.pool = SharedMemoryPool()
        if (pool := self.pool) is not None:
            opened = await self.ask(lambda id, _: m.Share(id, pool.path), ranks)
            if not all(opened.values()):
                pool.close()  # it lends no more rooms

    async def gather(self, newcomers: Iterable[int]) -> None:
        """Wait until all ranks have joined, introduce them, and start JAX in the new ones."""
        while self.roster.missing():
            self.check()
            self._changed.clear()
            await self._changed.wait()
        topology, members = self.topology, self.roster.members
        await reachability.move_off_loopback(members, self.ask)
        addresses = [(members[rank].inbox, members[rank].heartbeat) for rank in self.ranks]
        shape = (topology.stages, topology.replicas, topology.shards)
        generation, timeout = self.channel.generation, self._heartbeat_timeout
        await self.ask(lambda id, _: m.Connect(id, generation, shape, addresses, timeout))
        worlds = {}
        if topology.shards > 1:
            leaders = [rank for rank in newcomers if rank % topology.shards == 0]
            worlds = await self.ask(lambda id, _: m.Reserve(id), leaders)
        here = (os.path.abspath(sys.path[0]), logging.root.level, output.output_files())
        tracing = self.tracing

        def setup(id: int, rank: int) -> m.Setup:
            world = worlds.get(rank - rank % topology.shards)
            return m.Setup(id, self._settings, self.devices, self._use_mesh, world, *here, tracing)

        await self.ask(setup, newcomers)

    async def replace_lost(self) -> list[int]:
        """Start new processes for the lost ranks and their fellow shards, which it returns."""
        ranks = sorted({r for rank in self._lost for r in self.topology.peers(rank, "shards")})
        for rank in ranks:
            farewell = m.Shutdown(f"rank {rank} was given up as lost, and replaced")
            self.channel.dismiss(rank, farewell)
            self._stderr.pop(rank, None)
        self.roster.strike(ranks)
        self._lost.clear()
        self.error = None
        self.channel.generation += 1
        await self.fleet.start(ranks, self.channel.address.inbox)
        return ranks

    @property
    def is_local(self) -> bool:
        """Whether every rank is on this host."""
        return {hello.host for hello in self.roster.members.values()} <= {os.uname().nodename}

    def check(self) -> None:
        if self.error is not None:
            raise fresh(self.error)

    def ship(self, value: Any, what: str) -> Payload:
        """Code and its data for a rank, pickled unless the rank lives in this process."""
        if (shelf := self.fleet.shelf) is not None:
            shelf[len(shelf)] = value
            return payloads.pack_tree(len(shelf) - 1)
        try:
            return payloads.pack_tree(pickling.dumps(value))
        except Exception as error:
            raise TypeError(f"{what} cannot be pickled for the stages: {error}") from error

    async def ask(
        self,
        request: Callable[[int, int], Any],
        ranks: Iterable[int] | None = None,
        payload: Callable[[int], Payload] | None = None,
    ) -> dict[int, Any]:
        """Send `request(id, rank)` to each rank. Gives the answers, or raises the first failure."""
        self.check()
        id, answers = next(self.requests.ids), {}
        for rank in self.ranks if ranks is None else ranks:
            self.channel.send(rank, request(id, rank), payload(rank) if payload else None)
            answers[rank] = self.requests.expect(id, rank)
        return await self._unpacked(answers)

    async def ask_all_or_none(
        self, request: Callable[[int, int], Any], by_rank: Sequence[Payload]
    ) -> dict[int, Any]:
        """`ask`, for work in which the ranks would wait for one whose message was refused."""
        self.check()
        id = next(self.requests.ids)
        self.channel.send_all((rank, request(id, rank), by_rank[rank]) for rank in self.ranks)
        return await self._unpacked({rank: self.requests.expect(id, rank) for rank in self.ranks})

    async def _unpacked(self, answers: dict[int, asyncio.Future[Payload | None]]) -> dict[int, Any]:
        trees = await asyncio.gather(*answers.values())
        return {
            rank: tree and payloads.unpack_tree(tree)
            for rank, tree in zip(answers, trees, strict=True)
        }

    def tell_all(self, record: Any) -> None:
        if self.error is None:
            for rank in self.ranks:
                self.channel.send(rank, record)

    def start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """A task that `close` cancels and waits for."""
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _on_message(self, message: Message) -> None:
        source, _, record, payload, _ = message
        if type(record) is m.Done:
            self.requests.answer(record.id, source, payload)
        elif type(record) is m.Failed:
            self.requests.answer(record.id, source, Failure(*record.failure).error())
        elif type(record) is m.Hello:
            self._on_hello(record)
        elif type(record) is m.Lost:
            self._declare_lost(record.rank, record.reason)
        elif type(record) is m.Stuck:
            self.on_stuck(source, record)
        elif type(record) is m.Output:
            if record.stream == output.STDERR:
                self._stderr[source].append(record.line)
            if record.show:
                output.show(source, record.stream, record.line)

    def _on_hello(self, hello: m.Hello) -> None:
        if self._closing is not None:
            self.channel.send_once(hello.inbox, m.Shutdown())
        elif reason := self.roster.admit(hello):
            logger.warning("%s", self.roster.refusals[-1])
            self.channel.send_once(hello.inbox, m.Shutdown(f"refused: {reason}"))
        else:
            self.channel.add_peers({hello.rank: Peer(hello.inbox, hello.heartbeat)})
            self.channel.link(hello.rank)
            self._changed.set()

    def _on_exit(self, rank: int) -> None:
        def declare() -> None:
            if generation == self.channel.generation:  # else it has been replaced meanwhile
                self._declare_lost(rank, "its process ended")

        generation = self.channel.generation
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(declare)

    def _declare_lost(self, rank: int, reason: str) -> None:
        if self._closing is None and rank in self.ranks:
            if not self._lost:
                self.start_task(self._mourn(rank, reason))
            self._lost.add(rank)

    async def _mourn(self, rank: int, reason: str) -> None:
        exit_info = await self.fleet.exit_info(rank)
        error = _lost_error(self.topology, rank, reason, exit_info, self._stderr.get(rank, ()))
        self.fail(error)
        self.on_lost(error)

    def fail(self, error: PipelineError) -> None:
        if not isinstance(self.error, PipelineClosed):
            self.error = error
            self.requests.fail_all(error)
            self._changed.set()

    async def close(self) -> None:
        """Ends within about 5 s, whatever the ranks do. Cancelling the wait does not stop it."""
        if self._closing is None:
            self.fail(PipelineClosed(_CLOSED))
            self._closing = self._loop.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        if self._stirring is not None:
            self._stirring.cancel()
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        channel: Channel | None = getattr(self, "channel", None)
        try:
            if channel is not None:
                for rank in self.roster.members:
                    channel.send(rank, m.Shutdown())
                await until(lambda: not set(channel.linked) - self._lost, _LEAVE_SECONDS)
                if stuck := sorted(set(channel.linked) - self._lost):
                    logger.warning("ranks %s did not leave in %g s", stuck, _LEAVE_SECONDS)
        finally:
            try:
                if hasattr(self, "fleet"):
                    # A rank whose sockets have closed is only a moment from its end.
                    orderly = channel and not (channel.linked or self.roster.missing())
                    await self.fleet.close(0.5 if orderly else 0.0)
            finally:
                if channel is not None:
                    channel.close()
                if self.pool is not None:
                    self.pool.close()
        await asyncio.gather(*tasks, return_exceptions=True)


def _lost_error(
    topology: Topology, rank: int, reason: str, exit_info: ExitInfo, forwarded: Sequence[str]
) -> StageLost:
    code = exit_info.exit_code
    if code is not None and code >= 0:
        reason = f"its process ended with exit code {code}"
    elif code is not None:
        name = signal.Signals(-code).name if -code in signal.Signals.__members__.values() else ""
        reason = f"its process was killed by signal {-code} {name}".rstrip()
    stderr = "\n".join(exit_info.stderr or forwarded)
    message = f"{topology.describe(rank)} is lost: {reason}"
    if stderr:
        message += f"\n\nIts last lines of stderr:\n{stderr}"
    stage = topology.coords(rank)[0]
    return StageLost(message, rank=rank, stage=stage, exit_code=code, stderr=stderr)
