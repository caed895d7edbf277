"""Running a model's head and its loss on a few tokens at a time, so that no logits exist whole."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.core.signature import is_inexact
from pipeactor.ir import builder, cost, slicing
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import JIT, Category, Cost, name_of, traits_of
from pipeactor.ir.regions import AxisRange, Region
from pipeactor.ir.remat.blocks import is_pure
from pipeactor.ir.rows.analysis import RowAnalysis
from pipeactor.ir.rows.facts import TERM, WHOLE, Axis, Fact, Origin, RowSpan
from pipeactor.ir.rows.microbatch import MicrobatchProgram

_LEAST_WIDENING = 4


class Tail:
    """The widest product with a weight, and all that follows until the values are narrow again.

    Attributes:
        head, hidden: That product, and its other operand.
        own: The operations that depend on it.
        graph: Those, and the ones that make their wide operands, such as one-hot labels.
    """

    def __init__(self, whole: Graph, head: Op, varying: Collection[int], active: Collection[int]):
        self.head, self._varying, self._active = head, varying, active
        (self.hidden,) = (value for value in head.ins if value in varying)
        self._avals, live = whole.avals, whole.ops_for(whole.outputs, effects=True)
        self._later = whole.dependents(head.outs)
        wanted = set(head.outs)
        for op in live:
            if any(value in self._later and self.is_wide(value) for value in op.ins):
                wanted.update(op.outs)
        ops = []
        for op in reversed(live):
            outs = wanted.intersection(op.outs)
            is_view = traits_of(op.eqn).category <= Category.ARRANGEMENT
            if outs & self._later or any(
                self.is_wide(value) if value in varying else is_view for value in outs
            ):
                ops.append(op._replace(remats=()))
                wanted.update(op.ins)
        self.own = [op for op in live if self._later & wanted.intersection(op.outs)]
        made, own = {value for op in ops for value in op.outs}, set(map(id, self.own))
        read = {*whole.outputs, *(value for op in live if id(op) not in own for value in op.ins)}
        inputs = sorted({v for op in ops for v in op.ins} - made - whole.constants.keys())
        outputs = sorted(read & made & self._later)
        self.graph = Graph(whole.avals, whole.constants, ops[::-1], inputs, outputs, whole.inlined)

    @staticmethod
    def of(graph: Graph, varying: Collection[int], active: Collection[int]) -> Tail | None:
        """`varying` are the values that depend on data, and `active` those with a gradient."""
        heads = [
            op
            for op in graph.ops_for(graph.outputs)[::-1]
            if name_of(op.eqn) == "dot_general" and sum(value in varying for value in op.ins) == 1
        ]
        if (head := max(heads, key=lambda op: graph.nbytes(op.outs), default=None)) is None:
            return None
        tail, logits = Tail(graph, head, varying, active), cost.size(graph.avals[head.outs[0]])
        if logits < _LEAST_WIDENING * cost.size(graph.avals[tail.hidden]) or not logits:
            return None
        if any(op is not head and _is_layer(op, varying) for op in tail.own):
            return None
        later = (op for op in graph.ops if not tail._later.isdisjoint((*op.ins, *op.outs)))
        ends_narrow = not any(map(tail.is_wide, tail.graph.outputs))
        return tail if ends_narrow and all(map(is_pure, [*later, *tail.graph.ops])) else None

    def is_wide(self, value: int) -> bool:
        logits = cost.size(self._avals[self.head.outs[0]])
        return cost.size(self._avals[value]) * _LEAST_WIDENING > logits

    def gathered(self, ops: Sequence[Op]) -> list[Op]:
        """`ops`, in an order in which the tail's own are together."""
        own = set(map(id, self.own))
        return sorted(
            ops, key=lambda op: 1 if id(op) in own else 2 * (not self._later.isdisjoint(op.outs))
        )

    @functools.cached_property
    def lengths(self) -> dict[int, int]:
        """The axes of `hidden` that it can be sliced along, and their lengths."""
        if self._inner is not None:
            return self._inner[1].lengths if self._inner[1] else {}
        shape = self._avals[self.hidden].shape
        return {axis: shape[axis] for axis in range(len(shape)) if self._program(axis)}

    def __call__(self, slices: int, *operands: Any) -> list[Any]:
        """What `graph` gives, from a loop whose iterations the backward pass recomputes."""
        if not self.lengths:
            return self.graph(*operands)
        if self._inner is None:
            return self._loop(max(self.lengths, key=self.lengths.__getitem__), slices, operands)
        graph, tail = self._inner
        assert tail is not None
        ops = tail.as_one(tail.gathered(graph.ops_for(graph.outputs)))

        def apply(op: Op, arrays: list[Any]) -> Sequence[Any]:
            return tail(slices, *arrays) if op.eqn is tail.head.eqn else op.apply(arrays)

        return graph.program(ops, graph.inputs, graph.outputs, apply)(*operands)

    def as_one(self, ops: Sequence[Op]) -> list[Op]:
        """`gathered` operations, with one in place of its own. That has the head's equation."""
        one = Op(self.head.eqn, tuple(self.graph.inputs), tuple(self.graph.outputs))
        own = {op.outs for op in self.own}
        return [
            one if op.outs == self.head.outs else op
            for op in ops
            if op.outs not in own or op.outs == self.head.outs
        ]

    @functools.cached_property
    def _inner(self) -> tuple[Graph, Tail | None] | None:
        """If the loss drops tokens, as in `logits[:, :-1]`: a graph that drops them first."""
        graph = self.graph
        spans = {op.outs: span for op in self.own if (span := self._dropping(op))}
        if not spans:
            return None

        def narrowed(*args: Any) -> list[Any]:
            given = dict(zip(graph.inputs, args, strict=True))

            def apply(op: Op, arrays: list[Any]) -> Sequence[Any]:
                if op.outs not in spans:
                    return op.apply(arrays)
                steps = slicing.plan(graph, wanted := [Region(op.ins[0], spans[op.outs])])
                parts = {
                    r: r.span.take(given[r.value]) if r.span else given[r.value]
                    for r in steps.inputs
                }
                return steps.evaluate(graph, parts, wanted)

            return graph(*args, apply=apply)

        new = builder.trace(narrowed, [self._avals[value] for value in graph.inputs], JIT)
        pairs = list(zip(graph.inputs, new.inputs, strict=True))
        varying, active = (
            new.dependents(now for old, now in pairs if old in values)
            for values in (self._varying, self._active)
        )
        tail = Tail.of(new, varying, active)
        if tail is None or any(map(tail._dropping, tail.own)):
            return new, None
        others = new.ops_for([*new.outputs, *tail.graph.inputs], tail.graph.outputs)
        stays_wide = any(v in varying and tail.is_wide(v) for op in others for v in op.outs)
        return new, None if stays_wide else tail

    def _dropping(self, op: Op) -> AxisRange | None:
        """The span, if it slices a wide value along one axis that is not the last."""
        params, shape = (
            op.eqn.params,
            getattr(self._avals[op.ins[0]], "shape", ()) if op.ins else (),
        )
        if name_of(op.eqn) != "slice" or set(params["strides"] or [1]) != {1}:
            return None
        ends = zip(params["start_indices"], params["limit_indices"], strict=True)
        spans = [
            AxisRange(axis, *each) for axis, each in enumerate(ends) if each != (0, shape[axis])
        ]
        is_one = len(spans) == 1 and spans[0].axis < len(shape) - 1
        return spans[0] if is_one and self.is_wide(op.outs[0]) else None

    @functools.cached_property
    def _jaxpr(self) -> Any:
        return jax.make_jaxpr(self.graph)(*(self._avals[value] for value in self.graph.inputs))

    def _program(self, axis: int) -> tuple[RowAnalysis, MicrobatchProgram] | None:
        """The analysis of rows, with that axis of `hidden` for the rows."""
        length = self._avals[self.hidden].shape[axis]
        contracted = self.head.eqn.params["dimension_numbers"][0][self.head.ins.index(self.hidden)]
        if length < 2 or axis in contracted or self.hidden not in self.graph.inputs:
            return None

        def fact(value: int) -> Fact:
            if value == self.hidden:
                return Fact(Origin.ROWS, Axis(axis), active=value in self._active)
            kind = Origin.WEIGHTS if value in self._active else Origin.DATA
            return Fact(kind, active=value in self._active)

        analysis = RowAnalysis(self._jaxpr, list(map(fact, self.graph.inputs)), length)
        facts = [analysis.facts[value] for value in analysis.outputs]
        if analysis.terms or any(each.kind not in (Origin.ROWS, Origin.SUM) for each in facts):
            return None
        wanted = [(value, each.view) for value, each in zip(analysis.outputs, facts, strict=True)]
        return analysis, MicrobatchProgram(analysis, wanted)

    def _loop(self, axis: int, slices: int, operands: Sequence[Any]) -> list[Any]:
        found, rows = self._program(axis), self.lengths[axis]
        assert found is not None
        analysis, program = found
        given, avals = dict(zip(analysis.inputs, operands, strict=True)), analysis.avals
        views = [analysis.facts[value].view for value in analysis.outputs]
        # Sums over the slices, those of gradients too, are taken in float32 or wider.
        arrays = [_widened(given[value]) for value, _ in program.needs]

        def one(size: int, start: Any) -> list[Any]:
            span = RowSpan(start, size, rows)
            pairs = zip(program.needs, arrays, strict=True)
            own = (_narrowed(span.view_of(a, view), avals[v]) for (v, view), a in pairs)
            return list(map(_widened, program(span, *own)))

        size = -(-rows // slices)
        count, rest = divmod(rows, size)
        body = jax.checkpoint(functools.partial(one, size), prevent_cse=False)
        made = jax.lax.map(body, size * jnp.arange(count, dtype=jnp.int32))
        last = jax.checkpoint(lambda: one(rest, jnp.int32(rows - rest)))() if rest else None
        results = []
        for i, (value, view) in enumerate(zip(analysis.outputs, views, strict=True)):
            parts = [made[i], last[i][None]] if last else [made[i]]
            if view is TERM:
                whole = jnp.concatenate(parts).sum(0, dtype=parts[0].dtype)
            else:
                assert view is not WHOLE and isinstance(view, Axis)
                whole = _joined(parts, [size, rest], view).reshape(avals[value].shape)
            results.append(_narrowed(whole, avals[value]))
        return results


def _is_layer(op: Op, varying: Collection[int]) -> bool:
    reads_weight = traits_of(op.eqn).cost is Cost.PRODUCT and not all(v in varying for v in op.ins)
    return reads_weight or name_of(op.eqn) == "scan"


def _joined(parts: Sequence[Any], sizes: Sequence[int], axis: Axis) -> Any:
    """From stacks of slices with that many rows each, the whole with its rows on their own axis."""
    apart = []
    for stack, size in zip(parts, sizes, strict=False):
        shape = axis.unmerged(stack.shape[1:], size)
        moved = jnp.moveaxis(stack.reshape(len(stack), *shape), 0, axis.dim + 1)
        apart.append(jax.lax.collapse(moved, axis.dim + 1, axis.dim + 3))
    return jnp.concatenate(apart, axis.dim + 1)


def _widened(array: Any) -> Any:
    array = jnp.asarray(array)
    return array.astype(jnp.float32) if is_inexact(array) and array.dtype.itemsize < 4 else array


def _narrowed(array: Any, aval: Any) -> Any:
    return array if array.dtype == aval.dtype else array.astype(aval.dtype)
