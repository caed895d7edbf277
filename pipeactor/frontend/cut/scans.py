"""Splits a `scan` over stacked layers into ranges of iterations, so that it can span stages."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from pipeactor.frontend.cut.indexed_arrays import IndexedArrays
from pipeactor.frontend.cut.sliced_indexing import SlicedIndexing
from pipeactor.frontend.traced.tracing import ModelTrace, Role
from pipeactor.ir import slicing
from pipeactor.ir.builder import GraphBuilder, rewrite
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import scan_counts
from pipeactor.ir.regions import AxisRange, Region, Slicing

Bounds = tuple[int, ...]


class Range(NamedTuple):
    """The iterations of the `scan`-th loop that read its stacked operands from `start` on."""

    scan: int
    start: int


class Scans:
    """The loops of a trace that can be cut between their iterations, in order.

    Attributes:
        writes: For the value of each leaf of the state, that of its successor.
        unused: The values of the leaves of the state that are neither read nor changed.
    """

    def __init__(self, trace: ModelTrace) -> None:
        self.trace = trace

        def following(*roles: Role) -> set[int]:
            return trace.graph.dependents(v for v, s in trace.sources.items() if s.role in roles)

        inputs = [v for v, s in trace.sources.items() if s.role is Role.INPUT]
        data = [value for value in inputs if trace.graph.avals[value].ndim]
        self._data = trace.graph.dependents([*data, *trace.graph.effect_results()])
        self._weights = following(Role.PARAM, Role.CLOSED, Role.STATE) - self._data
        state, count = following(Role.STATE) - self._data, trace.result.array_count
        leaves = (value for value, source in trace.sources.items() if source.role is Role.STATE)
        self.writes = dict(zip(leaves, trace.graph.outputs[count:], strict=True))
        self.indexed = IndexedArrays(trace.graph, self._weights, state, self.writes)
        self._unread, self.unused = self.indexed.untouched(self.writes)
        varying = following(Role.INPUT, Role.KEY, Role.STATE)
        self.ops = [
            op
            for op in trace.graph.ops
            if op.eqn.primitive.name == "scan"
            and op.eqn.params["length"] > 1
            and not varying.isdisjoint(op.ins)
            and all(isinstance(trace.graph.avals[value], jax.core.ShapedArray) for value in op.ins)
        ]

    def stacked(self, op: Op) -> list[int]:
        """The operands with a row for each iteration that come from weights, and not from data."""
        return [value for value in scanned(op) if value in self._weights]

    def rows_of(self, op: Op) -> list[tuple[int, AxisRange]]:
        """The weights and the state of which each iteration has a row, and where those rows are."""
        every = AxisRange(0, 0, op.eqn.params["length"])
        return [*((value, every) for value in self.stacked(op)), *self.indexed.looped(op)]

    def slicings(self, splits: Mapping[int, Bounds]) -> tuple[dict[int, Slicing], set[int]]:
        """How to slice the leaves so that each range reads its own slices, and which are scanned.

        A leaf whose rows are all read one by one, in a Python loop, is sliced too.
        """
        ranges = [
            Region(value, span.moved(rows.start))
            for scan, bounds in splits.items()
            for value, rows in self.rows_of(self.ops[scan])
            for span in Slicing(rows.axis, bounds).spans
        ]
        by_scan = self._origins([*ranges, *self.indexed.rows.values()])
        by_row = {
            value: found
            for value, found in self._origins(self._rows()).items()
            if len(found.spans) == self.trace.graph.avals[value].shape[found.axis]
        }
        return self._as_written(splits) | by_row | by_scan, set(by_scan)

    def _as_written(self, splits: Mapping[int, Bounds]) -> dict[int, Slicing]:
        """A leaf of the state that is only overwritten, as a prompt does it, goes by its makers."""
        graph, found = self.trace.graph, {}
        if not (unread := self._unread - self.unused):
            return {}
        looped = {
            value: Slicing(0, bounds)
            for scan, bounds in splits.items()
            if self.rows_of(self.ops[scan])
            for value in self.ops[scan].outs[scan_counts(self.ops[scan].eqn)[1] :]
        }
        for made in (*_stacks(graph, self._data), looped):
            slicings = slicing.propagate(graph, made)
            for old in unread:
                if (own := slicings.get(self.writes[old])) is not None:
                    fits = graph.avals[old].shape[own.axis :][:1] == own.bounds[-1:]
                    if fits and not self._is_sharded(old, own.axis):
                        found[old] = own
        return found

    def _rows(self) -> Iterable[Region]:
        for op in self.trace.graph.ops:
            name, params = op.eqn.primitive.name, op.eqn.params
            if name not in ("slice", "unstack") or op.ins[0] not in self._weights:
                continue
            shape = self.trace.graph.avals[op.ins[0]].shape
            if name == "unstack":
                rows = Slicing(params["axis"], tuple(range(shape[params["axis"]] + 1))).spans
            else:
                edges = zip(params["start_indices"], params["limit_indices"], strict=True)
                rows = [AxisRange(axis, *edge) for axis, edge in enumerate(edges)]
                rows = [row for row in rows if row.stop - row.start == 1 < shape[row.axis]][:1]
            yield from (Region(op.ins[0], row) for row in rows)

    def _origins(self, wanted: Iterable[Region]) -> dict[int, Slicing]:
        """The slicing of each leaf of which these regions need only spans."""
        trace = self.trace
        ops = [
            op for op in trace.graph.ops if not op.eqn.effects and self._data.isdisjoint(op.outs)
        ]
        graph = dataclasses.replace(trace.graph, ops=ops)
        spans = defaultdict(list)
        for value, span in slicing.plan(graph, list(wanted)).inputs:
            if span and value in self._weights and not self._is_sharded(value, span.axis):
                spans[value].append(span)
        found = {}
        for value, (first, *others) in spans.items():
            edges = {edge for span in (first, *others) for edge in span[1:]}
            bounds = tuple(sorted({0, *edges, trace.graph.avals[value].shape[first.axis]}))
            if len(bounds) > 2 and all(span.axis == first.axis for span in others):
                found[value] = Slicing(first.axis, bounds)
        return found

    def _is_sharded(self, value: int, axis: int) -> bool:
        role, part = self.trace.sources[value]
        spec = self.trace.model.layouts[role].leaves[part.leaf].spec
        return isinstance(spec, jax.P) and axis < len(spec) and spec[axis] is not None

    def split(
        self, splits: Mapping[int, Bounds], sliced: Mapping[int, Slicing]
    ) -> tuple[Graph, dict[int, Range], dict[int, Slicing]]:
        """The graph with a loop for each range; the ranges by the ids of these operations; and the
        slicing of each stacked operand that is computed, so that it never has to exist whole.

        What indexes one of the leaves in `sliced` is made to work on its own slice.
        """
        graph, is_indexed = self.trace.graph, bool(self.indexed.rows or self.indexed.loops)
        rules = SlicedIndexing(self.indexed, slicing.propagate(graph, sliced) if is_indexed else {})
        numbers = {id(self.ops[scan]): scan for scan in splits}
        whole = {*self.trace.sources, *(value for scan in splits for value in self.ops[scan].outs)}
        ranges: dict[int, Range] = {}
        operands: dict[int, Slicing] = {}

        def replace(builder: GraphBuilder, op: Op, ins: tuple[int, ...]) -> list[int] | None:
            if (scan := numbers.get(id(op))) is None:
                if rules.applies_to_loop(op):
                    return rules.in_ranges(
                        builder, op, ins, [AxisRange(0, 0, op.eqn.params["length"])]
                    )
                return rules.on_slice(builder, op, ins)
            spans = Slicing(0, splits[scan]).spans[:: -1 if op.eqn.params["reverse"] else 1]
            first = len(builder.ops)
            if id(op) in self.indexed.loops:
                outs = rules.in_ranges(builder, op, ins, spans)
            else:
                outs = builder.add_function(lambda *xs: _in_ranges(op.eqn, spans, xs), ins)
            loops = [new for new in builder.ops[first:] if new.eqn.primitive.name == "scan"]
            for loop, span in zip(loops, spans, strict=True):
                ranges[id(loop)] = Range(scan, span.start)
            for value in set(self.stacked(op)) - whole:
                operands[ins[op.ins.index(value)]] = Slicing(0, splits[scan])
            return outs

        return rewrite(graph, replace) if splits or is_indexed else graph, ranges, operands


def scanned(op: Op) -> Sequence[int]:
    """The operands of a `scan` that have a row for each iteration."""
    return op.ins[sum(scan_counts(op.eqn)) :]


def _stacks(graph: Graph, data: set[int]) -> list[dict[int, Slicing]]:
    """The values that are stacked from rows of data, by their number of rows, the fewest first."""
    found: dict[int, dict[int, Slicing]] = defaultdict(dict)
    stacked: set[int] = set()
    for op in graph.ops:
        if op.eqn.primitive.name in ("stack", "concatenate") and op.outs[0] in data:
            axis = op.eqn.params["axis" if "axis" in op.eqn.params else "dimension"]
            count = graph.avals[op.outs[0]].shape[axis]
            if count == len(op.ins) > 1 or not stacked.isdisjoint(op.ins):  # JAX joins in rounds
                found[count][op.outs[0]] = Slicing(axis, tuple(range(count + 1)))
                stacked.update(op.outs)
    return [found[count] for count in sorted(found)]


def even_bounds(length: int, count: int) -> Bounds:
    return tuple(sorted({length * i // count for i in range(count + 1)}))


def _in_ranges(eqn: JaxprEqn, spans: Sequence[AxisRange], operands: Sequence[Any]) -> list[Any]:
    """What the `scan` gives, from one loop for each span, in the order in which they run."""
    fixed, carried = scan_counts(eqn)
    constants, carry = operands[:fixed], operands[fixed : fixed + carried]
    stacked = {}
    for span in spans:
        length = span.stop - span.start
        params = eqn.params | {"length": length, "unroll": min(eqn.params["unroll"], length)}
        xs = map(span.take, operands[fixed + carried :])
        results = bind(eqn.replace(params=params), *constants, *carry, *xs)
        carry, stacked[span] = results[:carried], results[carried:]
    columns = zip(*(stacked[span] for span in sorted(spans)), strict=True)
    return list(itertools.chain(carry, (jax.lax.concatenate(column, 0) for column in columns)))
