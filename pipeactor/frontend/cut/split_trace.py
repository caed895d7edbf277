"""A model's trace after its scans are split into ranges and its stacked weights into slices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pipeactor.frontend.cut.scans import Bounds, Range, Scans
from pipeactor.frontend.layout import Part
from pipeactor.frontend.traced.tracing import Role, Source
from pipeactor.ir import cost
from pipeactor.ir.graph import Op
from pipeactor.ir.regions import Region, Slicing
from pipeactor.ir.slicing import slice_graph


class SplitTrace:
    """The trace, with the leaves in `sliced` given in slices and the loops in `splits` split.

    Attributes:
        sources: What each input of `graph` is.
        results: The values of the arrays of `trace.result`.
        writes: For the value of each part of the state, that of its successor.
    """

    def __init__(
        self, scans: Scans, sliced: Mapping[int, Slicing], splits: Mapping[int, Bounds]
    ) -> None:
        self.trace = trace = scans.trace
        self.scans = scans
        split, ranges, operands = scans.split(splits, sliced)
        count = trace.result.array_count
        state = [value for value, source in trace.sources.items() if source.role is Role.STATE]
        for old, new in zip(state, split.outputs[count:], strict=True):
            self._check_length(old, split.avals[new].shape, sliced.get(old))
        outputs = dict(enumerate([*[None] * count, *map(sliced.get, state)]))
        self.graph = graph = slice_graph(split, {**operands, **sliced}, outputs)
        self.sources: dict[int, Source] = {}
        for whole, (role, part) in trace.sources.items():
            for span in sliced[whole].spans if whole in sliced else [None]:
                value = graph.values[Region(whole, span)]
                self.sources[value] = Source(role, Part(part.leaf, *span) if span else part)
        self.results = graph.outputs[:count]
        parts = (value for value, source in self.sources.items() if source.role is Role.STATE)
        self.writes = dict(zip(parts, graph.outputs[count:], strict=True))
        self._ranges = {
            id(op): ranges.get(id(graph.origins.get(id(op))))
            for op in graph.ops
            if op.eqn.primitive.name == "scan"
        }
        self._flops: dict[Any, float] = {}

    def range_of(self, op: Op) -> Range | None:
        """Which iterations of which loop it is, if it is a part of a split `scan`."""
        return self._ranges.get(id(op))

    def flops(self, ops: Iterable[Op]) -> float:
        return sum(map(self.flops_of, ops))

    def flops_of(self, op: Op) -> float:
        # The ranges of a loop have one body, which is counted once.
        params = op.eqn.params
        key = (id(params["jaxpr"]), params["length"]) if id(op) in self._ranges else id(op)
        if key not in self._flops:
            self._flops[key] = cost.flops(op.eqn)
        return self._flops[key]

    def _check_length(self, old: int, after: tuple[int, ...], slicing: Slicing | None) -> None:
        before = self.trace.graph.avals[old].shape
        if slicing is not None and after[slicing.axis :][:1] != (before[slicing.axis],):
            leaves = self.trace.model.layouts[Role.STATE].leaves
            raise ValueError(
                f"state{leaves[self.trace.sources[old].part.leaf].path} is divided among the "
                f"stages along axis {slicing.axis}, which cannot change its length, but "
                f"{before} becomes {after}"
            )
