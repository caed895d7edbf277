"""The real actor, jobs and handlers in simulated processes, and a launcher that starts them."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from greenlet import getcurrent

from pipeactor.checkpoint.stage.transactions import SaveThread
from pipeactor.core.topology import CALLER, Topology
from pipeactor.frontend.layer_summary import LayerSummary
from pipeactor.inference.stage import CallRunner
from pipeactor.launch.base import Fleet, Launcher
from pipeactor.protocol import messages as m
from pipeactor.protocol.events import Outgoing
from pipeactor.protocol.roster import versions
from pipeactor.runtime.stage.session import Session, done
from pipeactor.stage.actor import Actor
from pipeactor.stage.handlers import Handlers
from pipeactor.stage.jobs import Job, Jobs
from pipeactor.transport.channel import OnLost, OnMessage
from pipeactor.transport.codec.payload import Payload, unpack_tree
from scripts.simulation.computing import Learner
from scripts.simulation.world import Process, World


class InjectedError(Exception):
    pass


class SimulatedWriter(SaveThread):
    """Its jobs run beside the compute thread, and take as long as several steps."""

    def __init__(self, rank: Rank) -> None:
        super().__init__()
        self._rank, self._jobs = rank, deque()

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        self._rank.schedule(30 * self._rank.world.delay(), self._run_next)

    def _run_next(self) -> None:
        self._jobs.popleft()()
        self._rank.wake()

    def wait(self) -> None:
        while self._jobs:
            self._rank.wait()


class SimulatedHandlers(Handlers):
    """The real ones, except for those that would start JAX or make parameters."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        super().__init__(rank, rank.fleet.shelf)

    def _new_writer(self) -> SaveThread:
        return SimulatedWriter(self._rank)

    def _setup(self, session: Session, request: m.Setup, _: Any) -> Outgoing:
        self._rank.compute("starting JAX")
        self._rank.join_world(request.world)
        return done(request, (1 << 30, "cpu"))

    def _load(self, session: Session, request: m.Load, payload: Payload) -> Outgoing:
        self._rank.launch("loading")
        partition, layers, _, self._config, _ = self._shelf[unpack_tree(payload)[0]]
        learner = self._rank.learner = Learner(self._rank, partition, self._config)
        self._model = self._training = self._checkpoints = learner
        self.calls = CallRunner(learner, session.stage, 0)
        self.by_type[m.Infer] = self.calls.infer
        return done(request, (dict.fromkeys(layers, LayerSummary("a layer", jit=True)), {}))

    def _params(self, session: Session, request: m.Params, _: Any) -> Outgoing:
        layers = self._model.partition.layers_on(session.stage)
        return done(request, dict.fromkeys(layers, self._model.learned))


class Rank(Process):
    """One worker. It is also its jobs' queue, on which its simulated thread can block."""

    learner: Learner

    def __init__(self, fleet: SimulatedFleet, rank: int, coordinator: str) -> None:
        super().__init__(fleet.world, rank)
        self.fleet, self.disk = fleet, fleet.disk
        self.must_fail = False
        self._jobs: deque[Job | None] = deque()
        self._shards, self._launches = [self], []
        jobs = Jobs(SimulatedHandlers(self))
        jobs.queue = self
        self.actor = Actor(self, jobs)
        self.actor.at_once[m.Shutdown] = lambda _: self.kill()
        self.actor.at_once[m.Rejoin] = lambda message: fleet.rejoin(self, message.record.rank)
        self.on_message, self.on_lost = self.actor.on_message, self.actor.on_lost
        self.start_thread(jobs.work)
        self._peers[CALLER] = self.world.processes[coordinator]
        hello = m.Hello(rank, versions(), self.address.inbox, "", "simulated", self.pid)
        self.schedule(self.world.delay(), self.send, CALLER, hello)

    def put(self, job: Job | None) -> None:
        self._jobs.append(job)
        self.wake()

    def get(self) -> Job | None:
        while self.alive and not self._jobs:
            self.thread.parent.switch()
        return self._jobs.popleft() if self.alive else None

    def reserve(self) -> str:
        return self.address.inbox

    def join_world(self, name: str | None) -> None:
        if name is not None and self not in self.fleet.worlds[name]:
            self._shards = self.fleet.worlds[name]
            self._shards.append(self)

    def compute(self, name: str) -> None:
        """Work that takes time, and that may raise."""
        if getcurrent() is self.thread:
            self.wake()
            self.wait()
        self.point(f"in {name}")
        if self.must_fail:
            self.must_fail = False
            raise InjectedError(f"injected in {name}")

    def launch(self, name: str) -> None:
        """A program of all shards. As in XLA, nothing frees one that the others have left alone."""
        self.compute(name)
        self.actor.barrier.wait()
        self._launches.append(name)
        for shard in self._shards:
            shard.wake()
        while any(len(shard._launches) < len(self._launches) for shard in self._shards):
            self.wait()
        names = {shard._launches[len(self._launches) - 1] for shard in self._shards}
        self.world.require(len(names) == 1, f"shards launched different programs: {names}")

    def kill(self) -> None:
        if self.alive:
            super().kill()
            self.actor.stop()
            self.world.loop.call_soon(self._resume)  # so that its thread unwinds
            self.world.loop.call_later(self.world.delay(), self.fleet.report_exit, self)


class SimulatedFleet(Fleet, Launcher):
    """It kills only half of the processes that it replaces. The others may wake up later.

    Half of the time it is like `External`: it cannot end a process, and those that stay rejoin.

    Attributes:
        has_spares: While False, nobody starts a rank.
    """

    on_one_host = False

    def __init__(self, world: World) -> None:
        self.world, self.shelf = world, {}
        self.starts_ranks, self.has_spares = world.random.random() < 0.5, True
        self.ranks: dict[int, Rank] = {}
        self._kept: set[int] = set()
        self.disk: dict[str, dict[str, Any]] = defaultdict(dict)
        self.worlds: dict[str, list[Rank]] = defaultdict(list)

    async def _open(self, topology: Topology, devices: int) -> Fleet:
        return self

    def open_channel(self, on_message: OnMessage, on_lost: OnLost) -> Process:
        caller = Process(self.world, CALLER)
        caller.on_message, caller.on_lost = on_message, on_lost
        return caller

    async def start(self, ranks: Sequence[int], coordinator: str) -> None:
        self._coordinator, kept, self._kept = coordinator, self._kept, set()
        for rank in ranks:
            if rank in kept and not self.starts_ranks:
                continue
            old = self.ranks.pop(rank, None)
            if self.has_spares or rank in kept:
                self.ranks[rank] = Rank(self, rank, coordinator)
            if old is not None and self.world.random.random() < 0.5:
                old.kill()

    async def resize(
        self, topology: Topology, moves: Mapping[int, int], gone: Sequence[int]
    ) -> None:
        old, self.ranks, self._kept = self.ranks, {}, set(moves.values())
        if self.starts_ranks:
            for process in old.values():
                process.kill()
            await asyncio.sleep(2)  # until it has seen them end

    def rejoin(self, process: Rank, rank: int) -> None:
        process.kill()
        self.ranks[rank] = Rank(self, rank, self._coordinator)

    def report_exit(self, process: Rank) -> None:
        if self.ranks.get(process.rank) is process:
            self.on_exit(process.rank)

    async def close(self, grace: float) -> None:
        for process in self.world.processes.values():
            if process.rank != CALLER:
                process.kill()
