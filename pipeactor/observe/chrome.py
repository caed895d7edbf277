"""A recording in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pipeactor.observe import bubbles
from pipeactor.observe.recording import Event, Recording

_MICROSECONDS = 1e6


def render(recording: Recording) -> str:
    """One process per rank. Thread 0 computes; the others are lanes for what arrives."""
    topology = recording.topology
    events = [_slice(span, 0) for span in recording.spans]
    for rank in range(topology.size):
        events.append(_name("process_name", rank, 0, topology.describe(rank)))
        events.append(_name("thread_name", rank, 0, "compute"))
    events += _transfers(recording)
    comparisons = [
        {
            "schedule": each.schedule.name,
            "start_s": each.start,
            "measured_s": each.seconds,
            "measured_bubble": each.bubble,
            "simulated_s": each.ideal.makespan,
            "simulated_bubble": each.ideal.idle_fraction,
        }
        for each in bubbles.compare(recording)
    ]
    other = {"bubbles": comparisons, "notes": recording.notes}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": other})


def _transfers(recording: Recording) -> Iterator[dict[str, Any]]:
    # The slices of one thread must nest, and transfers may overlap.
    lanes: dict[int, list[float]] = defaultdict(list)
    for number, (sender, span, producer, consumer) in enumerate(recording.transfers):
        ends = lanes[span.rank]
        lane = next((i for i, end in enumerate(ends) if end < span.start), len(ends))
        if lane == len(ends):
            yield _name("thread_name", span.rank, lane + 1, "arriving")
        ends[lane : lane + 1] = [span.end]
        yield _slice(span._replace(detail={**span.detail, "from": sender}), lane + 1)
        if producer is not None and consumer is not None:
            # An arrow belongs to the slices that its ends lie in.
            arrow = {"name": span.detail["of"], "cat": "transfer", "id": number, "tid": 0}
            leaves, enters = _inside(producer, producer.end), _inside(consumer, consumer.start)
            yield arrow | {"ph": "s", "pid": sender, "ts": leaves}
            yield arrow | {"ph": "f", "bp": "e", "pid": span.rank, "ts": enters}


def _inside(span: Event, edge: float) -> float:
    return _time(edge) + (0.002 if edge == span.start else -0.002)


def _time(seconds: float) -> float:
    return round(seconds * _MICROSECONDS, 3)


def _slice(span: Event, thread: int) -> dict[str, Any]:
    start, end = _time(span.start), _time(span.end)
    return {
        "ph": "X",
        "name": f"{span.kind} {span.label}".strip(),
        "cat": span.kind,
        "pid": span.rank,
        "tid": thread,
        "ts": start,
        "dur": round(end - start, 3),
        "args": span.detail,
    }


def _name(kind: str, rank: int, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": rank, "tid": thread, "args": {"name": name}}
