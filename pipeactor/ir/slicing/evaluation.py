"""Running steps, eagerly or under a trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pipeactor.ir.graph import Graph
from pipeactor.ir.slicing.regions import Region, SliceSteps


def evaluator(
    graph: Graph, steps: SliceSteps, wanted: Sequence[Region], after: Callable[[Any], Any] = list
) -> Callable[[Mapping[Region, Any]], list[Any]]:
    """A function from `steps.inputs` to `wanted`, which lets go of each array after its last use.

    The results of each step pass through `after`.
    """
    last = {region: number for number, step in enumerate(steps.steps) for region in step.needs}
    last.update(dict.fromkeys(wanted, len(steps.steps)))

    def run(inputs: Mapping[Region, Any]) -> list[Any]:
        arrays = {Region(value): array for value, array in graph.constants.items()} | dict(inputs)
        for number, step in enumerate(steps.steps):
            results = after(step.run(*(arrays[region] for region in step.needs)))
            arrays.update(zip(step.gives, results, strict=True))
            for region in (*step.needs, *step.gives):
                if last.get(region, number) == number:
                    arrays.pop(region, None)
        return [arrays[region] for region in wanted]

    return run
