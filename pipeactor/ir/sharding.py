"""How a graph's values are likely to be divided over a mesh. XLA has the last word."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeactor.core import trees
from pipeactor.core.sharding import Spec, spec_of
from pipeactor.ir.dimensions import dimensions
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import name_of, scan_counts


class Sharded(NamedTuple):
    """The size of each axis of a mesh, and the specs of the values that are divided over it."""

    mesh: Mapping[str, int] = {}
    specs: Mapping[int, Spec] = {}

    def devices(self, spec: Spec) -> int:
        return math.prod(self.mesh.get(name, 1) for names in spec for name in names)

    def nbytes(self, graph: Graph, value: int) -> float:
        """What one device holds of it."""
        return trees.nbytes(graph.avals[value]) / self.devices(self.specs.get(value, ()))

    def through(self, graph: Graph) -> Sharded:
        """With the specs that follow from those of the graph's inputs, and from its constraints."""
        if math.prod(self.mesh.values()) == 1:
            return self
        specs = dict(self.specs)
        for op in graph.ops:
            found = declared(op) or _inherited(graph, op, [specs.get(v, ()) for v in op.ins])
            specs.update(pair for pair in zip(op.outs, found, strict=False) if any(pair[1]))
        return Sharded(self.mesh, specs)


def declared(op: Op) -> list[Spec]:
    """The specs that an operation itself gives its results, if it does."""
    params = op.eqn.params
    given: Any = {
        "sharding_constraint": [params.get("sharding")],
        "reshard": [params.get("dst_sharding")],
        "device_put": params.get("devices"),
        "shard_map": params.get("out_specs"),
        "jit": params.get("out_shardings"),
    }.get(name_of(op.eqn))
    return specs if any(specs := list(map(spec_of, given or ()))) else []


def _inherited(graph: Graph, op: Op, ins: list[Spec]) -> list[Spec]:
    """An axis of the mesh stays on the dimension that it had in the first operand with it."""
    if not any(ins):
        return []
    if name_of(op.eqn) == "scan":
        first, carried = scan_counts(op.eqn)
        return ins[first : first + carried]
    if name_of(op.eqn) == "custom_jvp_call":  # an activation function, as a rule
        shape = graph.avals[op.ins[-1]].shape
        return [ins[-1] if graph.avals[value].shape == shape else () for value in op.outs]
    found, used = dimensions(op.eqn), set[str]()
    outs: list[list[tuple[str, ...]]] = [[()] * graph.avals[v].ndim for v in op.outs if found]
    for operand, spec in enumerate(ins):
        for dimension in found:
            axis = dimension.ins[operand]
            names = spec[axis] if axis is not None and axis < len(spec) else ()
            if names and used.isdisjoint(names):
                used.update(names)
                for out, place in zip(outs, dimension.outs, strict=True):
                    if place is not None and not out[place]:
                        out[place] = names
    return list(map(tuple, outs))
