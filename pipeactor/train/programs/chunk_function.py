"""The function that a chunk differentiates: its layers and, in the last chunk, the loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from pipeactor.compute.segments import LayerGroup
from pipeactor.core import signature
from pipeactor.core.signature import Signature
from pipeactor.frontend.objective import Objective


class ChunkFunction:
    """The layers and the loss, as a function of `group.parameters()` and the arrays of `layouts`.

    Every trace runs the user's code anew. A jaxpr could not be differentiated in its place, since a
    custom derivative would then read its closure after the layer has returned.

    Attributes:
        out_layouts: After a trace, those of y and the new states. With an `objective`, y is
            `(total, weight, metrics)`.
        has_loss: Whether the first array of y is the loss, which a backward pass begins with.
        shared: How many of the last arguments all microbatches of a stack have in common.
    """

    def __init__(
        self,
        group: LayerGroup,
        objective: Objective | None,
        layouts: Sequence[Signature],
        train: bool,
    ) -> None:
        self.group, self.objective, self.layouts, self._train = group, objective, layouts, train
        self.out_layouts: list[Signature] = []
        self.has_loss, self.shared = objective is not None, 0

    def single(self, *args: Any) -> list[Any]:
        y, states, more = self.group.trace(self.layouts, args, self._train)
        if self.objective is not None:
            y = self.objective.trace(y, *more)
        return self._flat([y, *states] if self._train else [y])

    def _flat(self, results: Sequence[Any]) -> list[Any]:
        parts = list(map(signature.split_traced, results))
        self.out_layouts = [layout for layout, _ in parts]
        return [array for _, arrays in parts for array in arrays]

    def stacked(self, size: int, args: Sequence[Any]) -> list[Any]:
        """On `size` microbatches. If they are several, all data but scalars has an axis more."""
        if size == 1:
            return self.single(*args)
        data = range(len(self.group.slots), len(args) - self.shared)
        axes = [0 if i in data and arg.shape else None for i, arg in enumerate(args)]
        if 0 not in axes:  # `vmap` needs something to map
            return jax.vmap(lambda: self.single(*args), axis_size=size)()
        return jax.vmap(self.single, tuple(axes), axis_size=size)(*args)
