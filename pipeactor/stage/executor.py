"""Runs one rank's actions of any schedule.

Each action receives and sends its messages whatever happens. After a failure the messages are
empty, so the failure spreads, everything in flight is drained, and no rank waits for ever. A
gradient message goes back even when it has no gradient in it: it is also what stops an earlier
stage from running far ahead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pipeactor import trees
from pipeactor.comm.mailbox import AbandonedError
from pipeactor.comm.messages import Step
from pipeactor.comm.parcel import Parcel
from pipeactor.compute.objective import Tally
from pipeactor.compute.piece import Gradients, Microbatch, TrainingPiece
from pipeactor.compute.segments import Call, Update
from pipeactor.failure import Failure
from pipeactor.schedules import Action, Kind
from pipeactor.stage.model import Model
from pipeactor.stage.session import Session
from pipeactor.trees import Flat

_EMPTY = Parcel(b"", [])
_GRADIENTS = b"gradients"
_BACKWARDS = (Kind.BACKWARD, Kind.INPUT_GRAD)


class RefusedError(Exception):
    """The caller no longer wants this step."""


class Executor:
    """After `run`, either `failure` is set, or another rank failed, or the results are complete."""

    def __init__(
        self,
        session: Session,
        model: Model,
        pieces: Mapping[int, TrainingPiece],
        step: Step,
        inputs: Sequence[Any],
        targets: Sequence[Any],
    ) -> None:
        self._session, self._model, self._pieces, self._step = session, model, pieces, step
        self._inputs, self._targets = inputs, targets
        self._last = len(model.piece_stages) - 1
        self._microbatches: dict[tuple[int, int], Microbatch | None] = {}
        self._weightless: set[int] = set()
        self._local: dict[tuple[bool, int, int], Flat | None] = {}
        self.states = dict(model.weights.states)
        self.tally = Tally()
        self.failure: Failure | None = None
        self.draining = False

    def run(self, actions: Sequence[Action]) -> None:
        for index, action in enumerate(actions):
            kind, piece, microbatch = action
            forward = kind is Kind.FORWARD
            source, target = (piece - 1, piece + 1) if forward else (piece + 1, piece - 1)
            talks = kind is not Kind.WEIGHT_GRAD
            received = message = None
            if talks and 0 <= source <= self._last:
                received = self._receive(forward, source, piece, microbatch)
                self.draining |= received is None
            if not self.draining:
                following = actions[index + 1] if index + 1 < len(actions) else None
                message = self._attempt(action, following, received, target)
            if talks and 0 <= target <= self._last:
                self._send(forward, target, microbatch, message)

    def _attempt(self, action: Action, following: Action | None, received: Any, target: int) -> Any:
        session, (kind, piece, microbatch) = self._session, action
        try:
            with (
                session.lockstep.together(),
                session.recorder.span(kind.value, piece=piece, microbatch=microbatch),
            ):
                if session.refused == self._step.id:
                    raise RefusedError
                if isinstance(received, Parcel):
                    for_jit = kind is not Kind.FORWARD or not self._pieces[piece].begins_plain
                    received = session.post.unpack(received, for_jit=for_jit)
                if kind is Kind.FORWARD:
                    result = self._forward(action, following, received)
                elif kind is Kind.WEIGHT_GRAD:
                    return self._weight_gradient(action)
                else:
                    result = self._backward(action, received)
                if target in self._pieces or not 0 <= target <= self._last:
                    return result
                return session.post.pack(result, borrow=True)
        except AbandonedError:
            raise
        except BaseException as error:
            self.failure = Failure.of(error, session.rank, session.topology)
            self.draining = True
            self._microbatches.clear()
            return None

    def _forward(self, action: Action, following: Action | None, received: Flat | None) -> Flat:
        step, (_, piece, index) = self._step, action
        programs, train = self._pieces[piece], step.mode != "evaluate"
        active: tuple[int, ...]
        if received is None:
            x, active = trees.flatten(self._inputs[index]), ()
        else:
            x, active = Flat(received.skeleton, received.leaves[:-1]), _decode(received.leaves[-1])
        key = None
        if programs.wants_key:
            key = self._model.keys.for_microbatch(step.step, step.first_microbatch + index)
        call = Call(self.states, key, train, Update.REPLACE if train else Update.DROP)
        targets = fuse = None
        if piece == self._last:
            targets = trees.flatten(self._targets[index]), step.shares[index]
            if following and following.kind in _BACKWARDS and following[1:] == action[1:]:
                fuse = following.kind is Kind.INPUT_GRAD
        y, microbatch = programs.forward(x, active, call, targets, fuse)
        self._microbatches[piece, index] = microbatch
        if fuse is not None and microbatch is not None:
            self._session.recorder.open[-1].detail["fused"] = True
        if piece == self._last:
            total, weight, metrics = trees.unflatten(y)
            tally = Tally.of(total, weight, trees.flatten(metrics))
            self.tally.add(tally)
            if tally.weight == 0:
                self._weightless.add(index)
        return Flat(y.skeleton, [*y.leaves, _encode(microbatch.active if microbatch else ())])

    def _backward(self, action: Action, received: Flat | None) -> Flat:
        kind, piece, index = action
        split = kind is Kind.INPUT_GRAD
        microbatch = (self._microbatches.get if split else self._microbatches.pop)((piece, index))
        gradients: Gradients = {}
        if received is not None:
            gradients = dict(zip(_decode(received.leaves[-1]), received.leaves, strict=False))
        if microbatch is not None:
            gradients = self._pieces[piece].backward(microbatch, gradients, split)
        if microbatch is None or index in self._weightless:
            gradients = {}
        return Flat(_GRADIENTS, [*gradients.values(), _encode(tuple(gradients))])

    def _weight_gradient(self, action: Action) -> None:
        microbatch = self._microbatches.pop((action.piece, action.microbatch))
        if microbatch is not None:
            self._pieces[action.piece].weight_gradient(microbatch)

    def _receive(self, forward: bool, source: int, piece: int, microbatch: int) -> Any:
        """A parcel, a tree from a piece on this rank, or None after a failure."""
        if source in self._pieces:
            return self._local.pop((forward, piece, microbatch))
        session, rank = self._session, self._model.rank_of(self._session, source)
        what = "activations" if forward else "gradients"
        with session.recorder.span("wait", reason=what, microbatch=microbatch, source=rank):
            parcel = session.post.take(rank, (forward, piece, microbatch))
        return parcel if parcel.skeleton else None

    def _send(self, forward: bool, piece: int, microbatch: int, message: Any) -> None:
        tag = (forward, piece, microbatch)
        if piece in self._pieces:
            self._local[tag] = message
            return
        session, rank = self._session, self._model.rank_of(self._session, piece)
        try:
            session.post.send(rank, tag, message or _EMPTY, alone=True)
        except ValueError as error:  # the header is too large
            self.failure, self.draining = Failure.of(error, session.rank, session.topology), True
            session.post.send(rank, tag, _EMPTY, alone=True)


def _encode(positions: Sequence[int]) -> int:
    """Positions among a tree's arrays, as the bits of one last leaf."""
    return sum(1 << position for position in positions)


def _decode(bits: int) -> tuple[int, ...]:
    return tuple(i for i, bit in enumerate(reversed(f"{bits:b}")) if bit == "1")
