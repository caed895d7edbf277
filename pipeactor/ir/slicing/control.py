"""Computes slices of the results of a call, a `cond` or a `scan`, from a part of its body.

A region's value here is a position: among the results if it is wanted, else among the operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import scan_counts
from pipeactor.ir.regions import AxisRange, Region
from pipeactor.ir.slicing.steps import SliceSteps

Plan = Callable[[Graph, Sequence[Region]], SliceSteps]


class Excerpt(NamedTuple):
    """The part of an operation that makes some regions of its results: `run(*needs)`."""

    needs: list[Region]
    run: Callable[..., list[Any]]

    def on(self, arrays: dict[Region, Any]) -> list[Any]:
        return self.run(*(arrays[region] for region in self.needs))


def excerpt(eqn: JaxprEqn, bodies: Sequence[Graph], wanted: list[Region], plan: Plan) -> Excerpt:
    if eqn.primitive.name == "scan":
        return _scan(eqn, bodies[0], wanted, plan)
    excerpts = [_of_body(body, wanted, plan) for body in bodies]
    if eqn.primitive.name != "cond":
        return Excerpt(excerpts[0].needs, jax.jit(excerpts[0].run))
    needs = list(dict.fromkeys(region for each in excerpts for region in each.needs))

    def run(index: Any, *operands: Any) -> list[Any]:
        arrays = dict(zip(needs, operands, strict=True))
        return jax.lax.switch(index, [lambda e=each: e.on(arrays) for each in excerpts])

    return Excerpt([Region(0), *(Region(value + 1, span) for value, span in needs)], run)


def _of_body(body: Graph, wanted: Sequence[Region], plan: Plan) -> Excerpt:
    results = [Region(body.outputs[position], span) for position, span in wanted]
    steps = plan(body, results)
    needs = [Region(body.inputs.index(value), span) for value, span in steps.inputs]

    def run(*arrays: Any) -> list[Any]:
        return steps.evaluate(body, dict(zip(steps.inputs, arrays, strict=True)), results)

    return Excerpt(needs, run)


def _scan(eqn: JaxprEqn, body: Graph, wanted: list[Region], plan: Plan) -> Excerpt:
    """One loop for each range of iterations that is wanted, after one for the carry up to it."""
    length, carried = eqn.params["length"], scan_counts(eqn)[1]
    groups: dict[AxisRange, dict[Region, Region]] = {}
    for region in wanted:
        iterations, inner = AxisRange(0, 0, length), region
        if region.value >= carried and (span := region.span):
            iterations = iterations if span.axis else span
            inner = Region(region.value, span._replace(axis=span.axis - 1) if span.axis else None)
        groups.setdefault(iterations, {})[region] = inner
    loops = [_loops(eqn, body, list(inner.values()), span, plan) for span, inner in groups.items()]
    needs = list(dict.fromkeys(region for loop in loops for region in loop.needs))

    def run(*operands: Any) -> list[Any]:
        arrays, results = dict(zip(needs, operands, strict=True)), dict[Region, Any]()
        for loop, group in zip(loops, groups.values(), strict=True):
            results.update(zip(group, loop.on(arrays), strict=True))
        return [results[region] for region in wanted]

    return Excerpt(needs, run)


def _loops(
    eqn: JaxprEqn, body: Graph, wanted: list[Region], span: AxisRange, plan: Plan
) -> Excerpt:
    """The regions `wanted` of the body's results, in the iterations `span`."""
    length, reverse, unroll = (eqn.params[name] for name in ("length", "reverse", "unroll"))
    constants, carried = scan_counts(eqn)
    carry = [region for region in wanted if region.value < carried]
    stacked = [region for region in wanted if region.value >= carried]
    while True:
        step = _of_body(body, [*carry, *stacked], plan)
        read = [Region(value - constants, part) for value, part in step.needs]
        if not (more := [r for r in read if 0 <= r.value < carried and r not in carry]):
            break
        carry += more
    runs = [(step, span)]
    earlier = AxisRange(0, span.stop, length) if reverse else AxisRange(0, 0, span.start)
    if carry and earlier.start < earlier.stop:
        runs.insert(0, (_of_body(body, carry, plan), earlier))
    first = [Region(value + constants, part) for value, part in carry]

    def source(region: Region, iterations: AxisRange) -> Region:
        """Where the scan's operands hold what the body reads of a stacked one."""
        if iterations.stop - iterations.start < length:
            return Region(region.value, iterations)
        return Region(region.value, region.span and region.span._replace(axis=region.span.axis + 1))

    def scanned(each: Excerpt) -> list[Region]:
        return [region for region in each.needs if region.value >= constants + carried]

    def loop(each: Excerpt, iterations: AxisRange, state: Any, arrays: dict[Region, Any]) -> Any:
        def iterate(state: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            given = dict(zip(first, state, strict=True))
            for region, x in zip(scanned(each), xs, strict=True):
                # A region has one span, and the iterations may have used it up.
                given[region] = region.span.take(x) if region.span and count < length else x
            results = each.on(arrays | given)
            return results[: len(carry)], results[len(carry) :]

        count = iterations.stop - iterations.start
        xs = [arrays[source(region, iterations)] for region in scanned(each)]
        return jax.lax.scan(iterate, state, xs, count, reverse, unroll)

    fixed = [region for each, _ in runs for region in each.needs if region.value < constants]
    sources = [source(region, iterations) for each, iterations in runs for region in scanned(each)]
    needs = list(dict.fromkeys([*fixed, *first, *sources]))

    def run(*operands: Any) -> list[Any]:
        arrays = dict(zip(needs, operands, strict=True))
        state = [arrays[region] for region in first]
        for each, iterations in runs:
            state, ys = loop(each, iterations, state, arrays)
        results = dict(zip([*carry, *stacked], [*state, *ys], strict=True))
        return [results[region] for region in wanted]

    return Excerpt(needs, run)
