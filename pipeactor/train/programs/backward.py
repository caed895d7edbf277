"""A chunk's backward pass: whole, or cut into the input gradient and a deferred weight gradient."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.compute.compiler import Tuning
from pipeactor.compute.loaded_layer import LeafInfo
from pipeactor.compute.programs import Program
from pipeactor.core.signature import shape_of
from pipeactor.ir import builder
from pipeactor.ir.gradients import cpu_blocks, cpu_matmul
from pipeactor.ir.gradients.scan_fission import fission
from pipeactor.ir.gradients.scan_in_place import Sum, in_place
from pipeactor.ir.gradients.scatter_in_place import scatter_in_place
from pipeactor.ir.gradients.wide_sums import widen_sums
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import CALLS, REMAT
from pipeactor.train.programs.forward import Forward

WEIGHT = -1
"""Among gradients by position, the place of a flag that says whether the loss had any weight.

A microbatch of weight zero adds nothing to any accumulator, not even NaN. The flag goes back with
the gradients, so that the host never has to wait for the weight.
"""
_FLAG = jax.ShapeDtypeStruct((), bool)


class Backward:
    """The programs of a backward pass, for gradients at the positions `given` among y's arrays.

    `program` takes the fixed values, the saved values, the gradients and, unless `split`, the
    accumulators. It gives the gradients of x at the positions `reached`, and then the new
    accumulators or, if `split`, the intermediates. `deferred` then takes the fixed values, those
    at `deferred_places` and the accumulators. `fused` is the forward program and `program` in one,
    for the chunk with the loss.
    """

    def __init__(
        self, forward: Forward, given: Sequence[int], accumulators: Sequence[Any], split: bool
    ) -> None:
        self._forward, self._given, self._split = forward, given, split
        self.reached: tuple[int, ...] = ()
        self._infos = [forward.group.weights.infos[forward.group.slots[i]] for i in forward.trained]
        context, count = forward.group.context, len(forward.fixed)
        placement = context.placement
        avals = forward.graph.avals
        shapes = [shape_of(avals[value]) for value in (*forward.fixed, *forward.saved)]
        shapes += [_FLAG if i == WEIGHT else shape_of(avals[forward.results[i]]) for i in given]
        args = [placement.abstract(array) for array in (*shapes, *accumulators)]
        graph = builder.trace(self._trace, args, CALLS | REMAT if split else CALLS)
        if split:
            graph = fission(graph, graph.outputs[: len(self.reached)])
        graph = widen_sums(self._adding_in_place(graph, len(shapes)))
        if placement.device.platform == "cpu" and not placement.uses_mesh:
            graph = cpu_blocks.in_blocks(cpu_matmul.flatten_products(graph))
        self.graph = graph

        parameters, known = graph.inputs[:count], graph.inputs[: len(shapes)]
        old_accumulators = graph.inputs[len(shapes) :]
        of_inputs, new_accumulators = (
            graph.outputs[: len(self.reached)],
            graph.outputs[len(self.reached) :],
        )
        # A gradient lies as its activation does.
        shardings: list[Any] = [
            placement.laid_out(spec or ()) for spec in map(forward.specs.get, self.reached)
        ]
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
            self.deferred = Program(context, deferred, sum_shardings, donate, tuning=Tuning.FRUGAL)
            self._function = graph.function(known, [*of_inputs, *fresh], effects=True)
            shardings += [None] * len(fresh)
            accumulators = ()
        else:
            self._function = graph.function(graph.inputs, graph.outputs, effects=True)
            shardings += sum_shardings
        self.program = Program(context, self._function, shardings, _after(known, accumulators))
        if split:
            shardings = shardings[: len(of_inputs)] + [None] * len(self.deferred_places)
        donate = _after(forward.inputs, accumulators)
        self.fused = Program(context, self._fused, forward.result_shardings + shardings, donate)

    def _trace(self, *args: Any) -> list[Any]:
        forward, source = self._forward, iter(args)
        fixed = [next(source) for _ in forward.fixed]
        saved = [next(source) for _ in forward.saved]
        gradients = {position: next(source) for position in self._given}
        counts = saved[-1] != 0 if forward.masks else gradients.pop(WEIGHT, None)
        if forward.has_loss:
            total = forward.graph.avals[forward.results[0]]
            gradients = {0: jnp.ones(total.shape, total.dtype)}
        of_parameters, of_inputs = forward.pull_back(fixed, saved, gradients)
        flag = [] if counts is None else [counts]
        if flag and of_inputs:
            of_inputs[WEIGHT] = counts
        self.reached = tuple(of_inputs)
        triples = zip(self._infos, source, of_parameters, strict=True)
        totals = [_accumulate(*each, *flag) for each in triples]
        return [*of_inputs.values(), *totals, *of_parameters, *flag]

    def _adding_in_place(self, graph: Graph, first_accumulator: int) -> Graph:
        """From the graph of `_trace`, one that gives only the gradients of x and the totals."""
        first, count = len(self.reached), len(self._infos)
        outputs, rest = graph.outputs[: first + count], graph.outputs[first + count :]
        sums = [
            Sum(first + i, total, rest[i], functools.partial(_accumulate, info), (*rest[count:],))
            for i, (info, total) in enumerate(
                zip(self._infos, graph.inputs[first_accumulator:], strict=True)
            )
        ]
        before = graph.ops_for(outputs[:first], effects=True) if self._split else ()
        added = [each for each in sums if not self._infos[each.output - first].takes_maximum]
        graph = scatter_in_place(dataclasses.replace(graph, outputs=outputs), added)
        return in_place(graph, sums, before)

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
        inputs, accumulators = args[: len(forward.inputs)], args[len(forward.inputs) :]
        results = forward.function(*inputs)
        values = [*inputs, *results]
        known = [*inputs[: len(forward.fixed)], *(values[i] for i in forward.saved_places)]
        rest = self._function(*known, *accumulators)
        if self._split:
            values = [*known, *rest]
            rest = [*rest[: len(self.reached)], *(values[i] for i in self.deferred_places)]
        return [*results[: len(forward.results)], *rest]


def _accumulate(
    info: LeafInfo, total: jax.Array, gradient: jax.Array, counts: Any = None
) -> jax.Array:
    if counts is not None:
        gradient = jnp.where(counts, gradient, jnp.zeros_like(gradient))
    return (jnp.maximum if info.takes_maximum else jnp.add)(total, gradient.astype(total.dtype))


def _after(first: Sequence[Any], then: Sequence[Any]) -> range:
    return range(len(first), len(first) + len(then))
