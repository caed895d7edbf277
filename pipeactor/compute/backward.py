"""A chunk's backward pass: whole, or cut into the input gradient and a deferred weight gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.compute.forward import Forward
from pipeactor.compute.graph import CALLS, REMAT, Graph
from pipeactor.compute.loaded_layer import LeafInfo
from pipeactor.compute.programs import Program


class Backward:
    """The programs of a backward pass, for gradients at the positions `given` among y's arrays.

    `program` takes the parameters, the saved values, the gradients and, unless `split`, the
    accumulators. It gives the gradients of x at the positions `reached`, and then the new
    accumulators or, if `split`, the intermediates. `deferred` then takes the parameters, the values
    at `deferred_places` and the accumulators. `fused` is the forward program and `program` in one,
    for the chunk with the loss.
    """

    def __init__(
        self, forward: Forward, given: Sequence[int], accumulators: Sequence[Any], split: bool
    ) -> None:
        self._forward, self._given, self._split = forward, given, split
        self.reached: tuple[int, ...] = ()
        context, count = forward.group.context, len(forward.group.slots)
        placement = context.placement
        sources = [*forward.graph.inputs[:count], *forward.saved]
        sources += [forward.results[i] for i in given]
        shapes = [_shape(forward.graph.avals[value]) for value in sources]
        args = [placement.abstract(array) for array in (*shapes, *accumulators)]
        self.graph = graph = Graph(self._trace, args, CALLS | REMAT if split else CALLS)

        parameters, known = graph.inputs[:count], graph.inputs[: len(sources)]
        old_accumulators = graph.inputs[len(sources) :]
        of_inputs, new_accumulators = (
            graph.outputs[: len(self.reached)],
            graph.outputs[len(self.reached) :],
        )
        shardings: list[Any] = [placement.replicated] * len(of_inputs)
        sum_shardings = [placement.abstract(array).sharding for array in accumulators]
        if split:
            kept = self._kept_for_later(known[count:], of_inputs, new_accumulators)
            fresh = [value for value in kept if value not in {*known, *of_inputs}]
            places = {value: i for i, value in enumerate([*known, *of_inputs, *fresh])}
            self.deferred_places = [places[value] for value in kept]
            later = [*parameters, *kept, *old_accumulators]
            donate = range(len(later) - len(accumulators), len(later))
            # The weights' gradients are independent, and would otherwise all exist at once.
            deferred = graph.function(later, new_accumulators)
            self.deferred = Program(context, deferred, sum_shardings, donate, frugal=True)
            self._function = graph.function(known, [*of_inputs, *fresh], effects=True)
            shardings += [None] * len(fresh)
            accumulators = ()
        else:
            self._function = graph.function(graph.inputs, graph.outputs, effects=True)
            shardings += sum_shardings
        self.program = Program(context, self._function, shardings, _after(known, accumulators))
        if split:
            shardings = shardings[: len(of_inputs)] + [None] * len(self.deferred_places)
        donate = _after(forward.graph.inputs, accumulators)
        self.fused = Program(context, self._fused, forward.result_shardings + shardings, donate)

    def _trace(self, *args: Any) -> list[Any]:
        forward, source = self._forward, iter(args)
        parameters = [next(source) for _ in forward.group.slots]
        saved = [next(source) for _ in forward.saved]
        gradients = {position: next(source) for position in self._given}
        if forward.objective is not None:
            gradients = {0: jnp.ones((), forward.graph.avals[forward.results[0]].dtype)}
        of_parameters, of_inputs = forward.pull_back(parameters, saved, gradients)
        if forward.objective is not None:  # a microbatch of weight zero adds nothing, not even NaN
            of_parameters = [jnp.where(saved[-1] != 0, g, jnp.zeros_like(g)) for g in of_parameters]
        self.reached = tuple(of_inputs)
        infos = [forward.group.weights.infos[forward.group.slots[i]] for i in forward.trained]
        return [*of_inputs.values(), *map(_accumulate, infos, source, of_parameters)]

    def _kept_for_later(
        self, data: Sequence[int], of_inputs: Sequence[int], new_accumulators: Sequence[int]
    ) -> list[int]:
        """What the weight gradient reads, among what exists once the input gradient is done."""
        graph = self.graph
        varying = graph.dependents([*data, *graph.effect_results()])
        done = graph.ops_for(of_inputs, effects=True)
        at_hand = {*data, *(value for op in done for value in op.outs if value in varying)}
        read = (value for op in graph.ops_for(new_accumulators, at_hand) for value in op.ins)
        return list(dict.fromkeys(value for value in read if value in at_hand))

    def _fused(self, *args: Any) -> list[Any]:
        forward = self._forward
        inputs, accumulators = args[: len(forward.graph.inputs)], args[len(forward.graph.inputs) :]
        results = forward.function(*inputs)
        values = [*inputs, *results]
        known = [*inputs[: len(forward.group.slots)], *(values[i] for i in forward.saved_places)]
        rest = self._function(*known, *accumulators)
        if self._split:
            values = [*known, *rest]
            rest = [*rest[: len(self.reached)], *(values[i] for i in self.deferred_places)]
        return [*results[: len(forward.results)], *rest]


def _accumulate(info: LeafInfo, total: jax.Array, gradient: jax.Array) -> jax.Array:
    return (jnp.maximum if info.takes_maximum else jnp.add)(total, gradient.astype(total.dtype))


def _shape(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _after(first: Sequence[Any], then: Sequence[Any]) -> range:
    return range(len(first), len(first) + len(then))
