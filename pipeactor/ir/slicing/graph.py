"""A pass that makes a graph take and return the slices of stacked values separately."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.ir.builder import GraphBuilder
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.regions import Region, Slicing
from pipeactor.ir.slicing.planner import Gather, Planner
from pipeactor.ir.slicing.propagation import propagate
from pipeactor.ir.slicing.steps import SliceStep


@dataclass(frozen=True, eq=False, repr=False)
class SlicedGraph(Graph):
    """What `slice_graph` gives: a graph, and how it came from the original one.

    Attributes:
        slicings: The original's values that are in slices.
        values: The value here of each region of the original's values that is computed.
        origins: By the id of an operation, the original one that it is, or is a part of.
        joined: The values that meet others from other slices: partial results of a reduction over
            the sliced axis, and copies of the slices in `gathers`. Nothing else reads them.
        gathers: The sliced values that had to be put together, and for which primitive.
    """

    slicings: Mapping[int, Slicing]
    values: Mapping[Region, int]
    origins: Mapping[int, Op]
    joined: frozenset[int]
    gathers: list[Gather]


def slice_graph(
    graph: Graph,
    sliced: Mapping[int, Slicing],
    outputs: Mapping[int, Slicing | None] | None = None,
) -> SlicedGraph:
    """`graph`, with the values `sliced` given or made in slices. It is equal up to rounding.

    A sliced input or output is replaced by its slices, in order. An output is sliced as
    `outputs[position]` says, and by default as it comes out. Operations that no output or side
    effect needs are dropped.
    """
    slicings = propagate(graph, sliced)
    given = [region for value in graph.inputs for region in _regions(value, sliced.get(value))]
    wanted = [
        region
        for position, value in enumerate(graph.outputs)
        for region in _regions(value, (outputs or {}).get(position, slicings.get(value)))
    ]
    planner, slicer = Planner(graph, slicings, {}, effects=True), _Slicer(graph, given)
    steps, needs = planner.plan(wanted)
    for value, span in needs:
        if span and value not in sliced:
            slicer.add(SliceStep([Region(value)], [Region(value, span)], span.take_each))
    for step in steps:
        slicer.add(step)
    values, joined = slicer.values, slicer.joined
    if isinstance(graph, SlicedGraph):  # it is sliced a second time
        joined.update(new for (old, _), new in values.items() if old in graph.joined)
    made = slicer.builder.finish([values[r] for r in given], [values[r] for r in wanted])
    return SlicedGraph(
        **vars(made),
        slicings=slicings,
        values=values,
        origins=slicer.origins,
        joined=frozenset(joined),
        gathers=planner.gathers,
    )


class _Slicer:
    """Turns the planner's steps into operations."""

    def __init__(self, graph: Graph, given: list[Region]) -> None:
        self._graph, self.builder = graph, GraphBuilder(graph.inlined)
        self._makers = {value: op for op in graph.ops for value in op.outs}
        self.values = {region: self.builder.new_value(self._aval(region)) for region in given}
        for value, constant in graph.constants.items():
            self.values[Region(value)] = self.builder.new_constant(graph.avals[value], constant)
        self.origins: dict[int, Op] = {}
        self.joined: set[int] = set()

    def add(self, step: SliceStep) -> None:
        builder, ins = self.builder, [self.values[region] for region in step.ins]
        origin = step.op or self._makers.get(step.outs[0].value)
        first = len(builder.ops)
        with builder.inside(origin.remats if origin else ()):
            if step.joins:
                ins = [builder.add_function(jnp.copy, [value])[0] for value in ins]
                self.joined.update(ins)
            if step.op is not None:
                outs = list(builder.add_op(step.op.eqn, tuple(ins)).outs)
            elif origin is None and _is_on_host(constant := builder.constants.get(ins[0])):
                # So that a program holds only its own part of a large constant.
                outs = [builder.new_constant(self._aval(step.outs[0]), *step.run(constant))]
            else:
                outs = builder.add_function(step.run, ins)
        self.values.update(zip(step.outs, outs, strict=True))
        if origin is not None:
            self.origins.update({id(op): origin for op in builder.ops[first:]})

    def _aval(self, region: Region) -> Any:
        aval, span = self._graph.avals[region.value], region.span
        return aval.update(shape=span.shape(aval.shape)) if span else aval


def _is_on_host(constant: Any) -> bool:
    is_weak = getattr(constant, "weak_type", False)
    return constant is not None and not is_weak and not isinstance(constant, jax.Array)


def _regions(value: int, slicing: Slicing | None) -> list[Region]:
    return [Region(value, span) for span in slicing.spans] if slicing else [Region(value)]
