"""Finding a model's cut, from one example."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeactor.frontend.boundary import has_boundary
from pipeactor.frontend.cut.assignment import ChunkAssignment
from pipeactor.frontend.cut.candidates import Candidates
from pipeactor.frontend.cut.cut import Cut, Hints
from pipeactor.frontend.cut.flow import Flow, flow_of
from pipeactor.frontend.cut.scans import Bounds, Range, Scans, even_bounds
from pipeactor.frontend.cut.split_trace import SplitTrace
from pipeactor.frontend.layout import Part
from pipeactor.frontend.traced.routing import array_paths
from pipeactor.frontend.traced.tracing import ModelTrace, Role, Source
from pipeactor.ir import cost

_MOST_RANGES = 256
_RANGES_PER_CHUNK = 8


class CutOptions(NamedTuple):
    """A trace, split as finely as a cut might need. `scanned` holds the leaves of its loops."""

    candidates: Candidates
    scanned: set[tuple[Role, int]]
    splits: Mapping[int, Bounds]
    train: bool

    @property
    def most_chunks(self) -> int:
        return len(self.candidates.positions) + 1


def cut_options(trace: ModelTrace, chunks: int, train: bool) -> CutOptions:
    scans = Scans(trace)
    total = sum(cost.flops(op.eqn) for op in trace.graph.ops) if scans.ops else 0
    finest, needed = {}, {}
    for number, op in enumerate(scans.ops):
        length = op.eqn.params["length"]
        finest[number] = even_bounds(length, _MOST_RANGES)
        if scans.rows_of(op) or has_boundary(op.eqn):
            needed[number] = finest[number]
        elif cost.flops(op.eqn) > total / chunks:  # splitting it ties its weights
            needed[number] = even_bounds(length, _RANGES_PER_CHUNK * chunks)
    for splits in (needed, finest):
        sliced, scanned = scans.slicings(splits)
        candidates = Candidates(flow_of(SplitTrace(scans, sliced, splits)), train)
        leaves = {(trace.sources[v].role, trace.sources[v].part.leaf) for v in scanned}
        found = CutOptions(candidates, leaves, splits, train)
        if found.most_chunks >= chunks or needed == finest:
            break
    return found


def find_cut(
    trace: ModelTrace, found: CutOptions, positions: Sequence[int]
) -> tuple[Cut, ChunkAssignment]:
    """The cut at these of the candidates' positions, and the example under it."""
    candidates, flow, chunks = found.candidates, found.candidates.flow, len(positions) + 1
    chunk_of = [bisect.bisect(positions, i) for i in range(len(candidates.reads))]
    holders, merged = _merge(_holders(flow, candidates.reads, chunk_of), found.scanned)
    layouts = {
        role: dataclasses.replace(
            layout,
            parts=tuple(
                tuple(sorted(s.part for s, at in holders.items() if s.role is role and chunk in at))
                for chunk in range(chunks)
            ),
        )
        for role, layout in trace.model.layouts.items()
    }
    total = candidates.work[-1] or 1
    hints = Hints(
        flow.data,
        found.train,
        tuple(float(candidates.work[position] / total) for position in positions),
        _splits(flow, found.splits, chunk_of),
        _readers(flow, chunk_of, {s: m for s, m in merged.items() if len(holders[m]) > 1}),
        frozenset(trace.sources[value].part.leaf for value in flow.program.scans.unused),
    )
    cut = Cut(dataclasses.replace(trace.model, layouts=layouts), hints, trace.x)
    example = ChunkAssignment(cut, trace, None)
    paths = array_paths(trace.x)
    routes = {paths[array]: chunks for array, chunks in example.deliveries.items()}
    return dataclasses.replace(cut, edges=tuple(sorted(example.sent)), routes=routes), example


def _holders(
    flow: Flow, reads: Sequence[set[int]], chunk_of: Sequence[int]
) -> dict[Source, frozenset[int]]:
    """The chunks that read each part of the parameters or the closure; the first for the state."""
    needed: dict[int, set[int]] = defaultdict(set)
    for values, chunk in zip(reads, chunk_of, strict=True):
        for value in values:
            needed[value].add(chunk)
    # A summary is computed as soon as its leaves are there, or else they go to where it is needed.
    deadlines = {value: min(chunks) for value, chunks in needed.items()}
    latest = {}
    for node in reversed(flow.summaries):
        latest[id(node)] = min(deadlines.get(value, chunk_of[-1]) for value in node.outs)
        for value in flow.origins(node.ins):
            deadlines[value] = min(deadlines.get(value, chunk_of[-1]), latest[id(node)])
    for node in flow.summaries:
        origins = flow.origins(node.ins)
        chunk = min(max(min(needed[value], default=0) for value in origins), latest[id(node)])
        for value in origins:
            needed[value].add(chunk)
        needed.update({value: {chunk} for value in node.outs})
    return {
        source: frozenset([min(needed[value])] if source.role is Role.STATE else needed[value])
        for value, source in flow.program.sources.items()
        if source.role not in (Role.INPUT, Role.KEY)
    }


def _merge(
    holders: Mapping[Source, frozenset[int]], scanned: set[tuple[Role, int]]
) -> tuple[dict[Source, frozenset[int]], dict[Source, Source]]:
    """Join neighbouring slices that have the same holders. Also gives what each has become."""
    joined, merged = {}, {}
    for (role, leaf), group in itertools.groupby(holders, lambda s: (s.role, s.part.leaf)):
        slices = list(group)
        held = [holders[source] for source in slices]
        if (role, leaf) not in scanned and role is not Role.STATE and max(map(len, held)) > 1:
            held = [frozenset().union(*held)] * len(held)
        # What nothing reads stays with its neighbour, or on chunk 0, from where any can have it.
        first = next(filter(None, held), frozenset([0]))
        held = list(itertools.accumulate(held, lambda last, own: own or last, initial=first))[1:]
        for chunks, pairs in itertools.groupby(zip(slices, held, strict=True), lambda p: p[1]):
            run = [source for source, _ in pairs]
            part = run[0].part._replace(stop=run[-1].part.stop)
            whole = Source(role, Part(leaf) if len(run) == len(slices) else part)
            joined[whole] = chunks
            merged.update(dict.fromkeys(run, whole))
    return joined, merged


def _splits(flow: Flow, fine: Mapping[int, Bounds], chunk_of: Sequence[int]) -> dict[int, Bounds]:
    """Of the bounds in `fine`, those between two chunks."""
    chunks = {flow.program.range_of(node): chunk_of[i] for i, node in enumerate(flow.trunk)}
    found = {}
    for scan, bounds in fine.items():
        own = {start: chunks.get(Range(scan, start)) for start in bounds[:-1]}
        if inner := [b for a, b in itertools.pairwise(own) if own[a] != own[b]]:
            found[scan] = (0, *inner, bounds[-1])
    return found


def _readers(
    flow: Flow, chunk_of: Sequence[int], tied: Mapping[Source, Source]
) -> dict[Source, tuple[int, ...]]:
    """The ranges of a loop that end up in one chunk will be one reader."""
    sources = flow.program.sources
    readers: dict[Source, dict[object, int]] = defaultdict(dict)
    for i, node in enumerate(flow.trunk):
        for value in flow.origins(node.ins):
            if value in sources and sources[value] in tied:
                part = flow.program.range_of(node)
                reader = (part.scan, chunk_of[i]) if part else i
                readers[tied[sources[value]]][reader] = chunk_of[i]
    return {source: tuple(chunks.values()) for source, chunks in readers.items()}
