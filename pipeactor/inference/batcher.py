"""Continuous batching: queues the inference calls at a stage, and runs like ones together."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from pipeactor.compute.segments import JittedSegment, Segment, TracedSegment
from pipeactor.core.failure import Blame
from pipeactor.core.lru import LruCache
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.inference.batch_programs import BatchPrograms, CallKind, may_gain
from pipeactor.inference.stage import CallRunner, SegmentCall, Visiting
from pipeactor.ir import batching
from pipeactor.plan.batching import Demand, FairQueue
from pipeactor.protocol import messages as m
from pipeactor.protocol.events import Outgoing
from pipeactor.runtime.stage.session import Session
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.mailbox import AbandonedError

_KINDS_KEPT = 256


@dataclass(eq=False)
class _Waiting:
    """A call or a release. A call waits anew before each segment of the stage."""

    session: Session
    request: Any
    payload: Payload | None
    visit: Visiting = field(init=False)
    next: SegmentCall = field(init=False)
    traced: TracedSegment | None = None
    arrays: list[Any] = field(default_factory=list)
    lost_to: Exception | None = None
    """The error of a batch's program, which had already taken this call's state."""


class Batcher:
    """Takes calls without running them, and runs one program at each `run_next`.

    Attributes:
        on_begin, on_end: Told of a request when it is worked on, and when it has left the stage.
    """

    on_begin: Callable[[Any], None]
    on_end: Callable[[Any], None]

    def __init__(self, calls: CallRunner, stages: int, max_batch: int) -> None:
        self._calls, self._max_batch, self.load = calls, max_batch, Demand(stages)
        self.programs = BatchPrograms(calls.model.context.placement, calls.room // 8)
        self._queue: FairQueue[Hashable, _Waiting] = FairQueue()
        self._kinds: LruCache[Hashable, CallKind | None] = LruCache(_KINDS_KEPT)
        self._counted = {_counted_segment(own) for own in calls.segments_by_visit()}
        self._lines: dict[tuple[int, int], deque[_Waiting]] = {}
        """By sequence and chunk, the requests behind the one that is under way."""
        self._unblocked: deque[_Waiting] = deque()
        self._outgoing: list[tuple[Session, Outgoing]] = []

    @property
    def has_calls(self) -> bool:
        return bool(self._queue.waiting)

    def admit(self, session: Session, request: Any, payload: Payload | None) -> None:
        waiting = _Waiting(session, request, payload)
        if request.sequence is not None:
            if (line := self._lines.get((request.sequence, request.chunk))) is not None:
                line.append(waiting)
                return
            self._lines[request.sequence, request.chunk] = deque()
        self._unblocked.append(waiting)
        self._settle()

    def run_next(self) -> None:
        kind = self._queue.next_kind()
        line, size = self._queue.waiting[kind], 1
        count = min(len(line), self.load.fair_batch, self._max_batch)
        if isinstance(kind, CallKind):
            size = self.programs.choose(kind, count, line[0].arrays)
        batch = self._queue.take(kind, min(size, count))
        first, recorder = batch[0], batch[0].session.recorder
        self.on_begin(first.request)
        before, results = recorder.times().busy_s, None
        detail = {"batch": [(each.request.id, each.request.call) for each in batch]}
        if all(each.session.comm.is_current for each in batch) and size > 1:
            assert isinstance(kind, CallKind)
            with recorder.span("forward", piece=first.request.chunk, **detail):
                if (results := self._run_together(kind, size, batch)) is not None:
                    self._count(batch)
                    for each, y in zip(batch, results, strict=True):
                        self._advance(each, y)
        for each in batch if results is None else ():
            with recorder.span("forward", piece=each.request.chunk, request=each.request.id):
                self._count([each])
                self._advance(each, functools.partial(self._run_alone, kind, each))
        self._queue.charge(kind, recorder.times().busy_s - before)
        self._settle()

    def _run_together(
        self, kind: CallKind, size: int, batch: Sequence[_Waiting]
    ) -> list[Flat] | None:
        """None if the program has failed. Each call that still has its state then runs alone."""
        start = time.perf_counter()
        try:
            results = self.programs.run(kind, size, [each.arrays for each in batch])
        except Exception as error:
            self.programs.give_up(kind, size, error)
            for each in batch:
                if any(isinstance(a, jax.Array) and a.is_deleted() for a in each.arrays):
                    each.lost_to = error
            return None
        self.programs.record(kind, size, start)
        return [
            kind.group.outputs(kind.traced.layouts, iter(own), each.next.call)
            for each, own in zip(batch, results, strict=True)
        ]

    def _run_alone(self, kind: Hashable, waiting: _Waiting) -> Flat:
        segment, x, call = waiting.next
        if not isinstance(segment, JittedSegment) or waiting.traced is None:
            return segment(x, call)
        if waiting.lost_to is not None:
            raise Blame(segment.group.where, segment.group.layer) from waiting.lost_to
        start = time.perf_counter()
        y = segment.launch(waiting.traced, waiting.arrays, call)
        if isinstance(kind, CallKind):
            self.programs.record(kind, 1, start)
        return y

    def _count(self, batch: Sequence[_Waiting]) -> None:
        """A call counts once, however many segments the stage has."""
        if batch[0].next.segment in self._counted:
            self._calls.count(len(batch))

    def _advance(self, waiting: _Waiting, y: Flat | Callable[[], Flat] | None) -> None:
        """Take a request to its next segment or its end, given the last one's result, if any."""
        session, request = waiting.session, waiting.request
        try:
            if not session.comm.is_current:
                raise AbandonedError
            session.begin(request.id)
            if type(request) is m.Release:
                self._end(waiting, self._calls.release(session, request, None))
            elif y is None:
                assert waiting.payload is not None
                arrived = self._calls.receive(session, request, waiting.payload)
                waiting.visit, waiting.payload = self._calls.visit(session, request, arrived), None
                self._queue.add(self._meet(waiting, next(waiting.visit)), waiting)
            else:
                self._go_on(waiting, y() if callable(y) else y)
        except StopIteration as stop:
            self._end(waiting, stop.value)
        except BaseException as error:
            failure = None
            with contextlib.suppress(AbandonedError):
                failure = session.fail(error)
            self._end(waiting, failure and Outgoing(CALLER, m.Failed(request.id, failure)))

    def _go_on(self, waiting: _Waiting, y: Flat) -> None:
        """A plain layer may reuse what it has returned, so that never waits uncopied."""
        is_borrowed = not isinstance(waiting.next.segment, JittedSegment)
        kind = self._meet(waiting, waiting.visit.send(y))
        while is_borrowed and not isinstance(kind, CallKind):
            self._count([waiting])
            kind = self._meet(waiting, waiting.visit.send(self._run_alone(kind, waiting)))
        if is_borrowed and isinstance(kind, CallKind):
            placement = kind.group.context.placement
            for i, array in enumerate(
                waiting.arrays[: kind.traced.state.start - len(kind.group.slots)]
            ):
                own = placement.copy(array) if isinstance(array, jax.Array) else copy.copy(array)
                waiting.arrays[i] = own
        self._queue.add(kind, waiting)

    def _meet(self, waiting: _Waiting, next: SegmentCall) -> Hashable:
        """The call's kind at its next segment.

        What cannot be batched is one kind for each segment, so its effects keep their order.
        """
        waiting.next, waiting.traced, kind = next, None, None
        if isinstance(segment := next.segment, JittedSegment):
            waiting.traced, waiting.arrays = segment.traced(next.x, next.call)
            kind = self._kind(segment, waiting.traced)
        return kind or segment

    def _kind(self, segment: JittedSegment, traced: TracedSegment) -> CallKind | None:
        if traced.program not in self._kinds:
            arguments = segment.group, traced, self._max_batch, self._calls.room // 8
            can_batch = batching.can_batch(traced.graph) and may_gain(segment.group, traced)
            self._kinds[traced.program] = CallKind(*arguments) if can_batch else None
        return self._kinds[traced.program]

    def _end(self, waiting: _Waiting, outgoing: Outgoing | None) -> None:
        request = waiting.request
        if outgoing is not None:
            self._outgoing.append((waiting.session, outgoing))
        self.on_end(request)
        if request.sequence is None:
            return
        if line := self._lines[request.sequence, request.chunk]:
            self._unblocked.append(line.popleft())
        else:
            del self._lines[request.sequence, request.chunk]

    def _settle(self) -> None:
        """Send what is finished, and then begin what has been waiting for that."""
        self._send()
        while self._unblocked:
            waiting = self._unblocked.popleft()
            self.on_begin(waiting.request)
            self._advance(waiting, None)
            self._send()
        if not self._calls.sequences:
            self.programs.drop_padding()

    def _send(self) -> None:
        """A batch's messages say that more follow, so that the receiver keeps them together."""
        messages, self._outgoing = self._outgoing, []
        for (session, (to, record, payload)), following in zip(
            messages, [*messages[1:], None], strict=False
        ):
            alike = following and (following[1].to, type(following[1].record)) == (to, type(record))
            # A pull is worth starting at once.
            more = bool(alike and payload and not payload.bulk and hasattr(record, "more"))
            if type(record) is m.Infer:
                record = record._replace(in_flight=round(self.load.calls), more=more)
            elif more:
                record = record._replace(more=True)
            session.comm.tell(to, record, payload, more=more)

    def close(self) -> None:
        self.programs.close()


def _counted_segment(segments: Sequence[Segment]) -> Segment:
    return next((each for each in segments if isinstance(each, JittedSegment)), segments[0])
