"""Counting what a graph costs. Nothing is compiled or run."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from pipeactor.core import trees
from pipeactor.core.signature import is_inexact
from pipeactor.ir import cost
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import Category, name_of, nested, traits_of
from pipeactor.plan.profile import ChunkProfile


def profile(graph: Graph, weights: int, active: Collection[int] = ()) -> ChunkProfile:
    """The graph's first inputs are that many `weights`. The values `active` have a gradient."""
    data = graph.inputs[weights:]
    varying = graph.dependents(data)
    ops = graph.ops_for(graph.outputs, effects=True)
    own = [op for op in ops if not varying.isdisjoint(op.ins)]
    flops = [cost.flops(op.eqn) for op in own]
    made = (
        times * trees.nbytes(var.aval)
        for eqn, times in nested(op.eqn for op in own)
        for var in eqn.outvars
    )
    whole = (op for op in own if traits_of(op.eqn).category is not Category.SELECTION)
    return ChunkProfile(
        flops=sum(flops),
        backward_flops=sum(
            cost.backward_passes(op, active) * each for op, each in zip(own, flops, strict=True)
        ),
        operations=sum(times for _, times in nested(op.eqn for op in ops)),
        activation_bytes=graph.nbytes(data) + sum(made),
        weight_bytes=graph.nbytes(graph.inputs[:weights]),
        read_bytes=graph.nbytes(value for op in whole for value in op.ins if value not in varying),
    )


def with_gradients(graph: Graph, sources: Iterable[int]) -> set[int]:
    """`sources`, and the values through which a gradient can reach them."""
    active = set(sources)
    for op in graph.ops:
        if not active.isdisjoint(op.ins) and name_of(op.eqn) != "stop_gradient":
            avals = ((value, graph.avals[value]) for value in op.outs)
            active.update(v for v, aval in avals if not hasattr(aval, "dtype") or is_inexact(aval))
    return active
