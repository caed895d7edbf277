"""Rewrites the operations on an indexed array, so that each works on only one of its slices."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from pipeactor.frontend.cut.indexed_arrays import IndexedArrays
from pipeactor.ir.builder import GraphBuilder
from pipeactor.ir.graph import Op
from pipeactor.ir.primitives import scan_counts
from pipeactor.ir.regions import AxisRange, Slicing
from pipeactor.ir.slicing import indexing


class SlicedIndexing:
    """The rules for one rewrite of a graph, in which the anchors have these `slicings`.

    An update still gives the whole array, as a concatenation. But the next operation takes its own
    rows from the pieces, so that is usually left unused.
    """

    def __init__(self, indexed: IndexedArrays, slicings: Mapping[int, Slicing]) -> None:
        self._indexed, self._slicings = indexed, slicings
        self._updated: dict[int, _PiecewiseArray] = {}

    def on_slice(self, builder: GraphBuilder, op: Op, ins: Sequence[int]) -> list[int] | None:
        """An operation on one row. None if it is no such operation, or the array is not sliced."""
        anchor, row = self._indexed.rows.get(id(op), (-1, None))
        if row is None or (slicing := self._slicings.get(anchor)) is None:
            return None
        if (home := next((span for span in slicing.spans if span.contains(row)), None)) is None:
            return None
        array = self._pieces(builder, ins[0], row.axis)
        run = functools.partial(indexing.on_row, op, row.axis, row.start - home.start)
        outs = builder.add_function(lambda *xs: run(xs), [array.take(home), *ins[1:]])
        return [self._whole(array.replaced(home, outs[0]))] if indexing.is_update(op) else outs

    def applies_to_loop(self, op: Op) -> bool:
        """Whether it is a loop that indexes a sliced array, or takes state that it never reads."""
        if (loop := self._indexed.loops.get(id(op))) is None:
            return False
        return bool(loop.idle) or any(a in self._slicings for a, _ in self._indexed.looped(op))

    def in_ranges(
        self, builder: GraphBuilder, op: Op, ins: Sequence[int], spans: Sequence[AxisRange]
    ) -> list[int]:
        """An `IndexedLoop`, as one loop for each span of iterations, in the order given."""
        loop, (fixed, carried) = self._indexed.loops[id(op)], scan_counts(op.eqn)
        arrays = {i: self._pieces(builder, ins[i], rows.axis) for i, rows in loop.spans.items()}
        operands, stacked = list(ins[: fixed + carried]), {}
        for i in loop.idle:  # or it would be sent to every stage
            (operands[i],) = builder.add_function(lambda: jnp.zeros(0), [])
        for span in spans:
            own = {i: span._replace(axis=s.axis).moved(s.start) for i, s in loop.spans.items()}
            args = [arrays[i].take(own[i]) if i in own else v for i, v in enumerate(operands)]
            args += builder.add_function(span.take_each, ins[fixed + carried :])
            jaxpr = loop.traced(span.stop - span.start, tuple(builder.avals[v] for v in args))
            outs = builder.add_jaxpr(jaxpr, args)
            operands[fixed:], stacked[span] = outs[:carried], outs[carried:]
            arrays |= {i: arrays[i].replaced(own[i], operands[i]) for i in own if i >= fixed}
        operands = [ins[i] if i in loop.idle else value for i, value in enumerate(operands)]
        carry = [
            self._whole(arrays[i]) if i in arrays else v
            for i, v in enumerate(operands[fixed:], fixed)
        ]
        columns = zip(*(stacked[span] for span in sorted(spans)), strict=True)
        return [*carry, *(_concatenated(builder, column, 0) for column in columns)]

    def _pieces(self, builder: GraphBuilder, value: int, axis: int) -> _PiecewiseArray:
        array = self._updated.get(value)
        return array if array and array.axis == axis else _PiecewiseArray.of(builder, value, axis)

    def _whole(self, array: _PiecewiseArray) -> int:
        self._updated[value := array.whole()] = array
        return value


class _PiecewiseArray:
    """An array of a graph under construction, as runs of rows that are held by different values."""

    def __init__(self, builder: GraphBuilder, pieces: Sequence[tuple[AxisRange, int, int]]) -> None:
        self._builder, self._pieces = builder, pieces
        """For each run: its span, the value that has it, and the row at which that value begins."""

    @classmethod
    def of(cls, builder: GraphBuilder, value: int, axis: int) -> _PiecewiseArray:
        return cls(builder, [(AxisRange(axis, 0, builder.avals[value].shape[axis]), value, 0)])

    @property
    def axis(self) -> int:
        return self._pieces[0][0].axis

    def take(self, span: AxisRange) -> int:
        """A value with these rows."""
        found = []
        for own, value, first in self._pieces:
            start, stop = max(own.start, span.start) - first, min(own.stop, span.stop) - first
            if stop - start == self._builder.avals[value].shape[span.axis]:
                found.append(value)
            elif start < stop:
                part = AxisRange(span.axis, start, stop)
                found += self._builder.add_function(part.take_each, [value])
        return _concatenated(self._builder, found, span.axis)

    def whole(self) -> int:
        return self.take(AxisRange(self.axis, 0, self._pieces[-1][0].stop))

    def replaced(self, span: AxisRange, value: int) -> _PiecewiseArray:
        """This array, with `value` in the place of these rows."""
        pieces = [(span, value, span.start)]
        for own, holder, first in self._pieces:
            before = own._replace(stop=min(own.stop, span.start))
            after = own._replace(start=max(own.start, span.stop))
            pieces += [(each, holder, first) for each in (before, after) if each.start < each.stop]
        return _PiecewiseArray(self._builder, sorted(pieces))


def _concatenated(builder: GraphBuilder, values: Sequence[int], axis: int) -> int:
    if len(values) == 1:
        return values[0]
    return builder.add_function(lambda *xs: jax.lax.concatenate(xs, axis), values)[0]
