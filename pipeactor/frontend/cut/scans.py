"""Splitting a `scan` into ranges of its iterations, and finding the leaves that it is over."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from pipeactor.frontend.tracing import ModelTrace, Role
from pipeactor.ir import slicing
from pipeactor.ir.graph import Op, bind
from pipeactor.ir.slicing import AxisRange, Region, Slicing, scan_counts

Bounds = tuple[int, ...]


class Range(NamedTuple):
    """The iterations of the `scan`-th loop that read its stacked operands from `start` on."""

    scan: int
    start: int


class Scans:
    """The loops of a trace that can be cut between their iterations, in order."""

    def __init__(self, trace: ModelTrace) -> None:
        self._trace = trace

        def following(*roles: Role) -> set[int]:
            return trace.dependents(v for v, s in trace.sources.items() if s.role in roles)

        inputs = [v for v, s in trace.sources.items() if s.role is Role.INPUT]
        data = [value for value in inputs if trace.avals[value].ndim]
        self._data = trace.dependents([*data, *trace.effect_results()])
        self._weights = following(Role.PARAM, Role.CLOSED, Role.STATE) - self._data
        varying = following(Role.INPUT, Role.KEY, Role.STATE)
        self.ops = [
            op
            for op in trace.ops
            if op.eqn.primitive.name == "scan"
            and op.eqn.params["length"] > 1
            and not varying.isdisjoint(op.ins)
            and all(isinstance(trace.avals[value], jax.core.ShapedArray) for value in op.ins)
        ]

    def stacked(self, op: Op) -> list[int]:
        """The operands with a row for each iteration that come from weights, and not from data."""
        return [value for value in scanned(op) if value in self._weights]

    def slicings(self, splits: Mapping[int, Bounds]) -> tuple[dict[int, Slicing], set[int]]:
        """How to slice the leaves so that each range reads its own slices, and which are scanned.

        A leaf whose rows are all read one by one, in a Python loop, is sliced too.
        """
        ranges = [
            Region(value, span)
            for scan, bounds in splits.items()
            for value in self.stacked(self.ops[scan])
            for span in Slicing(0, bounds).spans
        ]
        by_scan = self._origins(ranges)
        by_row = {
            value: found
            for value, found in self._origins(self._rows()).items()
            if len(found.spans) == self._trace.avals[value].shape[found.axis]
        }
        return by_row | by_scan, set(by_scan)

    def _rows(self) -> Iterable[Region]:
        for op in self._trace.ops:
            name, params = op.eqn.primitive.name, op.eqn.params
            if name not in ("slice", "unstack") or op.ins[0] not in self._weights:
                continue
            shape = self._trace.avals[op.ins[0]].shape
            if name == "unstack":
                rows = Slicing(params["axis"], tuple(range(shape[params["axis"]] + 1))).spans
            else:
                edges = zip(params["start_indices"], params["limit_indices"], strict=True)
                rows = [AxisRange(axis, *edge) for axis, edge in enumerate(edges)]
                rows = [row for row in rows if row.stop - row.start == 1 < shape[row.axis]][:1]
            yield from (Region(op.ins[0], row) for row in rows)

    def _origins(self, wanted: Iterable[Region]) -> dict[int, Slicing]:
        """The slicing of each leaf of which these regions need only spans."""
        trace = self._trace
        ops = [op for op in trace.ops if not op.eqn.effects and self._data.isdisjoint(op.outs)]
        graph = copy.copy(trace)
        graph.ops = ops
        spans = defaultdict(list)
        for value, span in slicing.plan(graph, list(wanted)).inputs:
            if span and value in self._weights and not self._is_sharded(value, span.axis):
                spans[value].append(span)
        found = {}
        for value, (first, *others) in spans.items():
            edges = {edge for span in (first, *others) for edge in span[1:]}
            bounds = tuple(sorted({0, *edges, trace.avals[value].shape[first.axis]}))
            if len(bounds) > 2 and all(span.axis == first.axis for span in others):
                found[value] = Slicing(first.axis, bounds)
        return found

    def _is_sharded(self, value: int, axis: int) -> bool:
        role, part = self._trace.sources[value]
        spec = self._trace.model.layouts[role].leaves[part.leaf].spec
        return isinstance(spec, jax.P) and axis < len(spec) and spec[axis] is not None

    def split(
        self, splits: Mapping[int, Bounds]
    ) -> tuple[ModelTrace, dict[int, Range], dict[int, Slicing]]:
        """The trace with a loop for each range; the ranges by the ids of these operations; and the
        slicing of each stacked operand that is computed, so that it never has to exist whole.
        """
        old = self._trace
        trace = copy.copy(old)
        trace.avals, trace.constants = list(old.avals), dict(old.constants)
        trace.ops, trace.remats = [], {}
        numbers = {id(self.ops[scan]): scan for scan in splits}
        renamed: dict[int, int] = {}
        ranges: dict[int, Range] = {}
        operands = {}
        for original in old.ops:
            op = original._replace(ins=tuple(renamed.get(value, value) for value in original.ins))
            remats = old.remats[id(original)]
            if (scan := numbers.get(id(original))) is None:
                trace.ops.append(op)
                trace.remats[id(op)] = remats
                continue
            spans = Slicing(0, splits[scan]).spans[:: -1 if op.eqn.params["reverse"] else 1]
            first = len(trace.ops)
            outs = trace.add(lambda *xs, e=op.eqn, s=spans: _in_ranges(e, s, xs), op.ins, remats)
            renamed.update(zip(op.outs, outs, strict=True))
            loops = [new for new in trace.ops[first:] if new.eqn.primitive.name == "scan"]
            ranges |= {id(new): Range(scan, s.start) for new, s in zip(loops, spans, strict=True)}
            for value in self.stacked(original):
                if value not in old.sources and value not in renamed:
                    operands[value] = Slicing(0, splits[scan])
        trace.outputs = [renamed.get(value, value) for value in old.outputs]
        trace.new_state = {i: renamed.get(value, value) for i, value in old.new_state.items()}
        return trace, ranges, operands


def scanned(op: Op) -> Sequence[int]:
    """The operands of a `scan` that have a row for each iteration."""
    return op.ins[sum(scan_counts(op.eqn)) :]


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
