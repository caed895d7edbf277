"""A trace in which each slice of a leaf and each range of a loop stands by itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from pipeactor.frontend.cut.scans import Bounds, Range, Scans
from pipeactor.frontend.layout import Part
from pipeactor.frontend.tracing import Role, Source
from pipeactor.ir import cost
from pipeactor.ir.remat import Remat
from pipeactor.ir.slicing import Region, Slicing, propagate
from pipeactor.ir.slicing.planner import Planner
from pipeactor.ir.slicing.regions import SliceStep


class Node(NamedTuple):
    """`run(*ins) -> outs`: the operation `eqn`, or a slice of it. Without one, it moves data."""

    run: Callable[..., Sequence[Any]]
    ins: tuple[int, ...]
    outs: tuple[int, ...]
    eqn: JaxprEqn | None = None
    flops: float = 0
    remats: tuple[Remat, ...] = ()
    range: Range | None = None

    @property
    def has_effects(self) -> bool:
        return self.eqn is not None and bool(self.eqn.effects)


class SplitTrace:
    """The trace, with the leaves in `sliced` given in slices and the loops in `splits` split.

    Attributes:
        avals, constants, sources: By value.
        results: The values of the arrays of `trace.result`.
        writes: For the value of each part of the state, that of its successor.
    """

    def __init__(
        self, scans: Scans, sliced: Mapping[int, Slicing], splits: Mapping[int, Bounds]
    ) -> None:
        trace, ranges, operands = scans.split(splits)
        self.trace, self._ranges = trace, ranges
        self.avals: list[Any] = []
        self._values: dict[Region, int] = {}
        self._makers = {value: op for op in trace.ops for value in op.outs}
        self._flops: dict[Any, float] = {}
        self.constants = {self._value(Region(v)): array for v, array in trace.constants.items()}
        self.sources: dict[int, Source] = {}
        written: dict[int, Region] = {}
        for whole, (role, part) in trace.sources.items():
            for span in sliced[whole].spans if whole in sliced else [None]:
                value = self._value(Region(whole, span))
                self.sources[value] = Source(role, Part(part.leaf, *span) if span else part)
                if role is Role.STATE:
                    written[value] = Region(trace.new_state[part.leaf], span)
                    self._check_rows(whole, written[value])
        results = [Region(value) for value in trace.outputs[: trace.result.array_count]]
        planner = Planner(trace, propagate(trace, {**operands, **sliced}), {}, effects=True)
        steps, needs = planner.plan([*results, *written.values()])
        self.nodes = [
            Node(_taker(span), (self._value(Region(whole)),), (self._value(Region(whole, span)),))
            for whole, span in needs
            if span and whole not in sliced
        ]
        self.nodes += map(self._node, steps)
        self.results = list(map(self._value, results))
        self.writes = {value: self._value(region) for value, region in written.items()}

    def _check_rows(self, old: int, new: Region) -> None:
        if new.span is not None:
            before, after = (self.trace.avals[value].shape for value in (old, new.value))
            if after[new.span.axis :][:1] != (before[new.span.axis],):
                leaves = self.trace.model.layouts[Role.STATE].leaves
                raise ValueError(
                    f"state{leaves[self.trace.sources[old].part.leaf].path} is divided among the "
                    f"stages along axis {new.span.axis}, which cannot change its length, but "
                    f"{before} becomes {after}"
                )

    def _value(self, region: Region) -> int:
        if region not in self._values:
            aval, span = self.trace.avals[region.value], region.span
            if span and span.axis >= 0:  # a partial sum has the shape of the total
                aval = aval.update(shape=span.shape(aval.shape))
            self._values[region] = len(self.avals)
            self.avals.append(aval)
        return self._values[region]

    def _node(self, step: SliceStep) -> Node:
        ins, outs = tuple(map(self._value, step.needs)), tuple(map(self._value, step.gives))
        op, share = step.op, 1.0
        if op is None:
            whole, span = step.gives[0]
            op = self._makers.get(whole)
            if op is None or any(region.value == whole for region in step.needs):
                return Node(step.run, ins, outs, remats=self.trace.remats.get(id(op), ()))
            if span:
                pairs = [*zip(step.needs, ins, strict=True), (step.gives[0], outs[0])]
                share = min(
                    cost.size(self.avals[value]) / max(cost.size(self.trace.avals[region.value]), 1)
                    for region, value in pairs
                )
        remats, iterations = self.trace.remats[id(op)], self._ranges.get(id(op))
        # The ranges of a loop have one body, which is counted once.
        key = (iterations.scan, op.eqn.params["length"]) if iterations else id(op)
        if key not in self._flops:
            self._flops[key] = cost.flops(op.eqn)
        return Node(step.run, ins, outs, op.eqn, share * self._flops[key], remats, iterations)


def _taker(span: Any) -> Callable[[Any], list[Any]]:
    return lambda array: [span.take(array)]
