"""A chunk's forward pass in training, traced for one signature, and the residuals that it keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.compute import signature
from pipeactor.compute.gates import Gate
from pipeactor.compute.graph import CALLS, Graph
from pipeactor.compute.objective import Objective
from pipeactor.compute.programs import Program
from pipeactor.compute.segments import LayerGroup
from pipeactor.compute.signature import Signature


class Forward:
    """The program of a forward pass in training.

    Its arguments are `group.parameters()` and then the arrays of `layouts`.

    `trained` and `active` are the positions, among the parameters and among the arrays of x, to
    differentiate by. With an `objective`, y is `(total, weight, metrics)`.

    Attributes:
        results: The graph's values for y and the new states, which `out_layouts` describes.
        active_out: The positions among y's arrays that will want a gradient.
        saved: The values that the backward pass is given. Whatever else it needs depends on the
            parameters alone, and is computed again there rather than kept for each microbatch.
    """

    def __init__(
        self,
        group: LayerGroup,
        objective: Objective | None,
        layouts: Sequence[Signature],
        trained: Sequence[int],
        active: Sequence[int],
        train: bool,
    ) -> None:
        self.group, self.objective, self.trained, self.active = group, objective, trained, active
        self._layouts, self._train = layouts, train
        self.out_layouts: list[Signature] = []
        self._entry, self._exit = Gate(), Gate()
        self._pullback: Any = None
        self._inexact: list[int] = []
        self.graph = graph = Graph(self._trace, group.shapes(layouts), CALLS)
        count = sum(layout.array_count for layout in self.out_layouts)
        self.results, self._residuals = graph.outputs[:count], graph.outputs[count:]
        self.active_out = tuple(self._inexact[i] for i in self._exit.active)

        self._parameters, data = graph.inputs[: len(group.slots)], graph.inputs[len(group.slots) :]
        varying = graph.dependents([*data, *graph.effect_results()])
        self.saved = list(dict.fromkeys(value for value in self._residuals if value in varying))
        self._derived = [value for value in self._residuals if value not in varying]
        if objective is not None and self.active_out:
            self.saved.append(self.results[1])
        fresh = [value for value in self.saved if value not in {*graph.inputs, *self.results}]
        places = {value: i for i, value in enumerate([*graph.inputs, *self.results, *fresh])}
        self.saved_places = [places[value] for value in self.saved]
        """Where each saved value is among the program's arguments followed by its results."""
        self.function = graph.function(graph.inputs, [*self.results, *fresh], effects=True)
        self.result_shardings: list[Any] = [group.context.placement.replicated] * count
        shardings = self.result_shardings + [None] * len(fresh)
        self.program = Program(group.context, self.function, shardings)

    def _trace(self, *args: Any) -> list[Any]:
        offset = len(self.group.slots)
        positions = [*self.trained, *(offset + i for i in self.active)]

        def apply(parameters: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            changed = dict(zip(positions, [*parameters, *self._entry(inputs)], strict=True))
            results = self._results([changed.get(i, arg) for i, arg in enumerate(args)])
            count = 1 if self.objective else self.out_layouts[0].array_count
            self._inexact = [i for i in range(count) if signature.is_inexact(results[i])]
            return self._exit([results[i] for i in self._inexact]), results

        if not positions:
            return self._results(args)
        inputs = [args[offset + i] for i in self.active]
        _, pullback, results = jax.vjp(apply, [args[i] for i in self.trained], inputs, has_aux=True)
        residuals, self._pullback = jax.tree.flatten(pullback)
        return [*results, *residuals]

    def _results(self, args: Sequence[Any]) -> list[Any]:
        y, states, more = self.group.trace(self._layouts, args, self._train)
        if self.objective is not None:
            y = self.objective.trace(y, *more)
        results = []
        for tree in [y, *states] if self._train else [y]:
            layout, arrays = signature.split_traced(tree)
            self.out_layouts.append(layout)
            results += arrays
        return results

    def pull_back(
        self, parameters: Sequence[Any], saved: Sequence[Any], gradients: dict[int, Any]
    ) -> tuple[list[Any], dict[int, Any]]:
        """Inside a trace: from gradients of some of y's arrays to those of `trained` and of x."""
        derived = self.graph.function(self._parameters, self._derived)(*parameters)
        values = dict(zip([*self.saved, *self._derived], [*saved, *derived], strict=True))
        pullback = self._pullback.unflatten([values[value] for value in self._residuals])
        self._exit.open = [k for k, i in enumerate(self._inexact) if i in gradients]
        self._entry.forget()
        avals = {i: self.graph.avals[self.results[i]] for i in self._inexact}
        of_parameters, of_inputs = pullback(
            [gradients[i] if i in gradients else jnp.zeros_like(a) for i, a in avals.items()]
        )
        return of_parameters, {self.active[k]: of_inputs[k] for k in self._entry.reached}
