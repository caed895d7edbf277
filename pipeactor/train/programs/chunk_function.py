"""The function that a chunk differentiates: its layers and, in the last chunk, the loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from pipeactor.compute.segments import LayerGroup
from pipeactor.core import signature
from pipeactor.core.sharding import spec_of
from pipeactor.core.signature import Signature
from pipeactor.frontend.objective import Objective
from pipeactor.frontend.traced import derivatives
from pipeactor.ir import builder
from pipeactor.ir.batching import keeps_gradient
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import JIT, nested
from pipeactor.ir.profile import GraphProfile
from pipeactor.ir.sharding import Sharded
from pipeactor.ir.traced_rule import has_own_rule


class ChunkFunction:
    """The layers and the loss, as a function of `group.parameters()` and the arrays of `layouts`.

    Every trace runs the user's code anew. A jaxpr could not be differentiated in its place, since a
    custom derivative would then read its closure after the layer has returned.

    Attributes:
        out_layouts: After a trace, those of y and the new states. With an `objective`, y is
            `(total, weight, metrics)`.
        has_loss: Whether the first array of y is the loss, which a backward pass begins with.
        changes_state: Whether each microbatch gives the next one a new state.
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
        self.changes_state = bool(group.stateful)

    def single(self, *args: Any) -> list[Any]:
        y, states, more = self.group.trace(self.layouts, args, self._train)
        if self.objective is not None:
            y = self.objective.trace(y, *more)
        return self._flat([y, *states] if self._train else [y])

    def _flat(self, results: Sequence[Any]) -> list[Any]:
        parts = list(map(signature.split_traced, results))
        self.out_layouts = [layout for layout, _ in parts]
        return [array for _, arrays in parts for array in arrays]

    def stacked(
        self, single: Callable[..., list[Any]], size: int, args: Sequence[Any]
    ) -> list[Any]:
        """On `size` microbatches. If they are several, their own arrays have an axis more."""
        if size == 1:
            return single(*args)
        if 0 not in (axes := self._axes(args)):  # `vmap` needs something to map
            return jax.vmap(lambda: single(*args), axis_size=size)()
        return jax.vmap(single, axes, axis_size=size)(*args)

    def unstacked(self, size: int, shapes: Sequence[Any]) -> list[Any]:
        """The shapes of one microbatch's arguments."""

        def first(shape: Any) -> Any:
            sharding = self.group.context.placement.laid_out(spec_of(shape.sharding)[1:])
            return shape.update(shape=shape.shape[1:], sharding=sharding)

        pairs = zip(shapes, self._axes(shapes), strict=True)
        return [a if size == 1 or axis is None else first(a) for a, axis in pairs]

    def can_be_stacked(self, graph: Graph) -> bool:
        """For the graph of `single`, of which `can_stack` holds."""
        axes = self._axes([graph.avals[value] for value in graph.inputs])
        return not self.changes_state and keeps_gradient(graph, axes)

    def _axes(self, args: Sequence[Any]) -> tuple[int | None, ...]:
        start, counts = len(self.group.slots), [each.array_count for each in self.layouts]
        after_states = start + sum(counts[: 1 + len(self.group.stateful)])
        data = {*range(start, start + counts[0]), *range(after_states, len(args) - self.shared)}
        return tuple(0 if i in data and arg.shape else None for i, arg in enumerate(args))

    def profile(
        self, shapes: Sequence[Any], trained: Sequence[int], active: Sequence[int]
    ) -> GraphProfile:
        """Of `single`, with gradients for these positions among the parameters and x's arrays."""
        group, count = self.group, len(self.group.slots)
        graph = builder.trace(self.single, shapes, JIT, mark_remats=True)
        specs = (spec_of(group.weights.shardings[slot]) for slot in group.slots)
        given = {value: spec for value, spec in zip(graph.inputs, specs, strict=False) if spec}
        return GraphProfile(
            graph,
            graph.inputs[:count],
            [graph.inputs[i] for i in (*trained, *(count + i for i in active))],
            loss=graph.outputs[0] if self.has_loss else None,
            has_tail=not group.leaves,
            sharded=Sharded(group.context.placement.axes, given),
        )

    def can_be_rewritten(self, graph: Graph) -> bool:
        """Whether its custom derivatives mean the same in `graph` as in the user's code."""
        eqns = nested(op.eqn for op in graph.ops)
        has_loss = self.objective is not None and self.objective.loss is not None
        if all(layer.rules_checked for layer in self.group.layers) and not has_loss:
            return True
        if not any(has_own_rule(eqn) for eqn, _ in eqns):
            return True
        shapes = [graph.avals[value] for value in graph.inputs]
        jaxpr = jax.make_jaxpr(lambda *args: self.single(*args))(*shapes)
        return derivatives.first_unfixed(jaxpr, self.single, shapes) is None
