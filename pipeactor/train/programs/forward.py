"""A chunk's forward pass in training, traced for one signature, and the residuals that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.compute.programs import Program
from pipeactor.core import signature
from pipeactor.core.sharding import Spec
from pipeactor.ir import builder, hoisting
from pipeactor.ir.gradients.scan_fission import holds_up_weight_gradient
from pipeactor.ir.gradients.scan_in_place import in_place
from pipeactor.ir.primitives import CALLS
from pipeactor.ir.remat.rewrite import rematerialized
from pipeactor.plan.strategy import ChunkSettings
from pipeactor.train.programs.chunk_function import ChunkFunction
from pipeactor.train.programs.symbolic_zeros import ZeroTracker


class Forward:
    """The program of a forward pass in training, for `stack` microbatches.

    `trained` and `active` are the positions, among the parameters and among the arrays of x, to
    differentiate by. `specs` say how the arrays of x lie on a mesh.

    Attributes:
        fixed: The graph's values that last for a step: the parameters, and what `hoisted` makes of
            them. They and the data are the `inputs` of `program`.
        results: The graph's values for y and the new states, which `primal.out_layouts` describes.
        active_out: The positions among y's arrays that will want a gradient.
        saved: The values that the backward pass is given. Whatever else it needs depends on the
            parameters alone, and is computed again there rather than kept for each microbatch.
        loops: Whether it has a loop whose weight gradient cannot be put off.
        masks: Whether the last of `saved` is the loss's weight, which may be zero.
    """

    def __init__(
        self,
        primal: ChunkFunction,
        stack: int,
        trained: Sequence[int],
        active: Sequence[int],
        specs: Sequence[Spec] = (),
        settings: ChunkSettings = ChunkSettings(),  # noqa: B008
    ) -> None:
        self.specs, self._settings = dict(enumerate(specs)), settings
        self.primal, self._stack, self.trained, self.active = primal, stack, trained, active
        self.group, self.has_loss, context = primal.group, primal.has_loss, primal.group.context
        self._entry, self._exit = ZeroTracker(), ZeroTracker()
        self._pullback: Any = None
        self._inexact: list[int] = []
        shapes = self.group.shapes(primal.layouts)
        self._single = self._rematerialized(shapes) if settings.rewritten else primal.single
        self.graph = graph = in_place(builder.trace(self._trace, shapes, CALLS))
        count = sum(layout.array_count for layout in primal.out_layouts)
        self.results, self._residuals = graph.outputs[:count], graph.outputs[count:]
        self.active_out = tuple(self._inexact[i] for i in self._exit.active)

        slots = len(self.group.slots)
        parameters, data = graph.inputs[:slots], graph.inputs[slots:]
        varying = graph.dependents([*data, *graph.effect_results()])
        self.saved = list(dict.fromkeys(value for value in self._residuals if value in varying))
        self._derived = [value for value in self._residuals if value not in varying]
        of_weights = graph.dependents(parameters[i] for i in trained) - varying
        self.loops = any(holds_up_weight_gradient(op, of_weights) for op in graph.ops)
        self.masks = bool(self.active_out) and stack == 1 and self._may_weigh_nothing()
        if self.masks:
            self.saved.append(self.results[1])

        hoisted = hoisting.worth_hoisting(graph, parameters, varying)
        self.hoisted: Program | None = None
        self.fixed = parameters
        if hoisted and settings.hoists:
            self.hoisted = Program(
                context, graph.function(parameters, hoisted), [None] * len(hoisted)
            )
            self.fixed = [*parameters, *hoisted]
        self.inputs = [*self.fixed, *data]

        at_hand = {*self.inputs, *self.results}
        fresh = [value for value in self.saved if value not in at_hand]
        places = {value: i for i, value in enumerate([*self.inputs, *self.results, *fresh])}
        self.saved_places = [places[value] for value in self.saved]
        """Where each saved value is among the program's arguments followed by its results."""
        self.function = graph.function(self.inputs, [*self.results, *fresh], effects=True)
        leaving = 0 if self.has_loss else primal.out_layouts[0].array_count
        free = context.placement.free_layouts([graph.avals[v] for v in self.results[:leaving]])
        self.result_shardings = free + [context.placement.replicated] * (count - leaving)
        shardings = self.result_shardings + [None] * len(fresh)
        self.program = Program(context, self.function, shardings, leaving=leaving)

    def _rematerialized(self, shapes: Sequence[Any]) -> Callable[..., list[Any]]:
        """The function of one microbatch, with the checkpoints that the plan gives it."""
        primal, settings = self.primal, self._settings
        found = primal.profile(primal.unstacked(self._stack, shapes), self.trained, self.active)
        if not primal.can_be_rewritten(found.graph):
            return primal.single
        return rematerialized(found, settings.recomputed, settings.loss_slices)

    def _may_weigh_nothing(self) -> bool:
        """A mean's weight comes from the microbatch's share of the rows, which is never zero."""
        inputs, weight = self.graph.inputs, self.results[1:2]
        if self.primal.objective is None or weight[0] in self.graph.constants:
            return False
        fraction = inputs[len(inputs) - self.primal.layouts[-1].array_count :]
        return weight[0] not in self.graph.dependents(fraction)

    def _trace(self, *args: Any) -> list[Any]:
        offset = len(self.group.slots)
        positions = [*self.trained, *(offset + i for i in self.active)]

        def apply(parameters: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            changed = dict(zip(positions, [*parameters, *self._entry(inputs)], strict=True))
            results = self.primal.stacked(
                self._single, self._stack, [changed.get(i, a) for i, a in enumerate(args)]
            )
            count = 1 if self.has_loss else self.primal.out_layouts[0].array_count
            self._inexact = [i for i in range(count) if signature.is_inexact(results[i])]
            return self._exit([results[i] for i in self._inexact]), results

        if not positions:
            return self.primal.stacked(self._single, self._stack, args)
        inputs = [args[offset + i] for i in self.active]
        _, pullback, results = jax.vjp(apply, [args[i] for i in self.trained], inputs, has_aux=True)
        residuals, self._pullback = jax.tree.flatten(pullback)
        return [*results, *residuals]

    def pull_back(
        self, fixed: Sequence[Any], saved: Sequence[Any], gradients: dict[int, Any]
    ) -> tuple[list[Any], dict[int, Any]]:
        """Inside a trace: from gradients of some of y's arrays to those of `trained` and of x."""
        derived = self.graph.function(self.fixed, self._derived)(*fixed)
        values = dict(zip([*self.saved, *self._derived], [*saved, *derived], strict=True))
        pullback = self._pullback.unflatten([values[value] for value in self._residuals])
        self._exit.open = [k for k, i in enumerate(self._inexact) if i in gradients]
        self._entry.forget()
        avals = {i: self.graph.avals[self.results[i]] for i in self._inexact}
        of_parameters, of_inputs = pullback(
            [gradients[i] if i in gradients else jnp.zeros_like(a) for i, a in avals.items()]
        )
        return of_parameters, {self.active[k]: of_inputs[k] for k in self._entry.reached}
