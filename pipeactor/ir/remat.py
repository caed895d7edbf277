"""Graphs in which `jax.checkpoint` is a mark on each operation, so that cuts can cross it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import JaxprEqn

from pipeactor.ir.graph import REMAT, Graph, Op
from pipeactor.ir.primitives import name_of, params_of


class Remat(NamedTuple):
    """One call of `jax.checkpoint`."""

    number: int
    policy: Any
    prevent_cse: bool


class RematGraph(Graph):
    """A graph with the bodies of `jax.checkpoint` inlined.

    Attributes:
        remats: By the id of an operation, the checkpoints around it, from the outermost.
    """

    remats: dict[int, tuple[Remat, ...]]
    _open: tuple[Remat, ...] = ()

    def _add_eqn(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> list[int]:
        if name_of(eqn) not in REMAT or (params := params_of(eqn))["differentiated"]:
            return super()._add_eqn(eqn, ins)
        outer, cse = self._open, params["prevent_cse"]
        prevent = any(cse) if isinstance(cse, tuple) else cse
        self._open = (*outer, Remat(len(self.avals), params["policy"], prevent))
        outs = self._add_body(params["jaxpr"], ins)
        self._open = outer
        return outs

    def _add_op(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> Op:
        op = super()._add_op(eqn, ins)
        self.remats[id(op)] = self._open
        return op


class Marked(Protocol):
    """`run(*ins) -> outs`, inside the checkpoints `remats`."""

    @property
    def run(self) -> Callable[..., Sequence[Any]]: ...
    @property
    def ins(self) -> tuple[int, ...]: ...
    @property
    def outs(self) -> tuple[int, ...]: ...
    @property
    def remats(self) -> tuple[Remat, ...]: ...


def evaluate(
    nodes: Sequence[Marked], arrays: dict[int, Any], wanted: Collection[int], depth: int = 0
) -> None:
    """Add the values `wanted` to `arrays`, with the user's checkpoints from `depth` inwards."""
    last_read = {value: i for i, node in enumerate(nodes) for value in node.ins}
    end = 0
    for remats, members in itertools.groupby(nodes, lambda node: node.remats[depth : depth + 1]):
        group = list(members)
        end += len(group)
        if remats:
            made = (value for node in group for value in node.outs)
            outs = [value for value in made if value in wanted or last_read.get(value, -1) >= end]
            _checkpoint(remats[0], group, arrays, outs, depth + 1)
            continue
        for node in group:
            results = node.run(*(arrays[value] for value in node.ins))
            arrays.update(zip(node.outs, results, strict=True))


def _checkpoint(
    remat: Remat, nodes: Sequence[Marked], arrays: dict[int, Any], outs: list[int], depth: int
) -> None:
    def body() -> list[Any]:
        inner = {value: arrays[value] for node in nodes for value in node.ins if value in arrays}
        evaluate(nodes, inner, set(outs), depth)
        return [inner[value] for value in outs]

    results = jax.checkpoint(body, policy=remat.policy, prevent_cse=remat.prevent_cse)()
    arrays.update(zip(outs, results, strict=True))
