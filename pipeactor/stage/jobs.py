"""The compute thread: it takes the rank's requests in order. Only calls may overtake each other."""

from __future__ import annotations

import contextlib
import queue
import time
import traceback
from typing import Any, NamedTuple

from pipeactor.core.failure import Failure
from pipeactor.core.topology import CALLER
from pipeactor.protocol import commit
from pipeactor.protocol import messages as m
from pipeactor.runtime.stage.session import Session
from pipeactor.stage.handlers import Handlers
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.mailbox import AbandonedError

# These launch no common program, and may reach the shards in different places among the others.
_UNSHARDED = frozenset({m.Reserve, m.Setup, m.Spawn, m.Flush, m.Remove, m.AwaitSave, m.Publish})


class Job(NamedTuple):
    """A request that waits for the compute thread."""

    session: Session
    request: Any
    payload: Payload | None = None


class Jobs:
    """The queue of a rank's requests. Every one is answered, or the rank reports itself lost."""

    def __init__(self, handlers: Handlers) -> None:
        self.handlers = handlers
        self.queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.unfinished: dict[int, Any] = {}
        self.current: tuple[Any, float] | None = None
        """The request that is running, and since when."""
        self._stopped = False
        self._broken = ""

    def submit(self, job: Job) -> None:
        self.unfinished[id(job.request)] = job.request
        self.queue.put(job)

    def stop(self) -> None:
        if (program := self.handlers.program) is not None:
            program.cancel()
        self._stopped = True
        self.queue.put(None)

    def work(self) -> None:
        """The body of the compute thread."""
        while (job := self.queue.get()) is not None and not self._stopped:
            if not self._batched(job):
                self._begin(job.request)
                with contextlib.suppress(AbandonedError):
                    self._run(*job)
                self._end(job.request)
            more = type(job.request) is m.Infer and job.request.more
            del job  # hold no request's arrays while idle
            if (batcher := self.handlers.batcher) is not None and not more:
                while batcher.has_calls and self.queue.empty() and not self._stopped:
                    batcher.run_next()
            self.current = None
        self.handlers.close()

    def _batched(self, job: Job) -> bool:
        """Leave the job to the batcher, unless it is no call or has no other to run with."""
        request, batcher = job.request, self.handlers.batcher
        if batcher is None:
            return False
        if type(request) is m.Infer:
            batcher.load.report(request.in_flight)
            if not (batcher.has_calls or request.more or not self.queue.empty()):
                return False
        if type(request) in (m.Infer, m.Release) and not self._broken:
            batcher.on_begin, batcher.on_end = self._begin, self._end
            batcher.admit(*job)
            return True
        while batcher.has_calls and not self._stopped:  # they came first
            batcher.run_next()
        return False

    def _begin(self, request: Any) -> None:
        self.current = request, time.perf_counter()

    def _end(self, request: Any) -> None:
        del self.unfinished[id(request)]

    def _run(self, session: Session, request: Any, payload: Payload | None) -> None:
        comm, kind = session.comm, type(request)
        if kind is m.Connect:
            session.barrier.begin_generation(comm)
        elif not comm.is_current:
            return
        elif not self._broken:
            session.begin(request.id)
            if kind not in _UNSHARDED:
                session.barrier.begin_job()
            if kind in m.TRANSACTIONS:
                self._transact(session, request, payload)
            else:
                self._answer(session, request, payload)
        if self._broken:  # said for every job, since a restart may have dropped the first report
            comm.tell(CALLER, m.Lost(comm.rank, self._broken))

    def _answer(self, session: Session, request: Any, payload: Payload | None) -> None:
        try:
            if type(request) is m.Infer and request.chunk:
                session.barrier.arrive()
            outgoing = self.handlers.by_type[type(request)](session, request, payload)
            if type(request) not in _UNSHARDED:
                session.barrier.finish()  # a call must go on from all shards or from none
        except BaseException as error:
            if failure := session.fail(error):
                session.comm.tell(CALLER, m.Failed(request.id, failure))
        else:
            if outgoing is not None:
                session.comm.tell(*outgoing)

    def _transact(self, session: Session, request: Any, payload: Payload | None) -> None:
        try:
            transaction = self.handlers.transaction(session, request, payload)
            commit.participate(session.comm, request.id, transaction, session.fail)
        except BaseException as error:
            if not session.comm.is_current or self._stopped:
                return  # a recovery puts every rank right
            # The others have gone on, so this rank must never compute again.
            traceback.print_exc()
            summary = Failure.of(error, session.rank, session.topology).summary
            self._broken = f"it cannot go on after {summary}"
