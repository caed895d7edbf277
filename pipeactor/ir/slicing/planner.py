"""Finds the least work that computes given slices of a graph's values."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from pipeactor.ir import stored
from pipeactor.ir.builder import bodies
from pipeactor.ir.dimensions import Dimension, run_on
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.regions import AxisRange, Region, Slicing
from pipeactor.ir.slicing import concatenation, control
from pipeactor.ir.slicing.propagation import WITH_BODIES, shared_dimension, sliceable_dimensions
from pipeactor.ir.slicing.steps import SliceStep, SliceSteps


class Gather(NamedTuple):
    """A sliced value that is put together, since the primitive `reader` cannot run by slice.

    `reader` is None if it is an output that is wanted otherwise than in its own slices.
    """

    value: int
    reader: str | None


def plan(graph: Graph, wanted: Sequence[Region], *, narrow: bool = False) -> SliceSteps:
    """The least that makes `wanted`, given any region of the inputs. Side effects are left out.

    Where an operation cannot make a span alone, the span is taken from its whole result. With
    `narrow`, all of `x[i]` needs only that span of `x`. That suits a plan for a few such rows.
    """
    return Planner(graph, {}, {}, effects=False, narrow=narrow).plan(wanted)


class Planner:
    """Walks a graph backwards from the wanted regions, and collects the steps that make them.

    The values in `sliced` are made only in their slices. `excerpts` is a cache.
    """

    def __init__(
        self,
        graph: Graph,
        sliced: Mapping[int, Slicing],
        excerpts: dict[Any, control.Excerpt],
        *,
        effects: bool,
        narrow: bool = False,
    ) -> None:
        self._graph, self._sliced, self._excerpts = graph, sliced, excerpts
        # What is read from a ref depends on every write before it.
        self._effects = effects or any(isinstance(a, jax.ref.AbstractRef) for a in graph.avals)
        self._prunes, self._narrow = not effects, narrow
        self._wanted: dict[int, dict[AxisRange | None, str | None]] = defaultdict(dict)
        """For each value, its wanted spans and the first primitive that reads each."""
        self._reversed: list[SliceStep] = []
        self._reader: str | None = None
        self.gathers: list[Gather] = []

    def plan(self, wanted: Sequence[Region]) -> SliceSteps:
        self._want(wanted)
        for op in reversed(self._graph.ops):
            self._reader = op.eqn.primitive.name
            regions = [region for value in op.outs for region in self._settle(value)]
            if op.eqn.effects and self._effects:
                self._add_whole(op, regions)
            elif regions:
                self._add_op(op, regions)
        for value in self._graph.constants:
            self._take_from_whole(self._settle(value))
        inputs = [region for value in self._graph.inputs for region in self._settle(value)]
        return SliceSteps(self._reversed[::-1], inputs)

    def _want(self, regions: Iterable[Region]) -> None:
        for value, span in regions:
            self._wanted[value].setdefault(span, self._reader)

    def _add(self, step: SliceStep) -> None:
        self._reversed.append(step)
        self._want(step.ins)

    def _settle(self, value: int) -> list[Region]:
        """The regions of a value that must be computed. Its other regions are taken from these."""
        wanted, slicing = self._wanted.pop(value, {}), self._sliced.get(value)
        if slicing is None:
            regions = [Region(value, span) for span in wanted]
            return self._take_from_whole(regions) if None in wanted else regions
        homes = {span: _slice_with(slicing, span) for span in wanted}
        for span, home in homes.items():
            if span and home and span != home:
                self._take(Region(value, span), Region(value, home), span.moved(-home.start))
        if across := [span for span, home in homes.items() if home is None]:
            self.gathers.append(Gather(value, wanted[across[0]]))
            self._take_from_whole([Region(value, span) for span in across])
            needs = [Region(value, span) for span in slicing.spans]
            join = functools.partial(_concatenate, slicing.axis)
            self._reversed.append(SliceStep(needs, [Region(value)], join, joins=True))
        return [Region(value, s) for s in slicing.spans if across or s in homes.values()]

    def _take(self, region: Region, source: Region, span: AxisRange) -> None:
        self._reversed.append(SliceStep([source], [region], span.take_each))

    def _take_from_whole(self, regions: Sequence[Region]) -> list[Region]:
        for region in regions:
            if region.span:
                self._take(region, Region(region.value), region.span)
        return list(dict.fromkeys(Region(region.value) for region in regions))

    def _add_whole(self, op: Op, regions: Sequence[Region]) -> None:
        self._take_from_whole(regions)
        run = functools.partial(bind, op.eqn)
        self._add(SliceStep([*map(Region, op.ins)], [*map(Region, op.outs)], run, op))

    def _add_op(self, op: Op, regions: list[Region]) -> None:
        ins = [self._sliced.get(value) for value in op.ins]
        if ins and ins[0] and (sources := concatenation.cuts(op, ins[0].axis)):
            self._add_cuts(op, regions, sources)
        elif any(ins) and not any(value in self._sliced for value in op.outs):
            self._add_across_slices(op, regions, ins)
        elif op.eqn.primitive.name in WITH_BODIES:
            self._add_excerpts(op, regions)
        elif (steps := self._span_steps(op, regions)) is None:
            self._add_whole(op, regions)
        else:
            for step in steps:
                self._add(step)

    def _add_cuts(self, op: Op, regions: Sequence[Region], sources: Sequence[AxisRange]) -> None:
        for value, source in zip(op.outs, sources, strict=True):
            own = [region for region in regions if region.value == value]
            if value not in self._sliced:
                own = self._take_from_whole(own)
            for region in own:
                span = region.span.moved(source.start) if region.span else source
                self._add(concatenation.cut_step(op, region, span))

    def _add_across_slices(
        self, op: Op, regions: Sequence[Region], ins: Sequence[Slicing | None]
    ) -> None:
        """A reduction runs on each slice, and is then combined. Anything else needs them all."""
        shared = shared_dimension(op, self._graph.avals, ins)
        if shared is None or (combine := shared[0].combine) is None:
            self._add_whole(op, regions)
            return
        (result,) = self._take_from_whole(regions)
        dimension, bounds = shared
        # A partial result has no place in the graph, so it goes by an axis that no array has.
        partials = [Region(result.value, span) for span in Slicing(-1, bounds).spans]
        self._reversed.append(
            SliceStep(partials, [result], lambda *xs: [functools.reduce(combine, xs)], joins=True)
        )
        for partial, span in zip(partials, Slicing(-1, bounds).spans, strict=True):
            self._add(self._along(op, dimension, span.start, span.stop)._replace(outs=[partial]))

    def _span_steps(self, op: Op, regions: Sequence[Region]) -> list[SliceStep] | None:
        """Steps that make each of the regions without the rest. None if one cannot be."""
        steps: dict[Any, SliceStep] = {}
        avals = self._graph.avals
        for value, span in regions:
            if span:
                step = self._span_step(op, value, span)
            else:
                step = concatenation.narrowest_step(op, avals, value) if self._narrow else None
            if not step:
                return None
            steps[tuple(step.outs)] = step
        return list(steps.values())

    def _span_step(self, op: Op, value: int, span: AxisRange) -> SliceStep | None:
        avals = self._graph.avals
        if op.eqn.primitive is stored.READ:
            read = functools.partial(stored.read_span, op.eqn, span)
            return SliceStep([], [Region(value, span)], read)
        for dimension in sliceable_dimensions(op.eqn):
            if dimension.outs[op.outs.index(value)] == span.axis:
                indices = dimension.indices(span.axis, avals[value], span[1:])
                return self._along(op, dimension, *indices) if indices else None
        return concatenation.span_step(op, avals, value, span)

    def _along(self, op: Op, dimension: Dimension, start: int, stop: int) -> SliceStep:
        def regions(values: Sequence[int], axes: Sequence[int | None]) -> list[Region]:
            avals, pairs = self._graph.avals, zip(values, axes, strict=True)
            return [Region(v, dimension.span(axis, avals[v], start, stop)) for v, axis in pairs]

        run = functools.partial(run_on, op.eqn, dimension, start, stop)
        return SliceStep(regions(op.ins, dimension.ins), regions(op.outs, dimension.outs), run)

    def _add_excerpts(self, op: Op, regions: Sequence[Region]) -> None:
        groups: dict[Any, list[Region]] = {}
        for region in regions:  # slices must not meet in one loop
            key = region.span[1:] if region.span and self._sliced else None
            groups.setdefault(key, []).append(region)
        untouched = self._sliced.keys().isdisjoint(op.ins) and not any(r.span for r in regions)
        if untouched and not self._prunes:
            self._add_whole(op, regions)
            return
        for group in groups.values():
            needs, run = self._excerpt(op, [Region(op.outs.index(v), span) for v, span in group])
            self._add(SliceStep([Region(op.ins[i], span) for i, span in needs], group, run))

    def _excerpt(self, op: Op, wanted: list[Region]) -> control.Excerpt:
        def plan_body(body: Graph, results: Sequence[Region]) -> SliceSteps:
            planner = Planner(body, {}, self._excerpts, effects=False, narrow=self._narrow)
            return planner.plan(results)

        # Equal layers call the same jitted initializer, which should compile only once.
        key = (op.eqn.primitive, *op.eqn.params.items(), *wanted)
        if key not in self._excerpts:
            inner = bodies(self._graph, op.eqn)
            self._excerpts[key] = control.excerpt(op.eqn, inner, wanted, plan_body)
        return self._excerpts[key]


def _slice_with(slicing: Slicing, span: AxisRange | None) -> AxisRange | None:
    return span and next((each for each in slicing.spans if each.contains(span)), None)


def _concatenate(axis: int, *slices: Any) -> list[Any]:
    return [jax.lax.concatenate(slices, axis)]
