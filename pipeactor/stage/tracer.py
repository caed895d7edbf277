"""A rank's record of its spans and messages, kept only while the caller traces."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import msgpack

from pipeactor.core.topology import CALLER
from pipeactor.protocol import messages as m
from pipeactor.runtime.stage.recorder import Recorder, Span
from pipeactor.stage.jobs import Jobs
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.records import Data
from pipeactor.transport.sockets.channel import SocketChannel

_EVENTS_KEPT = 200_000
_TRACED = (Data, m.Infer)

RawEvent = tuple[str, float, float, dict[str, Any]]
"""Kind, start, end and detail, on this process's clock."""
Current = tuple[Any, float] | None


class Tracer:
    """Records a rank's events for `Pipeline.trace`.

    A message makes a "send" event at one end and an "arrive" event at the other.

    The two have the same `serial`. To keep tracing cheap, only the makings of events are noted
    until `stop`.
    """

    def __init__(self, channel: SocketChannel, recorder: Recorder, jobs: Jobs) -> None:
        self._channel, self._recorder, self._jobs = channel, recorder, jobs
        self._notes: deque[tuple[Any, ...]] = deque(maxlen=_EVENTS_KEPT)
        recorder.on_span = self._on_span
        channel.on_send = self._on_send

    def stop(self) -> bytes:
        """Whether events were dropped, and the events. Open spans end here, and are marked."""
        recorder, now = self._recorder, time.perf_counter()
        recorder.on_span = self._channel.on_send = None
        unfinished = [_span(span, now, self._jobs.current) for span in list(recorder.open)]
        events = [make(*makings) for make, *makings in list(self._notes)]
        for kind, start, end, detail in unfinished:
            if kind == "compile" or not (kind == "wait" or self._on_shapes()):
                events.append((kind, start, end, {**detail, "unfinished": True}))
        return msgpack.packb((len(self._notes) == _EVENTS_KEPT, events))

    def on_arrival(self, message: Message) -> None:
        """Before anybody can take the message."""
        peer, record = message.source, message.record
        if peer != CALLER and type(record) in _TRACED:
            now, direct_inbox = time.perf_counter(), self._channel.direct_inbox
            late = direct_inbox is not None and direct_inbox.is_late
            self._notes.append((_arrival, late, now, peer, message.generation, record))

    def _on_send(self, peer: int, message: Message) -> None:
        record, payload = message.record, message.payload
        traced = peer != CALLER and type(record) in _TRACED and not self._on_shapes()
        if traced and payload is not None:
            now, more = time.perf_counter(), (self._jobs.current, payload.nbytes)
            self._notes.append((_message, "send", now, peer, message.generation, record, *more))

    def _on_span(self, span: Span, end: float) -> None:
        if span.kind == "compile" or not (span.kind == "wait" or self._on_shapes()):
            self._notes.append((_span, span, end, self._jobs.current))

    def _on_shapes(self) -> bool:
        """Whether the rank only passes shapes through a step, in order to compile it."""
        job = self._jobs.current
        return job is not None and type(job[0]) in (m.WarmUp, m.AnalyzeBatch)


def _span(span: Span, end: float, job: Current) -> RawEvent:
    detail, request = span.detail, job and job[0]
    if type(request) is m.Infer:
        detail = {**detail, "call": request.call}
    elif type(request) is m.Step:
        step = {"mode": request.mode, "step": request.step, "microbatches": len(request.fractions)}
        detail = {**detail, **step, "schedule": request.schedule, "request": request.id}
    return span.kind, span.start, end, detail


def _arrival(late: bool, *makings: Any) -> RawEvent:
    kind, start, end, detail = _message("arrive", *makings)
    return kind, start, end, {**detail, "noticed late": late}


def _message(
    kind: str,
    when: float,
    peer: int,
    generation: int,
    record: Any,
    job: Current = None,
    size: int = 0,
) -> RawEvent:
    detail: dict[str, Any] = {"peer": peer, "of": "reduction"}
    if type(record) is m.Infer:
        detail |= {"of": "activations", "piece": record.chunk, "call": record.call}
        detail["serial"] = generation, record.id, record.chunk
    else:
        detail["serial"] = generation, record.serial
        if type(record.tag[0]) is int:  # an edge, not a team's name
            source, detail["piece"], detail["microbatch"] = record.tag
            detail["of"] = "activations" if source < detail["piece"] else "gradients"
            if detail["microbatch"] < 0:  # it is the whole batch's
                del detail["microbatch"]
    if job is not None:
        detail |= {"request": (record if type(record) is m.Infer else job[0]).id, "bytes": size}
    return kind, when, when, detail
