"""A custom derivative as two graphs, which need none of the Python code of its rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from pipeactor.core import compat
from pipeactor.core.signature import is_inexact
from pipeactor.ir import builder
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import CUSTOM_DERIVATIVES, name_of


def has_own_rule(eqn: JaxprEqn) -> bool:
    """Whether it has a custom derivative that is not one of JAX's."""
    return name_of(eqn) in CUSTOM_DERIVATIVES and not compat.is_jaxs_rule(eqn)


class TracedRule:
    """Both passes of one call. `tracers` are the values of the outer trace that they read."""

    def __init__(self, eqn: JaxprEqn) -> None:
        avals: list[Any] = [var.aval for var in eqn.invars]
        first, self._count = compat.closed_over_operands(eqn), len(eqn.outvars)
        self._varied = [i for i, aval in enumerate(avals) if i >= first and is_inexact(aval)]
        self._structure: Any = None

        def forward(*operands: Any) -> list[Any]:
            def call(changed: dict[int, Any]) -> list[Any]:
                return bind(eqn, *(changed.get(i, each) for i, each in enumerate(operands)))

            results, pullback = jax.vjp(call, {i: operands[i] for i in self._varied})
            residuals, self._structure = jax.tree.flatten(pullback)
            return [*results, *residuals]

        self._forward = builder.trace(forward, avals)
        self.tracers: list[Any] = []

    def finish(self) -> list[Any]:
        """Trace the backward pass, which runs after the function under `jax.grad` too."""

        def backward(*arrays: Any) -> list[Any]:
            (found,) = self._structure.unflatten(arrays[self._count :])(list(arrays[: self._count]))
            return [found[i] for i in self._varied]

        avals = [self._forward.avals[value] for value in self._forward.outputs]
        avals[: self._count] = (aval.to_tangent_aval() for aval in avals[: self._count])
        self._backward, self._structure = builder.trace(backward, avals), None
        graphs = self._forward, self._backward
        self._closed = [
            [value for value, each in graph.constants.items() if isinstance(each, jax.core.Tracer)]
            for graph in graphs
        ]
        self.tracers = [
            g.constants[v] for g, own in zip(graphs, self._closed, strict=True) for v in own
        ]
        return self.tracers

    def call(
        self, operands: list[Any], closed: list[Any], primal: Callable[..., Any] | None = None
    ) -> list[Any]:
        """Where it is not differentiated, it runs `primal(*operands)` or else the forward pass."""
        early, count = len(self._closed[0]), self._count
        forward, backward = (
            graph.function([*graph.inputs, *own], graph.outputs, effects=True)
            for graph, own in zip((self._forward, self._backward), self._closed, strict=True)
        )

        def first_half(operands: list[Any], closed: list[Any]) -> tuple[list[Any], list[Any]]:
            made = forward(*operands, *closed[:early])
            return made[:count], [*made[count:], *closed[early:]]

        def second_half(residuals: list[Any], cotangents: list[Any]) -> tuple[Any, None]:
            found = dict(zip(self._varied, backward(*cotangents, *residuals), strict=True))
            return list(map(found.get, range(len(operands)))), None

        @jax.custom_vjp
        def function(operands: list[Any], closed: list[Any]) -> list[Any]:
            return primal(*operands) if primal else first_half(operands, closed)[0]

        function.defvjp(first_half, second_half)
        return function(operands, closed)
