"""A graph in which each slice of a sliced value is a value of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.ir.graph import Graph
from pipeactor.ir.slicing.planner import Planner
from pipeactor.ir.slicing.propagation import propagate
from pipeactor.ir.slicing.regions import Region, SliceStep, Slicing


class SlicedGraph(Graph):
    """`graph`, with the values `inputs` given in slices. It computes the same, up to rounding.

    A sliced input or output is replaced by its slices, in order. An output is sliced as
    `outputs[position]` says, and by default as it comes out. Operations that no output or side
    effect needs are dropped; those that no slice touches keep their equations and results.

    Attributes:
        slicings: The values of `graph` that are in slices.
        values: The value here of each region of a value of `graph` that is computed.
        joined: The values that meet others from other slices: partial results of a reduction over
            the sliced axis, and copies of the slices in `gathers`. Nothing else reads them.
        gathers: The sliced values that had to be put together, and for which primitive.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[int, Slicing],
        outputs: Mapping[int, Slicing | None] | None = None,
    ) -> None:
        self.avals, self.constants = list(graph.avals), dict(graph.constants)
        self.ops, self._inline = [], graph._inline
        self.slicings = propagate(graph, inputs)
        self.values = {Region(value): value for value in graph.constants}
        self.joined: set[int] = set()
        given = [region for value in graph.inputs for region in _regions(value, inputs.get(value))]
        for value, span in given:
            aval = graph.avals[value]
            chunk = self._new_value(aval.update(shape=span.shape(aval.shape))) if span else value
            self.values[Region(value, span)] = chunk
        wanted = [
            region
            for position, value in enumerate(graph.outputs)
            for region in _regions(value, (outputs or {}).get(position, self.slicings.get(value)))
        ]
        planner = Planner(graph, self.slicings, {}, effects=True)
        steps, needs = planner.plan(wanted)
        for value, span in needs:
            if span and value not in inputs:
                self.values[Region(value, span)] = self._add_fn(span.take, [value])[0]
        for step in steps:
            self._add_step(step)
        self.inputs = [self.values[region] for region in given]
        self.outputs = [self.values[region] for region in wanted]
        self.gathers = planner.gathers
        if isinstance(graph, SlicedGraph):  # it is sliced a second time
            self.joined.update(v for (old, _), v in self.values.items() if old in graph.joined)

    def _add_step(self, step: SliceStep) -> None:
        ins = [self.values[region] for region in step.needs]
        if step.joins:
            ins = [self._add_fn(jnp.copy, [value])[0] for value in ins]
            self.joined.update(ins)
        outs: Sequence[int]
        if step.op is None:
            outs = self._add_fn(step.run, ins)
        else:
            outs = step.op.outs
            self.ops.append(step.op._replace(ins=tuple(ins)))
        self.values.update(zip(step.gives, outs, strict=True))

    def _add_fn(self, fn: Any, ins: Sequence[int]) -> list[int]:
        return self._add_body(jax.make_jaxpr(fn)(*(self.avals[value] for value in ins)), ins)


def _regions(value: int, slicing: Slicing | None) -> list[Region]:
    return [Region(value, span) for span in slicing.spans] if slicing else [Region(value)]
