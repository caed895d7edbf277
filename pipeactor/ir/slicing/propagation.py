"""Propagates the slicing of a graph's inputs to the values that are made from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from pipeactor.ir.builder import bodies
from pipeactor.ir.dimensions import Dimension, dimensions
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import JIT, Axes, Category, jaxprs_in, name_of, scan_counts, traits_of
from pipeactor.ir.regions import AxisRange, Slicing
from pipeactor.ir.slicing import concatenation

WITH_BODIES = JIT | {"cond", "scan"}

Slicings = Sequence[Slicing | None]


def propagate(graph: Graph, inputs: Mapping[int, Slicing]) -> dict[int, Slicing]:
    """`inputs`, and each value whose slices follow from their slices one by one."""
    return _propagate(graph, inputs)[0]


def _propagate(graph: Graph, inputs: Mapping[int, Slicing]) -> tuple[dict[int, Slicing], bool]:
    """Also whether the slices stay apart throughout."""
    sliced, apart = dict(inputs), True
    for op in graph.ops:
        ins = [sliced.get(value) for value in op.ins]
        if any(ins):
            outs = _follow(graph, op, ins)
            apart &= outs is not None
            sliced.update(
                {v: slicing for v, slicing in zip(op.outs, outs or (), strict=False) if slicing}
            )
    return sliced, apart


def sliceable_dimensions(eqn: JaxprEqn) -> list[Dimension]:
    """Those of an operation that JAX itself defines, with no body and no layout of the whole."""
    traits = traits_of(eqn)
    if traits.category is Category.OPAQUE or traits.axes is Axes.CONSTRAINT:
        return []
    # The newer form of a primitive has its operands' shapes among its parameters.
    is_plain = name_of(eqn) == eqn.primitive.name and not eqn.effects and not any(jaxprs_in(eqn))
    return dimensions(eqn) if is_plain else []


def shared_dimension(
    op: Op, avals: Sequence[Any], ins: Slicings
) -> tuple[Dimension, tuple[int, ...]] | None:
    """The dimension along which all of the sliced operands are sliced alike, and the bounds."""
    for dimension in sliceable_dimensions(op.eqn):
        found = {
            dimension.indices(s.axis, avals[value], s.bounds) if s.axis == axis else None
            for value, axis, s in zip(op.ins, dimension.ins, ins, strict=True)
            if s is not None
        }
        if len(found) == 1 and (bounds := found.pop()):
            return dimension, bounds
    return None


def _follow(graph: Graph, op: Op, ins: Slicings) -> Slicings | None:
    """The slicing of each result. None if the operation needs several slices at once."""
    name = op.eqn.primitive.name
    if name in WITH_BODIES and not op.eqn.effects:
        if name == "scan":
            return _follow_scan(graph, op, ins)
        return _follow_branches(bodies(graph, op.eqn), ins[name == "cond" :])
    if shared := shared_dimension(op, graph.avals, ins):
        dimension, bounds = shared
        if dimension.combine is not None:
            return None
        return [
            Slicing(axis, tuple(b * graph.avals[v].shape[axis] // dimension.size for b in bounds))
            for v, axis in zip(op.outs, dimension.outs, strict=True)
            if axis is not None
        ]
    if ins[0] and (sources := concatenation.cuts(op, ins[0].axis)):
        return [_within(ins[0], source) for source in sources]
    return None


def _within(slicing: Slicing, span: AxisRange) -> Slicing | None:
    inner = [bound - span.start for bound in slicing.bounds if span.start < bound < span.stop]
    return Slicing(span.axis, (0, *inner, span.stop - span.start)) if inner else None


def _follow_branches(branches: Sequence[Graph], ins: Slicings) -> Slicings | None:
    results = []
    for body in branches:
        sliced, apart = _propagate(body, {v: s for v, s in zip(body.inputs, ins, strict=True) if s})
        if not apart:
            return None
        results.append([sliced.get(value) for value in body.outputs])
    return _merge(results)


def _merge(alternatives: Sequence[Slicings]) -> Slicings | None:
    found = [set(filter(None, column)) for column in zip(*alternatives, strict=True)]
    return None if any(len(each) > 1 for each in found) else [min(f, default=None) for f in found]


def _follow_scan(graph: Graph, op: Op, ins: Slicings) -> Slicings | None:
    constants, carried = scan_counts(op.eqn)
    carry: Slicings = ins[constants : constants + carried]
    stacked = ins[constants + carried :]
    if any(slicing and slicing.axis == 0 for slicing in stacked):
        if carried or len(set(filter(None, stacked))) > 1 or any(ins[:constants]):
            return None
        return [next(filter(None, stacked))] * len(op.outs)
    body = bodies(graph, op.eqn)
    while True:
        outs = _follow_branches(body, [*ins[:constants], *carry, *_shifted(stacked, -1)])
        if outs is None or (merged := _merge([carry, outs[:carried]])) is None:
            return None
        if merged == carry:
            return [*carry, *_shifted(outs[carried:], 1)]
        carry = merged


def _shifted(slicings: Slicings, axes: int) -> Slicings:
    return [slicing and Slicing(slicing.axis + axes, slicing.bounds) for slicing in slicings]
