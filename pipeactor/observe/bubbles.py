"""Measures the pipeline bubble in a recording, and simulates it from the same costs."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from pipeactor import schedules
from pipeactor.observe.recording import PASSES, Event, Recording
from pipeactor.plan.instructions import Plan
from pipeactor.plan.partition import Partition
from pipeactor.plan.steps import plan_step
from pipeactor.schedules import Action, Kind, Schedule, Simulation


class Comparison(NamedTuple):
    """The measured and the simulated bubble.

    One step, or all calls. The bubble is the mean stage's share of time without a pass.
    """

    start: float
    seconds: float
    bubble: float
    schedule: Schedule
    ideal: Simulation
    fused: set[int]
    """The pieces whose forward passes were all fused with their backward passes."""


def compare(recording: Recording) -> list[Comparison]:
    """For each step that was recorded whole, and for the calls, on the first replica and shard.

    A step in two phases has one for each.
    """
    ranks = recording.topology.peers(0, "stages")
    groups: dict[Hashable, list[Event]] = defaultdict(list)
    compilations: dict[int, list[Event]] = defaultdict(list)
    for span in recording.spans:
        if span.rank in ranks and span.kind in PASSES and not span.detail.get("unfinished"):
            request = None if "call" in span.detail else span.detail["request"]
            groups[request, span.detail.get("phase")].append(span)
        elif span.kind == "compile":
            compilations[span.rank].append(span)
    found = []
    for spans in groups.values():
        if (schedule := _schedule(recording, spans)) is not None:
            start = spans[0].start
            seconds = max(span.end for span in spans) - start
            busy = sum(span.end - span.start for span in spans)
            times = [_running_time(span, compilations[span.rank]) for span in spans]
            plan = _plan(schedule, spans[0].detail.get("stack", 1))
            ideal = schedules.simulate(plan, _mean_costs(spans, times))
            bubble = max(1 - busy / (len(ranks) * seconds), 0.0)
            apart = {
                s.detail["piece"] for s in spans if s.kind == "forward" and "fused" not in s.detail
            }
            fused = set(range(schedule.pieces)) - apart
            found.append(Comparison(start, seconds, bubble, schedule, ideal, fused))
    return found


def _schedule(recording: Recording, spans: Sequence[Event]) -> Schedule | None:
    stages, detail = recording.topology.stages, spans[0].detail
    if "call" in detail:
        if len({span.detail["piece"] for span in spans}) != stages:
            return None
        if (pieces := tuple(recording.chunk_stages)) != tuple(range(stages)):
            return None
        count = len({span.detail["call"] for span in spans})
        rows = (tuple(Action(Kind.FORWARD, piece, i) for i in range(count)) for piece in pieces)
        return Schedule("calls", tuple(rows), pieces, count)
    chunks = len(recording.chunk_stages) // stages
    schedule = schedules.build(detail["schedule"], stages, detail["microbatches"], chunks)
    return schedule if len(spans) == sum(map(len, schedule.actions)) else None


def _plan(schedule: Schedule, stack: int) -> Schedule | Plan:
    if stack == 1:
        return schedule
    chain = Partition.of([1] * schedule.pieces, schedule.piece_stages)
    return plan_step(chain, schedule.name, schedule.microbatches, stack)


def _running_time(span: Event, compilations: Sequence[Event]) -> float:
    edges = span.start, span.end
    first, last = (bisect.bisect_left(compilations, t, key=lambda c: c.start) for t in edges)
    return max(span.end - span.start - sum(c.end - c.start for c in compilations[first:last]), 0.0)


def _mean_costs(spans: Sequence[Event], times: Sequence[float]) -> dict[tuple[Kind, int], float]:
    """A fused pair's time lies in its forward span. Unfused pairs say how to share it out."""
    apart: dict[tuple[Kind, int], list[float]] = defaultdict(list)
    fused: dict[tuple[Kind, int], list[float]] = defaultdict(list)
    for span, time in zip(spans, times, strict=True):
        samples = fused if span.detail.get("fused") else apart
        samples[Kind(span.kind), span.detail["piece"]].append(time)
    costs = {key: fmean(samples) for key, samples in (fused | apart).items()}
    if fused and fused.keys() <= apart.keys() and (total := sum(costs[key] for key in fused)):
        measured = sum(fmean(itertools.chain(fused[key], apart[key])) for key in fused)
        costs |= {key: costs[key] * measured / total for key in fused}
    return costs
