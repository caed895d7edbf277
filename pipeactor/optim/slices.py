"""Rewrites a traced optimizer so that each slice of a stacked leaf is a parameter of its own."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence

from pipeactor.ir.graph import Graph
from pipeactor.ir.regions import Slicing
from pipeactor.ir.slicing import SlicedGraph, propagate, slice_graph
from pipeactor.optim.state import StateSlice
from pipeactor.optim.tracing import TracedOptimizer

LARGEST_GATHER = 2**22
"""A value with so many entries may be sent whole to every stage, as stacked biases are."""


def in_slices(
    traced: TracedOptimizer, slicings: Mapping[int, Slicing], *, strict: bool = True
) -> TracedOptimizer:
    """`slicings` is by the parameter's index. State that is made from slices is sliced too.

    If `strict`, it raises ValueError where a large value would have to be put together.
    """
    params = [slicings.get(index) for index in range(len(traced.params))]
    state = _state_slicings(traced, params)
    sliced = copy.copy(traced)
    sliced.init = _slice(traced, traced.init, params, state, strict)
    sliced.update = _slice(
        traced, traced.update, [*params, *state, *params], [*params, *state], strict
    )
    sliced.params, sliced.names, sliced.state = [], [], {}
    for param, name, slicing in zip(traced.params, traced.names, params, strict=True):
        for span in slicing.spans if slicing else [None]:
            sliced.params.append(param.update(shape=span.shape(param.shape)) if span else param)
            sliced.names.append(f"{name}{span or ''}")
    for path, slicing in zip(traced.state, state, strict=True):
        for span in slicing.spans if slicing else [None]:
            sliced.state[f"{path}{span or ''}"] = StateSlice(path, slicing, span)
    return sliced


def _state_slicings(
    traced: TracedOptimizer, params: Sequence[Slicing | None]
) -> list[Slicing | None]:
    def results(graph: Graph, inputs: Sequence[Slicing | None]) -> list[Slicing | None]:
        found = propagate(graph, _by_value(graph, inputs))
        return [found.get(value) for value in graph.outputs]

    state = results(traced.init, params)
    while True:
        updated = results(traced.update, [*params, *state, *params])[len(params) :]
        if (merged := [old or new for old, new in zip(state, updated, strict=True)]) == state:
            return state
        state = merged


def _by_value(graph: Graph, inputs: Sequence[Slicing | None]) -> dict[int, Slicing]:
    return {value: each for value, each in zip(graph.inputs, inputs, strict=False) if each}


def _slice(
    traced: TracedOptimizer,
    graph: Graph,
    inputs: Sequence[Slicing | None],
    outputs: Sequence[Slicing | None],
    strict: bool,
) -> SlicedGraph:
    given = _by_value(graph, inputs)
    sliced = slice_graph(graph, given, dict(enumerate(outputs)))
    for value, reader in sliced.gathers if strict else ():
        if math.prod(shape := graph.avals[value].shape) > LARGEST_GATHER:
            names = [*traced.names, *(f"state{path}" for path in traced.state), *traced.names]
            name = names[graph.inputs.index(_origin(graph, sliced.slicings, value))]
            raise ValueError(
                f"optimizer cannot be split by stage: {f'its `{reader}`' if reader else 'a result'}"
                f" needs all of an array of shape {shape} that comes from {name}, whose layers "
                f"along axis {sliced.slicings[value].axis} are held apart. Give that leaf another "
                "optimizer with optax.partition, or use only operations that treat each layer "
                "alone or reduce over them"
            )
    return sliced


def _origin(graph: Graph, slicings: Mapping[int, Slicing], value: int) -> int:
    """The first sliced input that a sliced value is made from."""
    sources = {value}
    for op in reversed(graph.ops):
        if not sources.isdisjoint(op.outs):
            sources.update(operand for operand in op.ins if operand in slicings)
    return next(each for each in graph.inputs if each in sources)
