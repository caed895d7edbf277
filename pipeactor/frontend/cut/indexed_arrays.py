"""Stacked arrays of which each layer reads and writes its own row, such as a KV cache.

As traced, every update gives the whole array anew, which would keep all the layers on one stage.
Once the array is in slices, each operation can work on the slice that has its row.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax

from pipeactor.ir import known_integers
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import scan_counts
from pipeactor.ir.regions import AxisRange, Region
from pipeactor.ir.slicing import indexing
from pipeactor.ir.slicing.indexed_loop import IndexedLoop


class IndexedArrays:
    """Finds the operations and the loops that touch known rows of the state or the weights.

    An array and all its updates have one *anchor*: the part of the state that they end up in, or
    else the array itself. Its slices decide theirs.

    Args:
        weights, state: The values that come from weights or the state, or from the state, and not
            from data.
        writes: For the value of each leaf of the state, that of its successor.

    Attributes:
        loops: By the id of a `scan`.
        rows: By the id of another operation, the row that it touches of its first operand.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Collection[int],
        state: Collection[int],
        writes: Mapping[int, int],
    ) -> None:
        self._graph, self._roots = graph, _roots(graph)
        self._anchors = {
            self._roots.get(new, new): old
            for old, new in writes.items()
            if new in self._roots and graph.avals[new].shape == graph.avals[old].shape
        }
        self.loops: dict[int, IndexedLoop] = {}
        known, uses = known_integers.constants(graph), defaultdict(list)
        for op in graph.ops:
            if known_integers.can_follow(op, graph):
                known_integers.follow(op, graph, known)
            if op.eqn.primitive.name == "scan":
                if not all(isinstance(graph.avals[v], jax.core.ShapedArray) for v in op.ins):
                    continue
                operands = enumerate(op.ins[: sum(scan_counts(op.eqn))])
                positions = [i for i, value in operands if self.anchor(value) in weights]
                if positions:
                    loop = IndexedLoop(op, positions, known)
                    loop.idle = {i for i in loop.idle if self.anchor(op.ins[i]) in state}
                    self.loops |= {id(op): loop} if loop.spans or loop.idle else {}
            elif (found := indexing.rows(op, graph, known)) and self.anchor(op.ins[0]) in state:
                uses[self.anchor(op.ins[0])].append((op, found))
        self.rows: dict[int, Region] = {}
        for anchor, own in uses.items():
            axis = self._looped_axis(anchor) if self.loops else None
            if (axis := _layer_axis(own) if axis is None else axis) is not None:
                spans = (
                    (op, AxisRange(axis, at[axis], at[axis] + 1)) for op, at in own if axis in at
                )
                self.rows |= {id(op): Region(anchor, span) for op, span in spans}

    def anchor(self, value: int) -> int:
        root = self._roots.get(value, value)
        return self._anchors.get(root, root)

    def looped(self, op: Op) -> list[tuple[int, AxisRange]]:
        """The rows of their anchors that all iterations of a `scan` touch by index."""
        spans = self.loops[id(op)].spans if id(op) in self.loops else {}
        return [(self.anchor(op.ins[position]), span) for position, span in spans.items()]

    def untouched(self, writes: Mapping[int, int]) -> tuple[set[int], set[int]]:
        """The leaves of the state that nothing reads, and those of them that stay the same.

        A loop that only carries one along neither reads nor changes it.
        """
        read, same = set[int](), dict[int, int]()
        for op in self._graph.ops:
            idle = self.loops[id(op)].idle if id(op) in self.loops else ()
            read.update(same.get(value, value) for i, value in enumerate(op.ins) if i not in idle)
            for i in idle:
                if (carried := i - scan_counts(op.eqn)[0]) >= 0:
                    same[op.outs[carried]] = same.get(op.ins[i], op.ins[i])
        unread = writes.keys() - read
        return unread, {old for old in unread if same.get(writes[old], writes[old]) == old}

    def _looped_axis(self, anchor: int) -> int | None:
        regions = (region for op in self._graph.ops for region in self.looped(op))
        return next((span.axis for value, span in regions if value == anchor), None)


def _roots(graph: Graph) -> dict[int, int]:
    """For the result of an update or a loop's carry, the array that it began as."""
    roots: dict[int, int] = {}
    for op in graph.ops:
        pairs: Iterator[tuple[int, int]] = iter(())
        if indexing.is_update(op):
            pairs = zip(op.outs, op.ins, strict=False)
        elif op.eqn.primitive.name == "scan":
            fixed, carried = scan_counts(op.eqn)
            pairs = zip(op.outs, op.ins[fixed : fixed + carried], strict=False)
        roots.update({new: roots.get(old, old) for new, old in pairs})
    return roots


def _layer_axis(uses: Sequence[tuple[Op, Mapping[int, int]]]) -> int | None:
    """The axis with the most rows that are visited one after another, and not again later."""
    visits = [rows for op, rows in uses if indexing.is_update(op)] or [rows for _, rows in uses]
    counts = {}
    for axis in sorted({axis for rows in visits for axis in rows}):
        order = [row for row, _ in itertools.groupby(at[axis] for at in visits if axis in at)]
        if len(order) == len(set(order)) > 1:
            counts[axis] = len(order)
    return max(counts, key=counts.__getitem__, default=None)
