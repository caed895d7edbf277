"""The steps that compute some regions of a graph's values from others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import Remat, evaluate
from pipeactor.ir.regions import Region


class SliceStep(NamedTuple):
    """`run(*ins) -> outs`, which is traceable.

    Attributes:
        op: The graph's own operation, if the step is just that.
        joins: Whether it combines what comes from different slices.
    """

    ins: Sequence[Region]
    outs: Sequence[Region]
    run: Callable[..., Sequence[Any]]
    op: Op | None = None
    joins: bool = False
    remats: tuple[Remat, ...] = ()


class SliceSteps(NamedTuple):
    """A way to compute some regions, in order, and the regions of the inputs that it reads."""

    steps: list[SliceStep]
    inputs: list[Region]

    def evaluate(
        self,
        graph: Graph,
        inputs: Mapping[Region, Any],
        wanted: Sequence[Region],
        after: Callable[[Any], Any] = list,
    ) -> list[Any]:
        """The results of each step pass through `after`."""
        given = {**{Region(value): array for value, array in graph.constants.items()}, **inputs}
        return evaluate(self.steps, lambda step, arrays: after(step.run(*arrays)), given, wanted)
