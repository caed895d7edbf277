"""Finds the positions at which a model can be cut, and what each would cost.

A position is a number of the trunk's nodes: those before the cut.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pipeactor.core import trees
from pipeactor.frontend.boundary import has_boundary, is_boundary
from pipeactor.frontend.cut.flow import Flow
from pipeactor.frontend.cut.split_trace import SplitTrace
from pipeactor.frontend.traced.tracing import Role
from pipeactor.ir.graph import Op
from pipeactor.plan.cut import TIED_SHARE

_MOST_PLACES = 256


def marked(program: SplitTrace, order: Sequence[Op]) -> set[int]:
    """The positions at a `boundary`, and after each range of a loop that has one in its body."""
    marks = [is_boundary(node.eqn) for node in order]
    looped: dict[int, bool] = {}
    found = set()
    for i, node in enumerate(order):
        if (part := program.range_of(node)) is not None:
            if part.scan not in looped:
                looped[part.scan] = has_boundary(node.eqn)
            if looped[part.scan]:
                found.add(i + 1)
        elif marks[i]:
            found.add(i + 1)
    last = max((i for i, mark in enumerate(marks) if not mark), default=0)
    # The leaves of one call of `boundary` are marked one after another.
    return {position for position in found if position <= last and not marks[position]}


class Candidates:
    """The positions worth trying in a flow's trunk.

    Attributes:
        positions: Any `n` of them make `n + 1` chunks, each with some of the model's main work.
        reads: The origins that each node needs, and at the end the results. A part of the state
            is written where it is first read, so that node needs what the writing does, too.
        readers: For each weight or part of the state, the nodes that read it.
        pinned: For each part of the state that rules positions out, those.
    """

    def __init__(self, flow: Flow, train: bool) -> None:
        self.flow = flow
        trunk, program = flow.trunk, flow.program
        self.work = np.cumsum([0, *(flow.effort(node, train) for node in trunk)], dtype=float)
        self.reads = [set(origins) for origins in flow.reads(trunk)]
        self.pinned: dict[int, range] = {}
        self.sent = flow.crossing(trunk)
        self._add_writes()
        self.readers: dict[int, list[int]] = defaultdict(list)
        for i, origins in enumerate(self.reads):
            for value in origins:
                if value in program.sources and program.sources[value].role is not Role.INPUT:
                    self.readers[value].append(i)
        changes = np.zeros(len(trunk) + 2)
        for value, readers in self.readers.items():
            changes[readers[0] + 1] += (nbytes := trees.nbytes(program.graph.avals[value]))
            changes[readers[-1] + 1] -= nbytes
        self._tied = TIED_SHARE * changes.cumsum()[:-1]
        self.has_boundaries = any(has_boundary(op.eqn) for op in program.trace.graph.ops)
        found = (
            sorted(marked(program, trunk)) if self.has_boundaries else self._between_main_nodes()
        )
        self.positions = [position for position in found if self.sent[position] < math.inf]

    def keep_the_end_whole(self) -> None:
        """Allow no cut after the last layer, which is the last node that reads several weights."""
        flow, avals = self.flow, self.flow.program.graph.avals
        large = {value for value in flow.weights if math.prod(avals[value].shape) > 1}
        last = max(
            (i for i, node in enumerate(flow.trunk) if large & {*node.ins}), default=math.inf
        )
        self.positions = [position for position in self.positions if position <= last]

    def _add_writes(self) -> None:
        flow = self.flow
        made = {value: i for i, node in enumerate(flow.trunk) for value in node.outs}
        first = {v: i for i, origins in reversed(list(enumerate(self.reads))) for v in origins}
        writes = {old: flow.origins([new]) for old, new in flow.program.writes.items()}
        for old, origins in writes.items():
            if old not in first:
                first[old] = max((made.get(v, first.get(v, 0)) for v in origins), default=0)
        pending = list(writes)
        while pending:  # one part of the state may be made from another
            old = pending.pop()
            for other in writes[old] & writes.keys():
                if first[other] > first[old]:
                    first[other] = first[old]
                    pending.append(other)
        for old, origins in writes.items():
            self.reads[first[old]] |= {old, *origins}
            if (last := max((made.get(v, 0) for v in origins), default=0)) > first[old]:
                self.pinned[old] = range(first[old] + 1, last + 1)
                self.sent[first[old] + 1 : last + 1] = math.inf

    def _between_main_nodes(self) -> list[int]:
        """The cheapest position between each two. The latest wins, so a bias stays by its layer."""
        trunk, price = self.flow.trunk, self.sent + self._tied
        tests = (self.flow.is_main, self.flow.reads_weights, self.flow.program.flops_of)
        options = ([i for i, node in enumerate(trunk) if test(node)] for test in tests)
        main: list[int] = next(filter(None, options), [])
        return [b - int(price[b:a:-1].argmin()) for a, b in itertools.pairwise(main)]

    def edges(self, chunks: int) -> tuple[int, ...]:
        """The start, the positions to give the planner, and the end.

        Its search is quadratic, so of very many positions it gets the cheapest of each few.
        """
        step = -(-len(self.positions) // max(_MOST_PLACES, 12 * chunks)) or 1
        runs = (self.positions[i : i + step] for i in range(0, len(self.positions), step))
        return (
            0,
            *(min(reversed(run), key=self.sent.__getitem__) for run in runs),
            len(self.work) - 1,
        )
