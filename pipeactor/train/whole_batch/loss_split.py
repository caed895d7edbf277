"""`per_microbatch=True`: dividing the last chunk into its layers and its loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pipeactor.compute.loaded_layer import LeafInfo
from pipeactor.compute.segments import LayerGroup
from pipeactor.core import signature, trees
from pipeactor.core.signature import Signature, is_inexact, shape_of
from pipeactor.frontend.objective import Objective
from pipeactor.ir import builder, cost
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import JIT
from pipeactor.ir.rows.facts import TERM, Axis, Fact, Mixing, Origin, RowSpan, View

_AVERAGED = Mixing("the mean over the microbatches", "the layers' output")


class Divided(NamedTuple):
    """The layers' `outputs` and new `states`. `rest(parameters, outputs)` gives the loss its y."""

    outputs: list[Any]
    states: list[Any]
    rest: Callable[[Sequence[Any], Sequence[Any]], Any]


def run_layers(
    group: LayerGroup,
    objective: Objective,
    layouts: Sequence[Signature],
    args: Sequence[Any],
    train: bool,
) -> Divided:
    """Inside a trace. Where the model returns its loss, the layers end with its last weight."""
    if objective.loss is not None or not group.layers:
        y, states, _ = group.trace(layouts, args, train)
        layout, outputs = signature.split_traced(y)
        return Divided(outputs, states, lambda _, given: trees.unflatten(layout.fill(given)))
    *others, last = group.layers
    x, states, _ = group.trace(layouts, args, train, others)
    count = len(group.slots)
    before_key = count + sum(each.array_count for each in layouts[: 1 + len(states)])
    key = [args[before_key]] if last.wants_key else []
    x_layout, data = signature.split_traced(x)
    state_layout, state = signature.split_traced(states[-1] if last.has_state else None)
    made: list[Signature] = []

    def apply(*arrays: Any) -> list[Any]:
        source = iter(arrays)
        parameters = dict(zip(group.slots, source, strict=False))
        own, old = (trees.unflatten(each.fill(source)) for each in (x_layout, state_layout))
        y_and_state = last.trace(parameters, own, old, next(source, None), train)
        made[:], results = zip(*map(signature.split_traced, y_and_state), strict=True)
        return [array for each in results for array in each]

    given = [*args[:count], *data, *state, *key]
    graph = builder.trace(apply, list(map(shape_of, given)), JIT)
    results, written = graph.outputs[: made[0].array_count], graph.outputs[made[0].array_count :]
    frontier = _frontier(
        graph, [group.weights.infos[slot] for slot in group.slots], len(data), results
    )
    arrays = graph.function(graph.inputs, [*frontier, *written], effects=True)(*given)
    if last.has_state:
        states[-1] = trees.unflatten(made[1].fill(arrays[len(frontier) :]))
    finish = graph.function([*graph.inputs[:count], *frontier], results)
    return Divided(
        list(map(jnp.asarray, arrays[: len(frontier)])),
        states,
        lambda parameters, given: trees.unflatten(made[0].fill(finish(*parameters, *given))),
    )


def _frontier(
    graph: Graph, infos: Sequence[LeafInfo], data: int, results: Sequence[int]
) -> list[int]:
    """What the loss reads of the input, and of all that is made until data last meets a weight."""
    own, parameters = graph.inputs[len(infos) :], list(zip(graph.inputs, infos, strict=False))
    of_data, of_others = graph.dependents(own[:data]), graph.dependents(own[data:])
    large = [value for value, info in parameters if info.is_weight]
    weights = {v for v in graph.dependents(large) - of_data if cost.size(graph.avals[v]) > 1}
    meet = (i for i, op in enumerate(graph.ops) if of_data & {*op.ins} and weights & {*op.ins})
    made = {value for op in graph.ops[: max(meet, default=-1) + 1] for value in op.outs}
    activations = of_data & (
        graph.dependents(v for v, i in parameters if not i.is_constant) | of_others
    )
    layers = {*own, *(made & activations), *(of_others - of_data)}
    read = {*results, *(value for op in graph.ops_for(results, layers) for value in op.ins)}
    return sorted(read & layers)


def whole_of(own: Any, whole: Any | None, size: int, rows: int) -> tuple[Any, Fact]:
    """The type in the whole batch of an output of the layers, and what is known about it.

    `own` is its type in a microbatch of that `size`. What has no rows is averaged.
    """
    if whole is None:  # the layers take nothing but microbatches
        has_rows = own.ndim and own.shape[0] % size == 0
        shape = (own.shape[0] // size * rows, *own.shape[1:]) if has_rows else own.shape
        whole = jax.ShapeDtypeStruct(shape, own.dtype, weak_type=own.weak_type)
    if own.shape == whole.shape:
        return whole, Fact(Origin.SUM, active=is_inexact(own), grows=True, mixing=_AVERAGED)
    for axis in map(Axis, range(whole.ndim)):
        fits = whole.shape[axis.dim] % rows == 0
        if fits and RowSpan(0, size, rows).shape(whole.shape, axis) == own.shape:
            return whole, Fact(Origin.ROWS, axis, active=is_inexact(own))
    raise ValueError(
        f"with per_microbatch=True, the loss gets the layers' outputs of all microbatches, but one "
        f"has the shape {own.shape} for {size} rows and {whole.shape} for {rows}, so they cannot "
        "be joined; to have the loss see each microbatch by itself, pass Microbatches"
    )


def in_view(span: RowSpan, output: Any, view: View) -> Any:
    """An output of the layers, as the program of the loss takes it."""
    if view is not TERM:
        return output
    return output * (span.size / span.rows) if is_inexact(output) else span.view_of(output, TERM)
