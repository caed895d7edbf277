"""Closure conversion for custom derivatives, so that they read what they would under `jax.grad`.

There a rule runs when it is called, and may use a loop's variable or a traced value. The rule of a
jaxpr runs later, so here each is traced at its call, and what it closes over becomes an operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from pipeactor.core import compat
from pipeactor.core.signature import is_inexact
from pipeactor.frontend.traced.derivatives import has_own_rule
from pipeactor.ir import builder
from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import bind


def closure_converted(fn: Callable[..., list[Any]], shapes: Sequence[Any]) -> Callable[..., Any]:
    """`fn`, with rules that close over nothing. Rules inside a `jit` or a loop stay as they are."""
    rules: list[_Rule] = []

    def traced(*args: Any) -> list[Any]:
        resume = compat.watch_operations(
            lambda eqn: rules.append(_Rule(eqn)) if has_own_rule(eqn) else None
        )
        results = fn(*args)
        resume()
        return [*(tracer for rule in rules for tracer in rule.finish()), *results]

    graph = builder.trace(traced, shapes)

    # Each call gets the values that its rule closes over as further operands.
    calls = [op for op in graph.ops if has_own_rule(op.eqn)]
    outputs, converted = iter(graph.outputs), {}
    for op, rule in zip(calls, rules, strict=True):
        converted[op.outs] = rule, tuple(next(outputs) for _ in rule.tracers)
    ops = [
        op._replace(ins=op.ins + converted[op.outs][1]) if op.outs in converted else op
        for op in graph.ops
    ]

    def apply(op: Op, operands: list[Any]) -> list[Any]:
        if op.outs not in converted:
            return op.apply(operands)
        count = len(op.eqn.invars)
        return converted[op.outs][0].call(operands[:count], operands[count:])

    return graph.program(ops, graph.inputs, list(outputs), apply)


class _Rule:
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
        self._backward = builder.trace(backward, avals)
        graphs = self._forward, self._backward
        self._closed = [
            [value for value, each in graph.constants.items() if isinstance(each, jax.core.Tracer)]
            for graph in graphs
        ]
        self.tracers = [
            g.constants[v] for g, own in zip(graphs, self._closed, strict=True) for v in own
        ]
        return self.tracers

    def call(self, operands: list[Any], closed: list[Any]) -> list[Any]:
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

        function = jax.custom_vjp(lambda *args: first_half(*args)[0])
        function.defvjp(first_half, second_half)
        return function(operands, closed)
