"""The graphs inside a call, a `cond` or a `scan`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from jax.extend.core import JaxprEqn

from pipeactor.ir.graph import Graph, body_of

WITH_BODIES = frozenset({"jit", "closed_call", "cond", "scan"})


class Body(Graph):
    """A graph that JAX has already traced."""

    def __init__(self, body: Any, inline: Collection[str]) -> None:
        self.avals, self.constants, self.ops, self._inline = [], {}, [], inline
        self.inputs = [self._new_value(var.aval) for var in getattr(body, "jaxpr", body).invars]
        self.outputs = self._add_body(body, self.inputs)


def bodies(graph: Graph, eqn: JaxprEqn) -> list[Graph]:
    """The bodies of an operation of `graph`, with the same calls inlined."""
    found = eqn.params["branches"] if eqn.primitive.name == "cond" else [body_of(eqn)]
    return [Body(body, graph._inline) for body in found]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carried)
