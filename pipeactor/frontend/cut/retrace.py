"""Partitions a model that has been traced again, for another input.

Parameters cannot move after start-up, so each operation goes to the chunk that owns its weights.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pipeactor.frontend.cut import candidates
from pipeactor.frontend.cut.cut import Cut
from pipeactor.frontend.cut.flow import Flow
from pipeactor.frontend.cut.scans import Scans, scanned
from pipeactor.frontend.cut.split_trace import SplitTrace
from pipeactor.frontend.traced.tracing import ModelTrace, Role
from pipeactor.ir.graph import Op
from pipeactor.ir.regions import AxisRange, Slicing
from pipeactor.ir.slicing import propagate

_LEEWAY = 0.05
"""How far a cut may move from the example's to send less, as a share of a chunk's work."""


def program_of(cut: Cut, trace: ModelTrace, movable: Collection[int] = ()) -> SplitTrace:
    """The trace with the cut's slices, and with its loops split to match.

    The leaves of the state in `movable` are sliced as this trace uses them.
    """
    sliced = {}
    for value, (role, part) in trace.sources.items():
        layout = cut.function.layouts.get(role)
        parts = layout.parts_of(part.leaf) if layout else []
        if parts and (axis := parts[0].axis) is not None:
            sliced[value] = Slicing(axis, (0, *(each.stop for each in parts)))
    scans, slicings, splits = Scans(trace), propagate(trace.graph, sliced), {}
    for number, op in enumerate(scans.ops):
        length = op.eqn.params["length"]
        stacked = [(value, AxisRange(0, 0, length)) for value in scanned(op)]
        bounds = {
            min(max(bound - rows.start, 0), length)
            for value, rows in [*stacked, *scans.indexed.looped(op)]
            if value in slicings and slicings[value].axis == rows.axis
            for bound in slicings[value].bounds
        }
        if (hint := cut.hints.splits.get(number)) and (not bounds or hint[-1] == length):
            bounds |= {bound * length // hint[-1] for bound in hint}
        if len(bounds) > 2:
            splits[number] = tuple(sorted(bounds))
    for value, slicing in scans.slicings(splits)[0].items() if movable else ():
        if value in scans.writes and trace.sources[value].part.leaf in movable:
            sliced[value] = slicing
    return SplitTrace(scans, sliced, splits)


def chunks_of(
    cut: Cut, flow: Flow, at: Mapping[int, Sequence[int]], keepers: Mapping[int, int]
) -> dict[int, int]:
    """By id, the chunk of each node of the trunk and of each summary.

    `at` has the chunks that hold each source. No node comes before what it reads; a node may come
    after a leaf that it reads, which is then sent like any other value. `keepers` has the chunk
    that must get the new value of each part of the state, unless that is still open.
    """
    earliest = {value: chunks[0] for value, chunks in at.items()}
    found = {}
    for node in flow.summaries:
        found[id(node)] = max(earliest[value] for value in flow.origins(node.ins))
        earliest.update(dict.fromkeys(node.outs, found[id(node)]))
    limits = _limits(cut, flow, at, keepers, earliest)
    order = flow.trunk
    windows = _windows(order, limits, cut.chunks)
    if any(low > high for low, high in windows):  # it reads the leaves in another order
        order = sorted(order, key=lambda node: limits[id(node)][0])
        windows = _windows(order, limits, cut.chunks)
    positions = _positions(cut, flow, order, windows)
    return found | {id(node): bisect.bisect(positions, i) for i, node in enumerate(order)}


def _limits(
    cut: Cut,
    flow: Flow,
    at: Mapping[int, Sequence[int]],
    keepers: Mapping[int, int],
    earliest: dict[int, int],
) -> dict[int, tuple[int, int]]:
    """For each node, the first chunk that can run it, and the last that should."""
    sources = flow.program.sources
    weights = {v for v, source in sources.items() if source.role in (Role.PARAM, Role.CLOSED)}
    readers = defaultdict(list)
    for node in flow.trunk:
        for value in flow.origins(node.ins) & weights:
            readers[value].append(id(node))
    wishes = defaultdict(list)
    for value, nodes in readers.items():
        before = cut.hints.readers.get(sources[value], ())
        for i, reader in enumerate(nodes):
            if len(before) == len(nodes):
                wishes[reader].append((before[i], before[i]))
            else:
                wishes[reader].append((at[value][0], at[value][-1 if i else 0]))
    written = defaultdict(list)
    for old, keeper in keepers.items():
        for value in flow.origins([flow.program.writes[old]]):
            written[value].append(keeper)
    limits, last_effect = {}, 0
    for node in flow.trunk:
        lows = [earliest[value] for value in flow.origins(node.ins)]
        low = max([0, *lows, *(low for low, _ in wishes[id(node)])])
        if node.eqn.effects:
            low = last_effect = max(low, last_effect)
        highs = [high for _, high in wishes[id(node)]]
        highs += [chunk for value in node.outs for chunk in written.get(value, ())]
        limits[id(node)] = low, max(low, min(highs, default=cut.chunks))
        earliest.update(dict.fromkeys(node.outs, low))
    return limits


def _windows(
    order: Sequence[Op], limits: Mapping[int, tuple[int, int]], chunks: int
) -> list[tuple[int, int]]:
    """For the cut after each chunk, the first and the last position that suit every node."""
    lows, highs = np.array([limits[id(node)] for node in order], int).reshape(-1, 2).T
    return [
        (
            int(np.flatnonzero(highs <= chunk).max(initial=-1)) + 1,
            int(np.flatnonzero(lows > chunk).min(initial=len(order))),
        )
        for chunk in range(chunks - 1)
    ]


def _positions(
    cut: Cut, flow: Flow, order: Sequence[Op], windows: Sequence[tuple[int, int]]
) -> list[int]:
    sent, marked = flow.crossing(order), candidates.marked(flow.program, order)
    efforts = (flow.effort(node, cut.hints.train) for node in order)
    done = np.array(list(itertools.accumulate(efforts, initial=0.0)))
    done /= done[-1] or 1
    positions = [0]
    for (low, high), fraction in zip(windows, cut.hints.fractions, strict=True):
        previous = positions[-1]
        possible = [p for p in range(previous, high + 1) if sent[p] < math.inf]
        # If a ref is in use throughout the window, the cut comes before that.
        options = [p for p in possible if p >= low] or possible[-1:]
        options = [p for p in options if p in marked] or options
        options = [p for p in options if previous < p < len(order)] or options
        distances = {p: abs(done[p] - fraction) for p in options}
        reach = min(distances.values()) + _LEEWAY / cut.chunks
        near = [p for p in options if distances[p] <= reach]
        positions.append(min(near, key=lambda p: (sent[p], -p)))
    return positions[1:]
