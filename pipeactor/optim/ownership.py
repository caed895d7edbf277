"""Finds the parameter to which each value and each leaf of the optimizer's state belongs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.slicing import SlicedGraph
from pipeactor.optim.tracing import TracedOptimizer


def may_travel(graph: Graph, value: int) -> bool:
    """Whether a value may go between stages: a scalar, or what slices contribute to a whole."""
    if isinstance(graph, SlicedGraph) and value in graph.joined:
        return True
    aval = graph.avals[value]
    return math.prod(aval.shape) <= 1 and not jnp.issubdtype(aval.dtype, jax.dtypes.extended)


def anchors(graph: Graph, op: Op, homes: Mapping[int, int]) -> list[int]:
    """The parameters whose tensors `op` reads, and which therefore fix where it runs."""
    return [homes[v] for v in op.ins if v in homes and not may_travel(graph, v)]


def spread_homes(graph: Graph, inputs: Mapping[int, int]) -> dict[int, int]:
    """Extend value -> parameter from the inputs to every result of an operation on their tensors.

    The other values follow from scalars and replicated state: any stage can compute them.
    """
    homes = dict(inputs)
    for op in graph.ops:
        if found := anchors(graph, op, homes):
            homes.update(dict.fromkeys(op.outs, found[0]))
    return homes


def update_input_homes(traced: TracedOptimizer, owners: list[int | None]) -> dict[int, int]:
    params = range(len(traced.params))
    pairs = zip(traced.update.inputs, [*params, *owners, *params], strict=False)
    return {value: owner for value, owner in pairs if owner is not None}


def init_input_homes(traced: TracedOptimizer) -> dict[int, int]:
    return {value: index for index, value in enumerate(traced.init.inputs)}


def state_owners(traced: TracedOptimizer, model: Any) -> list[int | None]:
    """The parameter of each state array: by its path, else by the tensor that it is made from.

    Paths count only for a list of whole layers. Another tree could be mistaken for one of the
    optimizer's own tuples or dicts.
    """
    by_path = {}
    if type(model) is list and not isinstance(traced.update, SlicedGraph):
        by_path = _owners_by_path(traced.layout.treedef.unflatten(traced.layout.names), model)
    owners = [by_path.get(name) for name in traced.state]
    _adopt(owners, traced.init, init_input_homes(traced))
    while _adopt(owners, traced.update, update_input_homes(traced, owners)):
        pass
    return owners


def _owners_by_path(names: Any, model: Any) -> dict[str, int]:
    """A list as long as the model mirrors it: a leaf at or below a parameter's path is its own."""
    params = {path: index for index, (path, _) in enumerate(jax.tree.leaves_with_path(model))}

    def mirrors_model(node: Any) -> bool:
        return type(node) is type(model) and len(node) == len(model)

    return {
        name: params[path[:length]]
        for mirror in filter(mirrors_model, jax.tree.leaves(names, is_leaf=mirrors_model))
        for path, name in jax.tree.leaves_with_path(mirror)
        for length in range(1, len(path) + 1)
        if path[:length] in params
    }


def _adopt(owners: list[int | None], graph: Graph, inputs: Mapping[int, int]) -> bool:
    """Give each ownerless state tensor to the parameter it is computed from. True if any was."""
    homes = spread_homes(graph, inputs)
    adopted = False
    for index, value in enumerate(graph.outputs[len(graph.outputs) - len(owners) :]):
        if owners[index] is None and value in homes and not may_travel(graph, value):
            owners[index] = homes[value]
            adopted = True
    return adopted
