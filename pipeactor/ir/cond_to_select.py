"""A pass that replaces `cond` with selects, so that each parameter can be updated by itself."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from pipeactor.ir.builder import GraphBuilder, from_jaxpr, rewrite
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import Category, name_of, traits_of

_Branch = tuple[int, int]
"""The value that holds a `cond`'s index, and the number of one of its branches."""


def cond_to_select(graph: Graph) -> Graph:
    """The graph that computes all branches and selects among them, which lets no NaN through.

    An operation in a branch that may be slow, fail, never end or have a side effect keeps a small
    `cond` of its own.
    """
    return rewrite(graph, functools.partial(_replace, ()))


def _replace(
    enclosing: tuple[_Branch, ...], builder: GraphBuilder, op: Op, ins: tuple[int, ...]
) -> list[int] | None:
    if name_of(op.eqn) == "cond":
        results = []
        for number, branch in enumerate(op.eqn.params["branches"]):
            rule = functools.partial(_replace, (*enclosing, (ins[0], number)))
            results.append(builder.add_graph(from_jaxpr(branch, builder.inlined), ins[1:], rule))
        return [_select(builder, ins[0], cases) for cases in zip(*results, strict=True)]
    if enclosing and (traits_of(op.eqn).category > Category.ARITHMETIC or op.eqn.effects):
        indices, numbers = zip(*enclosing, strict=True)
        return builder.add_function(functools.partial(_guarded, op.eqn, numbers), indices + ins)
    return None


def _select(builder: GraphBuilder, index: int, cases: Sequence[int]) -> int:
    if len(set(cases)) == 1:
        return cases[0]
    return builder.add_function(jax.lax.select_n, [index, *cases])[0]


def _guarded(eqn: JaxprEqn, numbers: Sequence[int], *args: jax.Array) -> list[jax.Array]:
    """`eqn` if the first arguments equal `numbers`, and zeros otherwise."""
    indices, operands = args[: len(numbers)], args[len(numbers) :]
    avals: list[Any] = [var.aval for var in eqn.outvars]
    return jax.lax.cond(
        jnp.all(jnp.stack(indices) == jnp.array(numbers)),
        lambda: bind(eqn, *operands),
        lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in avals],
    )
