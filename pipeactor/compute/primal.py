"""A chunk's computation on one microbatch, before it is differentiated or stacked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from pipeactor.compute import signature
from pipeactor.compute.graph import Graph
from pipeactor.compute.objective import Objective
from pipeactor.compute.segments import LayerGroup
from pipeactor.compute.signature import Signature


class Primal:
    """The layers and the loss, traced once on `group.parameters()` and the arrays of `layouts`.

    Attributes:
        out_layouts: Of y and the new states. With an `objective`, y is `(total, weight, metrics)`.
        may_weigh_nothing: Whether the loss gives a weight of its own, which may be zero.
    """

    def __init__(
        self,
        group: LayerGroup,
        objective: Objective | None,
        layouts: Sequence[Signature],
        train: bool,
    ) -> None:
        self.group, self.objective, self._layouts, self._train = group, objective, layouts, train
        self.out_layouts: list[Signature] = []
        self.graph = graph = Graph(self.call_layers, group.shapes(layouts))
        self.may_weigh_nothing = False
        if objective is not None:
            share = graph.inputs[len(graph.inputs) - layouts[-1].array_count :]
            self.may_weigh_nothing = graph.outputs[1] not in graph.dependents(share)
        self._replay = graph.function(graph.inputs, graph.outputs, effects=True)

    def call_layers(self, *args: Any) -> list[Any]:
        """Run the user's code itself, so that an error names its layer."""
        y, states, more = self.group.trace(self._layouts, args, self._train)
        if self.objective is not None:
            y = self.objective.trace(y, *more)
        parts = [signature.split_traced(tree) for tree in ([y, *states] if self._train else [y])]
        self.out_layouts = [layout for layout, _ in parts]
        return [array for _, arrays in parts for array in arrays]

    def apply(self, stack: int, *args: Any) -> list[Any]:
        """On `stack` microbatches. If they are several, all data but scalars has an axis more."""
        if stack == 1:
            return self._replay(*args)
        count = len(self.group.slots)
        axes = [0 if i >= count and arg.shape else None for i, arg in enumerate(args)]
        return jax.vmap(self._replay, tuple(axes), axis_size=stack)(*args)
