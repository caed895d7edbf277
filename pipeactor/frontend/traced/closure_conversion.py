"""Closure conversion for custom derivatives, so that they read what they would under `jax.grad`.

There a rule runs when it is called, and may use a loop's variable or a traced value. The rule of a
jaxpr runs later, so here each is traced at its call, and what it closes over becomes an operand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from pipeactor.core import compat
from pipeactor.frontend.traced.derivatives import first_unfixed
from pipeactor.ir import builder
from pipeactor.ir.graph import Op
from pipeactor.ir.traced_rule import TracedRule, has_own_rule


def with_fixed_rules(
    fn: Callable[..., list[Any]], shapes: Sequence[Any]
) -> tuple[Any, JaxprEqn | None]:
    """The jaxpr of `fn`, and the first call in it whose rule could not be made to mean the same."""
    jaxpr = jax.make_jaxpr(fn)(*shapes)
    if unfixed := first_unfixed(jaxpr, fn, shapes):
        with contextlib.suppress(Exception):
            converted = _closure_converted(fn, shapes)
            jaxpr = jax.make_jaxpr(converted)(*shapes)
            unfixed = first_unfixed(jaxpr, converted, shapes)
    return jaxpr, unfixed


def unfixed_error(line: str) -> ValueError:
    """For a caller of `with_fixed_rules` that cannot run the Python function instead."""
    return ValueError(
        "a custom derivative reads a traced value, or a variable that changes after its call; "
        f"pass the value as an argument, or bind it with functools.partial: {line.strip()}"
    )


def _closure_converted(fn: Callable[..., list[Any]], shapes: Sequence[Any]) -> Callable[..., Any]:
    """`fn`, with rules that close over nothing. Rules inside a `jit` or a loop stay as they are."""
    rules: list[TracedRule] = []

    def traced(*args: Any) -> list[Any]:
        resume = compat.watch_operations(
            lambda eqn: rules.append(TracedRule(eqn)) if has_own_rule(eqn) else None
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
