"""Runs one rank's actions of any schedule.

Each action receives and sends its messages whatever happens. After a failure the messages are
empty, so the failure spreads, everything in flight is drained, and no rank waits for ever. A
gradient message goes back even when it has no gradient in it: it is also what stops an earlier
stage from running far ahead.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from pipeactor.compute.chunk import Gradients, Microbatch, TrainingChunk
from pipeactor.compute.objective import LossAccumulator
from pipeactor.compute.segments import Call, Update
from pipeactor.core import trees
from pipeactor.core.failure import Failure
from pipeactor.core.trees import Flat
from pipeactor.plan.lower import Turn
from pipeactor.protocol.messages import Step
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.mailbox import AbandonedError
from pipeactor.worker.session import Session
from pipeactor.worker.stage_model import StageModel

_EMPTY = Payload(b"", [])
_GRADIENTS = b"gradients"


class RefusedError(Exception):
    """The caller no longer wants this step."""


class Executor:
    """After `run`, either `failure` is set, or another rank failed, or the results are complete."""

    def __init__(
        self,
        session: Session,
        model: StageModel,
        chunks: Mapping[int, TrainingChunk],
        step: Step,
        inputs: Sequence[Any],
        targets: Sequence[Any],
    ) -> None:
        self._session, self._keys, self._chunks, self._step = session, model.keys, chunks, step
        self._inputs, self._targets = inputs, targets
        self._ranks = [session.stage_ranks[stage] for stage in model.chunk_stages]
        self._microbatches: dict[tuple[int, int], Microbatch | None] = {}
        self._weightless: set[int] = set()
        self._local: dict[tuple[bool, int, int], Flat | None] = {}
        self.states = dict(model.weights.states)
        train = step.mode != "evaluate"
        self._call = Call(self.states, None, train, Update.REPLACE if train else Update.DROP)
        self.losses = LossAccumulator()
        self.failure: Failure | None = None
        self.draining = False

    def run(self, turns: Sequence[Turn]) -> None:
        for turn in turns:
            received = message = None
            if turn.source is not None:
                received = self._receive(turn, turn.source)
                self.draining |= received is None
            if not self.draining:
                message = self._attempt(turn, received)
            if turn.target is not None:
                self._send(turn, turn.target, message)

    def _attempt(self, turn: Turn, received: Any) -> Any:
        session = self._session
        try:
            if session.barrier.siblings:
                with session.barrier.together():
                    return self._act(turn, received)
            return self._act(turn, received)
        except AbandonedError:
            raise
        except BaseException as error:
            self.failure = Failure.of(error, session.rank, session.topology)
            self.draining = True
            self._microbatches.clear()
            return None

    def _act(self, turn: Turn, received: Any) -> Any:
        session, chunk = self._session, self._chunks[turn.chunk]
        with session.recorder.span(turn.name, piece=turn.chunk, microbatch=turn.microbatch):
            if session.refused == self._step.id:
                raise RefusedError
            if type(received) is Payload:
                for_jit = not (turn.forward and chunk.begins_plain)
                received = session.comm.unpack(received, for_jit=for_jit)
            if turn.forward:
                result = self._forward(turn, chunk, received)
            elif turn.weights_only:
                return self._weight_gradient(turn, chunk)
            else:
                result = self._backward(turn, chunk, received)
            if result is None or turn.target is None or turn.target in self._chunks:
                return result
            return session.comm.pack(result, borrow=True)

    def _forward(self, turn: Turn, chunk: TrainingChunk, received: Flat | None) -> Flat | None:
        step, index, call = self._step, turn.microbatch, self._call
        active: tuple[int, ...] = ()
        if received is None:
            x = trees.flatten(self._inputs[index])
        else:
            x, active = received, _decode(received.leaves.pop())
        if chunk.wants_key:
            key = self._keys.for_microbatch(step.step, step.first_microbatch + index)
            call = call._replace(key=key)
        if turn.target is not None:
            y, microbatch = chunk.forward(x, active, call)
            self._microbatches[turn.chunk, index] = microbatch
            return Flat(y.skeleton, [*y.leaves, _encode(microbatch.active if microbatch else ())])
        targets = trees.flatten(self._targets[index]), step.shares[index]
        y, microbatch = chunk.forward(x, active, call, targets, turn.fuse)
        self._microbatches[turn.chunk, index] = microbatch
        if turn.fuse is not None and microbatch is not None:
            self._session.recorder.open[-1].detail["fused"] = True
        if not self.losses.count(y):
            self._weightless.add(index)
        return None

    def _backward(self, turn: Turn, chunk: TrainingChunk, received: Flat | None) -> Flat:
        take = self._microbatches.get if turn.split else self._microbatches.pop
        microbatch = take((turn.chunk, turn.microbatch))
        gradients: Gradients = {}
        if received is not None:
            gradients = dict(zip(_decode(received.leaves[-1]), received.leaves, strict=False))
        if microbatch is not None:
            gradients = chunk.backward(microbatch, gradients, turn.split)
        if microbatch is None or turn.microbatch in self._weightless:
            gradients = {}
        return Flat(_GRADIENTS, [*gradients.values(), _encode(tuple(gradients))])

    def _weight_gradient(self, turn: Turn, chunk: TrainingChunk) -> None:
        if (microbatch := self._microbatches.pop((turn.chunk, turn.microbatch))) is not None:
            chunk.weight_gradient(microbatch)

    def _receive(self, turn: Turn, source: int) -> Any:
        """A payload, a tree from a chunk on this rank, or None after a failure."""
        tag = (turn.forward, turn.chunk, turn.microbatch)
        if source in self._chunks:
            return self._local.pop(tag)
        session, rank = self._session, self._ranks[source]
        what = "activations" if turn.forward else "gradients"
        with session.recorder.span("wait", reason=what, microbatch=turn.microbatch, source=rank):
            payload = session.comm.take(rank, tag)
        return payload if payload.skeleton else None

    def _send(self, turn: Turn, target: int, message: Any) -> None:
        tag = (turn.forward, target, turn.microbatch)
        if target in self._chunks:
            self._local[tag] = message
            return
        session, rank = self._session, self._ranks[target]
        try:
            session.comm.send(rank, tag, message or _EMPTY, alone=True)
        except ValueError as error:  # the header is too large
            self.failure, self.draining = Failure.of(error, session.rank, session.topology), True
            session.comm.send(rank, tag, _EMPTY, alone=True)


@functools.lru_cache(maxsize=64)
def _encode(positions: tuple[int, ...]) -> int:
    """Positions among a tree's arrays, as the bits of one last leaf."""
    return sum(1 << position for position in positions)


@functools.lru_cache(maxsize=64)
def _decode(bits: int) -> tuple[int, ...]:
    return tuple(i for i, bit in enumerate(reversed(f"{bits:b}")) if bit == "1")
