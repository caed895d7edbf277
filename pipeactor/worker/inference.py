"""A rank's part in inference calls and sequences."""

from __future__ import annotations

import contextlib
from typing import Any

import jax

from pipeactor.compute import segments
from pipeactor.compute.segments import Call, Update
from pipeactor.core import pickling, trees
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.plan.lower import plan_visits
from pipeactor.protocol.events import Outgoing
from pipeactor.protocol.messages import Done, Infer, OpenPool, Release
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.shared_memory import Block, SharedMemoryPool
from pipeactor.worker.session import Session, done
from pipeactor.worker.stage_model import StageModel


class CallRunner:
    """Runs the visits of calls to one stage, and keeps the state of their sequences."""

    def __init__(self, model: StageModel, stage: int) -> None:
        self._model, self._visits = model, plan_visits(model.partition, stage)
        self.sequences: dict[int, dict[int, Flat]] = {}
        self.pool: SharedMemoryPool | None = None

    def infer(self, session: Session, request: Infer, payload: Payload) -> Outgoing | None:
        model, comm, visit = self._model, session.comm, self._visits[request.chunk]
        if visit.entry.source == CALLER:
            payload.block = self._block(request.input_block)
        arrived = {visit.entry: payload}
        for recv in visit.receives:  # these were sent before the call itself
            source = CALLER if recv.peer == CALLER else session.stage_ranks[recv.peer]
            arrived[recv.edge] = comm.take(source, request.id, (*recv.edge, 0))
        with session.recorder.span("forward", piece=request.chunk, request=request.id):
            held = {
                edge: comm.unpack(payload, for_jit=edge.target not in model.plain_chunks)
                for edge, payload in arrived.items()
            }
            call = self._call(request)
            for run in visit.runs:
                y = trees.join(list(map(held.pop, run.reads)))
                for segment in model.segments[run.chunk]:
                    y = segment(y, call)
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
        request = request._replace(chunk=visit.exit.edge.target)
        return Outgoing(session.stage_ranks[visit.exit.peer], request, payload)

    def release(self, session: Session, request: Release, _: Any) -> Outgoing:
        if request.chunk == max(self._visits):  # else a call may yet come back to this stage
            self.sequences.pop(request.sequence, None)
        if (exit := self._visits[request.chunk].exit) is None:
            return done(request)
        return Outgoing(session.stage_ranks[exit.peer], request._replace(chunk=exit.edge.target))

    def open_pool(self, session: Session, request: OpenPool, _: Any) -> Outgoing:
        with contextlib.suppress(OSError):
            self.pool = self.pool or SharedMemoryPool(request.path)
        return done(request, self.pool is not None)

    def _block(self, number: int | None) -> Block | None:
        return None if number is None or self.pool is None else self.pool.block(number)

    def _call(self, request: Infer) -> Call:
        model, key = self._model, None
        if model.wants_key and request.key is None:
            key = model.keys.for_call(request.call)
        elif model.wants_key:
            data, impl = pickling.loads(request.key)
            key = jax.random.wrap_key_data(data, impl=impl)
        if request.sequence is None:
            return Call(model.weights.states, key, False, Update.DROP)
        if request.sequence not in self.sequences:
            self.sequences[request.sequence] = {
                index: segments.private_copy(state, model.context)
                for index, state in model.weights.states.items()
            }
        return Call(self.sequences[request.sequence], key, False, Update.IN_PLACE)
