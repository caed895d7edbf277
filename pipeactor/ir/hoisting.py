"""Finds computations on the weights alone that can run once for a step, not for each microbatch."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import Category, traits_of

_SMALLEST_SOURCE_BYTES = 64 << 10


def worth_hoisting(graph: Graph, parameters: Sequence[int], varying: Collection[int]) -> list[int]:
    """Values such as a weight's cast to bfloat16, or its norm. They take half the weights at most.

    A value qualifies if it is at most half as large as what it is made from. Anything larger is as
    quick to compute again as to read.
    """
    source_bytes = {value: graph.nbytes([value]) for value in parameters}
    room, made_by = sum(source_bytes.values()) // 2, {}
    wanted = [value for value in graph.outputs if value not in varying]
    for op in graph.ops_for(graph.outputs, effects=True):
        sources = [value for value in op.ins if value in source_bytes]
        if op.eqn.effects or any(value in varying for value in op.ins):
            wanted += sources
        elif sources:
            selects = traits_of(op.eqn).category is Category.SELECTION
            for value in op.outs:
                largest = max(map(source_bytes.__getitem__, sources))
                source_bytes[value] = graph.nbytes([value]) if selects else largest
                made_by[value] = op
    hoisted = []
    while wanted:
        if (maker := made_by.pop(value := wanted.pop(), None)) is None:
            continue
        size = graph.nbytes([value])
        if source_bytes[value] >= max(2 * size, _SMALLEST_SOURCE_BYTES) and 0 < size <= room:
            hoisted.append(value)
            room -= size
        else:
            wanted += maker.ins
    return sorted(hoisted)
