"""The compute thread: it takes the rank's requests one at a time, in order."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import jax

from pipeactor.compute.placement import Placement
from pipeactor.core import pickling, settings
from pipeactor.core.failure import Failure, blame
from pipeactor.protocol import messages as m
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.mailbox import AbandonedError
from pipeactor.worker.checkpoints import Checkpoints
from pipeactor.worker.process.world import World
from pipeactor.worker.rank_program import RankProgram
from pipeactor.worker.session import Outgoing, Session, done
from pipeactor.worker.stage_model import StageModel
from pipeactor.worker.training import TrainConfig, Training
from pipeactor.worker.warmup import jobs

Handler = Callable[[Session, Any, Any], Outgoing | None]


class Jobs:
    """`shelf` holds the objects that a caller in the same process hands over unpickled."""

    placement: Placement
    _checkpoints: Checkpoints

    def __init__(self, world: World, shelf: Mapping[int, Any]) -> None:
        self.model: StageModel | None = None
        self.training: Training | None = None
        self.program: RankProgram | None = None
        self.unfinished: dict[int, Any] = {}
        self.current: tuple[Any, float] | None = None
        """The request that is running, and since when."""
        self._world, self._shelf = world, shelf
        self.train_config: TrainConfig | None = None
        self._queue: queue.SimpleQueue[tuple[Session, Any, Payload | None] | None]
        self._queue = queue.SimpleQueue()
        self._settings = contextlib.ExitStack()
        self._stopped = False
        self._handlers: dict[type, Handler] = {
            m.Reserve: lambda session, request, _: done(request, world.reserve()),
            m.Setup: self._setup,
            m.Spawn: self._spawn,
            m.Load: self._load,
            m.Link: self._link,
            m.Measure: lambda *job: jobs.measure(self, *job),
            m.WarmUp: lambda *job: jobs.warm_up(self, *job),
            m.Save: lambda *job: self._checkpoints.save(self.training, *job),
            m.Flush: lambda session, request, _: done(request),
        }
        self.thread = threading.Thread(target=self._work, name="pipeactor-compute", daemon=True)
        self.thread.start()

    def submit(self, session: Session, request: Any, payload: Payload | None) -> None:
        self.unfinished[id(request)] = request
        self._queue.put((session, request, payload))

    def stop(self) -> None:
        self._stopped = True
        self._queue.put(None)
        if self.program is not None:
            self.program.cancel()

    def _work(self) -> None:
        with self._settings:
            while (job := self._queue.get()) is not None and not self._stopped:
                self.current = job[1], time.perf_counter()
                try:
                    self._run(*job)
                except AbandonedError:
                    pass
                except BaseException as error:  # silence would leave the caller waiting
                    self._give_up(job[0], error)
                self.current = None
                del self.unfinished[id(job[1])]
                del job  # hold no request's arrays while idle
        if self.model is not None and self.model.pool is not None:
            self.model.pool.close()
        self.model = self.training = self.program = None
        vars(self).pop("_checkpoints", None)
        self._handlers.clear()

    def _run(self, session: Session, request: Any, payload: Payload | None) -> None:
        comm = session.comm
        if type(request) is m.Connect:
            self._world.host = comm.channel.auth.host
            session.barrier.begin_generation(comm)
        elif comm.generation != comm.channel.generation:
            return
        elif type(request) in (m.Step, m.Restore):
            self._transact(session, request, payload)
        else:
            try:
                with session.barrier.around(request):
                    outgoing = self._handlers[type(request)](session, request, payload)
                if outgoing is not None:
                    comm.tell(*outgoing)
            except BaseException as error:
                failure = Failure.of(error, comm.rank, comm.topology)
                comm.tell(m.CALLER, m.Failed(request.id, failure))

    def _transact(self, session: Session, request: m.Step | m.Restore, payload: Any) -> None:
        """These answer for themselves. If one raises, the other ranks have gone on without us."""
        if isinstance(request, m.Restore):
            self._checkpoints.restore(self.training, session, request)
        else:
            assert self.training is not None
            self.training.step(session, request, payload)

    def _give_up(self, session: Session, error: BaseException) -> None:
        if session.comm.generation == session.comm.channel.generation:
            traceback.print_exc()
        summary = Failure.of(error, session.rank, session.topology).summary
        session.comm.tell(m.CALLER, m.Lost(session.rank, f"it cannot go on after {summary}"))

    def unwrap(self, payload: Payload, what: str) -> Any:
        shipped = payloads.unpack_tree(payload)
        payload.frames.clear()
        with blame(f"unpickling {what}"):
            return self._shelf[shipped] if isinstance(shipped, int) else pickling.loads(shipped)

    def _setup(self, session: Session, request: m.Setup, _: Any) -> Outgoing:
        if hasattr(self, "placement"):  # an interrupted recovery has begun again
            return done(request)
        with blame("starting JAX", argument=True), session.recorder.span("load"):
            self.placement = placement = self._world.start(request, session.topology)
        placement.before_launch = session.barrier.beat
        session.comm.channel.device = placement.device
        self._settings.enter_context(settings.applied_to_thread(request.settings))
        self._settings.enter_context(jax.default_device(placement.device))
        return done(request)

    def _spawn(self, session: Session, request: m.Spawn, payload: Payload) -> Outgoing:
        main = self.unwrap(payload, "the rank program")
        self.program = RankProgram(session)
        result = self.program.run(main, self.placement)
        sent = [session.comm.sent[rank] for rank in range(session.topology.size)]
        with blame("returning the rank program's result"):
            return done(request, (result, sent))

    def _load(self, session: Session, request: m.Load, payload: Payload) -> Outgoing:
        with session.recorder.span("load"):
            layers, self.train_config = self.unwrap(payload, "the layers")
            self.model = model = StageModel(session, request, layers, self.placement)
        # An interrupted recovery loads a rank twice.
        self.training, self._checkpoints = None, Checkpoints(model)
        self._handlers |= {m.Infer: model.infer, m.Release: model.release, m.Params: model.params}
        self._handlers[m.Share] = model.share
        return done(request, (model.entries(), model.weights.checksums))

    def _link(self, session: Session, request: m.Link, payload: Payload) -> Outgoing:
        assert self.model is not None
        self.model.link(session, payloads.unpack_tree(payload))
        if self.train_config is not None:
            self.training = self.training or Training(session, self.model, self.train_config)
            self.training.start_optimizer(session)
        return done(request)
