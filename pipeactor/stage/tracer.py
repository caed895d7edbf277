"""A rank's record of its spans and arrivals, kept only while the caller traces."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import msgpack

from pipeactor.comm import messages as m
from pipeactor.comm.wire import Message
from pipeactor.stage.jobs import Jobs
from pipeactor.stage.recorder import Span
from pipeactor.stage.session import Session

_EVENTS_KEPT = 200_000


class Tracer:
    """Events are `(kind, start, end, detail)`, on this process's clock.

    A message makes a "send" event at one end and an "arrive" event at the other, with the same
    `serial`. `session` must follow the actor's.
    """

    def __init__(self, session: Session, jobs: Jobs) -> None:
        self.session, self._jobs = session, jobs
        self._events: deque[tuple[str, float, float, dict[str, Any]]] = deque(maxlen=_EVENTS_KEPT)
        session.recorder.on_span = self._on_span
        session.post.channel.on_send = self._on_send

    def stop(self) -> bytes:
        """The events. Spans that are still open end here, and are marked."""
        recorder, now = self.session.recorder, time.perf_counter()
        recorder.on_span = self.session.post.channel.on_send = None
        events = list(self._events)
        for span in list(recorder.open):
            events.append((span.kind, span.start, now, self._detail(span) | {"unfinished": True}))
        return msgpack.packb((len(self._events) == _EVENTS_KEPT, events))

    def on_arrival(self, message: Message) -> None:
        """Before anybody can take the message."""
        received = self.session.post.mailbox.received[message.source]
        if message.source != m.CALLER and (detail := _about(message, received)):
            self._note("arrive", message.source, detail)

    def _on_send(self, to: int, message: Message) -> None:
        if to != m.CALLER and (detail := _about(message, self.session.post.sent[to])):
            if (current := self._jobs.current) is not None:
                detail["request"] = current[0].id
            detail["bytes"] = message.parcel.nbytes if message.parcel else 0
            self._note("send", to, detail)

    def _note(self, kind: str, peer: int, detail: dict[str, Any]) -> None:
        now, detail["peer"] = time.perf_counter(), peer
        self._events.append((kind, now, now, detail))

    def _on_span(self, span: Span, end: float) -> None:
        if span.kind != "wait":
            self._events.append((span.kind, span.start, end, self._detail(span)))

    def _detail(self, span: Span) -> dict[str, Any]:
        detail, (request, _) = span.detail, self._jobs.current or (None, 0.0)
        if type(request) is m.Infer:
            return {**detail, "call": request.call}
        if type(request) is m.Step:
            count = len(request.shares)
            step = {"mode": request.mode, "step": request.step, "microbatches": count}
            return {**detail, **step, "request": request.id}
        return detail


def _about(message: Message, data_count: int) -> dict[str, Any] | None:
    """`data_count` is the number of earlier `Data` messages between the two ranks."""
    record = message.record
    if type(record) is m.Infer:
        serial = (message.epoch, record.id, record.piece)
        return {"serial": serial, "of": "activations", "piece": record.piece, "call": record.call}
    if type(record) is not m.Data:
        return None
    detail = {"serial": (message.epoch, data_count), "of": "reduction"}
    if type(record.tag[0]) is bool:  # the executor's
        forward, detail["piece"], detail["microbatch"] = record.tag
        detail["of"] = "activations" if forward else "gradients"
    return detail
