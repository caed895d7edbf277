"""The events of all ranks, joined into one record on one clock. No I/O."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeactor.core.topology import Topology
from pipeactor.observe import clocks
from pipeactor.schedules import Kind

PASSES = frozenset(kind.value for kind in Kind)


class Event(NamedTuple):
    """A span or a message, as one rank has recorded it."""

    rank: int
    kind: str
    start: float
    end: float
    detail: dict[str, Any]

    @property
    def label(self) -> str:
        return str(self.detail.get("microbatch", self.detail.get("call", "")))


class Transfer(NamedTuple):
    """A message between two ranks.

    `span` is on the receiver's rank, from the send until all of the message has arrived.
    """

    sender: int
    span: Event
    producer: Event | None
    consumer: Event | None


@dataclass
class Recording:
    """The spans and transfers of all ranks, on one clock.

    Times are seconds since the first span.
    """

    topology: Topology
    chunk_stages: Sequence[int]
    spans: list[Event] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, events: Sequence[Event]) -> None:
        """Take all ranks' events, whose clocks agree up to the error of reading them."""
        shifts = clocks.causal_shifts(_shortest_delays(_messages(events)))
        origin = min((e.start + shifts.get(e.rank, 0.0) for e in events), default=0.0)
        events = [_moved(event, shifts.get(event.rank, 0.0) - origin) for event in events]
        spans = (s for e in events if e.kind not in ("send", "arrive") for s in _by_part(e))
        self.spans = sorted(spans, key=lambda span: (span.start, -span.end))

        passes = [span for span in self.spans if span.kind in PASSES]
        by_key = {_key(span.rank, span.kind, span.detail): span for span in passes}
        by_rank: dict[int, list[Event]] = {}
        for span in passes:
            by_rank.setdefault(span.rank, []).append(span)
            if span.kind == "forward" and span.detail.get("fused"):
                partner = by_key.get(_key(span.rank, "backward", span.detail))
                if partner is not None:
                    partner.detail["fused"] = True
        whole = (_transfer(*pair, by_key, by_rank) for pair in _dated(_messages(events)))
        self.transfers = [part for transfer in whole for part in _parts(transfer, by_key)]
        self.transfers.sort(key=lambda transfer: transfer.span.start)


def _moved(event: Event, by: float) -> Event:
    return event._replace(start=event.start + by, end=event.end + by)


def _by_part(span: Event) -> Iterator[Event]:
    """A pass over a stack or a batch of calls is one program, whose time they share equally."""
    if (calls := span.detail.get("batch")) is not None:
        parts = [{"request": id, "call": call, "batch": len(calls)} for id, call in calls]
    elif (size := span.detail.get("stack")) is not None:
        parts = [{"microbatch": span.detail["microbatch"] + i} for i in range(size)]
    else:
        yield span
        return
    size = len(parts)
    edges = [span.start + (span.end - span.start) * i / size for i in range(size)] + [span.end]
    for i, own in enumerate(parts):
        yield span._replace(start=edges[i], end=edges[i + 1], detail=span.detail | own)


def _messages(events: Sequence[Event]) -> list[tuple[Event, Event]]:
    """Each send with its arrival. One that crossed the edge of the trace is left out."""
    sends = {(e.rank, e.detail["peer"], e.detail["serial"]): e for e in events if e.kind == "send"}
    arrivals = (event for event in events if event.kind == "arrive")
    pairs = ((sends.get((e.detail["peer"], e.rank, e.detail["serial"])), e) for e in arrivals)
    return [(send, arrival) for send, arrival in pairs if send is not None]


def _dated(pairs: Sequence[tuple[Event, Event]]) -> Iterator[tuple[Event, Event]]:
    """A message that lay unnoticed at its receiver gets the shortest delay seen on its way."""
    delays = _shortest_delays(pairs)
    for send, arrival in pairs:
        if arrival.detail.get("noticed late"):
            when = send.start + delays[send.rank, arrival.rank]
            arrival = arrival._replace(start=when, end=when)
        yield send, arrival


def _shortest_delays(pairs: Sequence[tuple[Event, Event]]) -> dict[tuple[int, int], float]:
    delays: dict[tuple[int, int], float] = {}
    for send, arrival in pairs:
        ranks, delay = (send.rank, arrival.rank), arrival.start - send.start
        delays[ranks] = min(delay, delays.get(ranks, delay))
    return delays


def _key(rank: int, kind: str, detail: Mapping[str, Any]) -> tuple[Any, ...]:
    kind = "backward" if kind == Kind.INPUT_GRAD.value else kind
    return rank, kind, *(detail.get(name) for name in ("request", "phase", "piece", "microbatch"))


def _transfer(
    send: Event, arrival: Event, by_key: Mapping[Any, Event], by_rank: Mapping[int, list[Event]]
) -> Transfer:
    detail = {name: value for name, value in send.detail.items() if name not in ("peer", "serial")}
    # Rounding, or a clock that drifts unevenly, can leave a last bit of error.
    span = Event(arrival.rank, "transfer", send.start, max(send.start, arrival.start), detail)
    if "microbatch" not in detail and "call" not in detail:  # a reduction, or the whole batch's
        return Transfer(send.rank, span, None, None)
    kind = "forward" if detail["of"] == "activations" else "backward"
    theirs = by_rank.get(send.rank, [])
    before = bisect.bisect(theirs, send.start, key=lambda span: span.start)
    producer = theirs[before - 1] if before else None
    if producer is not None and "phase" in producer.detail:
        detail["phase"] = producer.detail["phase"]
    return Transfer(send.rank, span, producer, by_key.get(_key(arrival.rank, kind, detail)))


def _parts(transfer: Transfer, by_key: Mapping[Any, Event]) -> Iterator[Transfer]:
    """A stack's message, as one transfer for each of its microbatches."""
    sender, span, producer, consumer = transfer
    if producer is None or (size := producer.detail.get("stack")) is None:
        yield transfer
        return
    for index in range(span.detail["microbatch"], span.detail["microbatch"] + size):
        own = {"microbatch": index, "stack": size, "bytes": span.detail["bytes"] // size}
        ends = (
            end and by_key.get(_key(end.rank, end.kind, end.detail | own))
            for end in (producer, consumer)
        )
        yield Transfer(sender, span._replace(detail=span.detail | own), *ends)
