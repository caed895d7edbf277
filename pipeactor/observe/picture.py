"""A recording as SVG: what was measured, and beneath it the simulator's ideal."""

from __future__ import annotations

from collections.abc import Sequence

from pipeactor.observe import bubbles, timeline
from pipeactor.observe.bubbles import Comparison
from pipeactor.observe.recording import Event, Recording
from pipeactor.observe.timeline import Arrow, Bar, Panel, Row

_MS = 1000
_FUSED = "forward and backward, fused"


def render(recording: Recording) -> str:
    comparisons = bubbles.compare(recording)
    panels = [_measured(recording, comparisons)]
    if comparisons:
        panels.append(_ideal(comparisons))
    panels += [Panel(note, []) for note in recording.notes]
    return timeline.draw(panels, unit="ms")


def _measured(recording: Recording, comparisons: Sequence[Comparison]) -> Panel:
    topology, stages = recording.topology, recording.chunk_stages
    shaded = {p for s in set(stages) for p in [p for p, at in enumerate(stages) if at == s][1::2]}

    def drawn(event: Event) -> Bar:
        kind = "compile" if event.kind == "load" else event.kind
        label, dark = event.label, event.detail.get("piece") in shaded and kind != "transfer"
        if kind == "forward" and event.detail.get("fused"):
            kind = _FUSED
        return Bar(_MS * event.start, _MS * event.end, kind, label, dark)

    # Each rank has a row for its work, and one beneath for what arrives.
    spans: list[list[Bar]] = [[] for _ in range(2 * topology.size)]
    for event in recording.spans:
        spans[2 * event.rank].append(drawn(event))
    arrows = []
    for sender, event, _, consumer in recording.transfers:
        spans[2 * event.rank + 1].append(drawn(event))
        if consumer is not None:
            arrows.append(
                Arrow(2 * sender, _MS * event.start, 2 * event.rank, _MS * consumer.start)
            )
    names = [name for r in range(topology.size) for name in (topology.describe(r), "arriving")]
    title = "Measured" + _summary([(each.seconds, each.bubble) for each in comparisons])
    return Panel(title, [Row(*row) for row in zip(names, spans, strict=True)], arrows)


def _ideal(comparisons: Sequence[Comparison]) -> Panel:
    rows: dict[str, list[Bar]] = {}
    for each in comparisons:
        drawn = timeline.simulated_panel("", each.schedule, each.ideal).rows
        for (label, spans), timed in zip(drawn, each.ideal.spans, strict=True):
            for span, (action, _, _) in zip(spans, timed, strict=True):
                start, end = (_MS * (each.start + time) for time in (span.start, span.end))
                kind = (
                    _FUSED if span.kind == "forward" and action.piece in each.fused else span.kind
                )
                rows.setdefault(label, []).append(span._replace(start=start, end=end, kind=kind))
    names = " and ".join(dict.fromkeys(each.schedule.name for each in comparisons))
    title = f"Simulated {names}, with the measured mean costs and no delays"
    title += _summary([(each.ideal.makespan, each.ideal.idle_fraction) for each in comparisons])
    return Panel(title, [Row(*row) for row in rows.items()])


def _summary(times_and_bubbles: Sequence[tuple[float, float]]) -> str:
    if not (total := sum(seconds for seconds, _ in times_and_bubbles)):
        return ""
    bubble = sum(seconds * bubble for seconds, bubble in times_and_bubbles) / total
    return f": {_MS * total:.1f} ms of passes, bubble {bubble:.1%}"
