"""A stage's side of inference: it runs calls, and keeps the state of their sequences."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple

from pipeactor.compute import keys, segments
from pipeactor.compute.segments import Call, Segment, Update
from pipeactor.core import trees
from pipeactor.core.failure import blame
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.plan.lower import plan_visits
from pipeactor.plan.partition import Edge
from pipeactor.protocol.events import Outgoing
from pipeactor.protocol.messages import Done, Infer, OpenPool, Release
from pipeactor.runtime.stage.session import Session, done
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.shared_memory import Block, SharedMemoryPool


class SegmentCall(NamedTuple):
    """A segment that a call must run next, with its arguments."""

    segment: Segment
    x: Flat
    call: Call


Visiting = Generator[SegmentCall, Flat, Outgoing | None]
"""A call on its way through a stage. It is sent each segment's result, and returns its message."""


class CallRunner:
    """Runs the visits of calls to one stage, and keeps the state of their sequences.

    Attributes:
        room: The bytes of the rank's memory that the weights leave.
        calls, programs: How many visits have run, and in how many batches.
    """

    def __init__(self, model: StageModel, stage: int, room: int) -> None:
        self.model, self._visits = model, plan_visits(model.partition, stage)
        self.sequences: dict[int, dict[int, Flat]] = {}
        self.pool: SharedMemoryPool | None = None
        self.room, self.calls, self.programs = room, 0, 0

    def segments_by_visit(self) -> list[list[Segment]]:
        segments, visits = self.model.segments, self._visits.values()
        return [[each for run in visit.runs for each in segments[run.chunk]] for visit in visits]

    def count(self, batch: int) -> None:
        self.calls += batch
        self.programs += 1

    def infer(self, session: Session, request: Infer, payload: Payload) -> Outgoing | None:
        """Run one call by itself."""
        visit = self.visit(session, request, self.receive(session, request, payload))
        self.count(1)
        with session.recorder.span("forward", piece=request.chunk, request=request.id):
            try:
                segment, x, call = next(visit)
                while True:
                    segment, x, call = visit.send(segment(x, call))
            except StopIteration as stop:
                return stop.value

    def receive(self, session: Session, request: Infer, payload: Payload) -> dict[Edge, Payload]:
        """The call's own payload, and those that were sent before it along other edges."""
        visit = self._visits[request.chunk]
        if visit.entry.source == CALLER:
            payload.block = self._block(request.input_block)
        arrived = {visit.entry: payload}
        for recv in visit.receives:
            source = CALLER if recv.peer == CALLER else session.stage_ranks[recv.peer]
            arrived[recv.edge] = session.comm.take(source, request.id, (*recv.edge, 0))
        return arrived

    def visit(self, session: Session, request: Infer, arrived: dict[Edge, Payload]) -> Visiting:
        model, comm, visit = self.model, session.comm, self._visits[request.chunk]
        held = {
            edge: comm.unpack(payload, for_jit=edge.target not in model.plain_chunks)
            for edge, payload in arrived.items()
        }
        call = self._call(request)
        for run in visit.runs:
            y = trees.join(list(map(held.pop, run.reads)))
            for segment in model.segments[run.chunk]:
                y = yield SegmentCall(segment, y, call)
            held.update(zip(run.writes, trees.separate(y, len(run.writes)), strict=True))
        # A program's results are ours alone; a plain layer may reuse its buffers.
        ours = model.layers[run.chunk][-1].jit
        if visit.exit is None:
            if session.shard:  # they all have the same result
                return None
            result = payloads.pack(y, borrow=ours, block=self._block(request.result_block))
            return Outgoing(CALLER, Done(request.id), result)
        for send in visit.sends:
            rank, payload = session.stage_ranks[send.peer], comm.pack(held[send.edge])
            comm.send(rank, request.id, (*send.edge, 0), payload)
        payload = comm.pack(held[visit.exit.edge], borrow=ours)
        request = request._replace(chunk=visit.exit.edge.target, more=False)
        return Outgoing(session.stage_ranks[visit.exit.peer], request, payload)

    def release(self, session: Session, request: Release, _: Any) -> Outgoing:
        if request.chunk == max(self._visits):  # else a call may yet come back to this stage
            self.sequences.pop(request.sequence, None)
        if (exit := self._visits[request.chunk].exit) is None:
            return done(request)
        return Outgoing(session.stage_ranks[exit.peer], request._replace(chunk=exit.edge.target))

    def open_pool(self, session: Session, request: OpenPool, _: Any) -> Outgoing:
        with contextlib.suppress(OSError):
            self.pool = self.pool or SharedMemoryPool(request.address)
        return done(request, self.pool is not None)

    def _block(self, number: int | None) -> Block | None:
        return None if number is None or self.pool is None else self.pool.block(number)

    def _call(self, request: Infer) -> Call:
        model, key = self.model, None
        if model.wants_key and request.key is None:
            key = model.keys.for_call(request.call)
        elif model.wants_key and request.key is not None:
            key = keys.unpack(request.key)
        if request.sequence is None:
            return Call(model.weights.states, key, False, Update.DROP)
        if request.sequence not in self.sequences:
            self._require_room()
            self.sequences[request.sequence] = {
                index: segments.private_copy(state, model.context)
                for index, state in model.weights.states.items()
            }
        return Call(self.sequences[request.sequence], key, False, Update.IN_PLACE)

    def _require_room(self) -> None:
        """Refuse a sequence before the system ends the process for it."""
        leaves = (leaf for state in self.model.weights.states.values() for leaf in state.leaves)
        size, limit = sum(getattr(leaf, "nbytes", 0) for leaf in leaves), self.room * 5 // 6
        if self.sequences and size and (len(self.sequences) + 1) * size > limit:
            with blame("opening a sequence"):
                raise MemoryError(
                    f"the {len(self.sequences)} open sequences have {size / 2**20:.1f} MiB of "
                    "state each on this rank, and one more would pass its limit of "
                    f"{limit / 2**20:.1f} MiB. Close one first, or give "
                    f"max_sequences={len(self.sequences)} so that a new one waits"
                )
