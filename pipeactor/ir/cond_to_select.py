"""Turns each `cond` into selects, so that one which wraps all leaves falls apart by leaf."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from pipeactor.ir.graph import CALLS, REMAT, Graph, bind
from pipeactor.ir.primitives import SIMPLE, name_of


class BranchlessGraph(Graph):
    """Computes all branches and selects among their results, which lets no NaN through.

    An operation in a branch that may be slow, fail, never end or have a side effect keeps a small
    `cond` of its own.
    """

    def __init__(self, fn: Callable[..., Sequence[Any]], args: Sequence[Any]) -> None:
        self._enclosing: list[tuple[int, int]] = []  # (a cond's index value, the branch's number)
        self._verbatim = False
        super().__init__(fn, args, inline=CALLS | REMAT)

    def _add_eqn(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> list[int]:
        name = name_of(eqn)
        if self._verbatim or name in self._inline:
            return super()._add_eqn(eqn, ins)
        if name == "cond":
            return self._add_branches(eqn.params["branches"], ins[0], ins[1:])
        if self._enclosing and (name not in SIMPLE or eqn.effects):
            indices, numbers = zip(*self._enclosing, strict=True)
            return self._add_verbatim(functools.partial(_guarded, eqn, numbers), indices + ins)
        return super()._add_eqn(eqn, ins)

    def _add_branches(self, branches: Sequence[Any], index: int, args: Sequence[int]) -> list[int]:
        results = []
        for number, branch in enumerate(branches):
            self._enclosing.append((index, number))
            results.append(self._add_body(branch, args))
            self._enclosing.pop()
        return [self._add_select(index, cases) for cases in zip(*results, strict=True)]

    def _add_select(self, index: int, cases: Sequence[int]) -> int:
        if len(set(cases)) == 1:
            return cases[0]
        return self._add_verbatim(jax.lax.select_n, [index, *cases])[0]

    def _add_verbatim(self, fn: Callable[..., Any], ins: Sequence[int]) -> list[int]:
        """Append the operations of `fn`, leaving a `cond` among them whole."""
        traced = jax.make_jaxpr(fn)(*(self.avals[value] for value in ins))
        self._verbatim = True
        outs = self._add_body(traced, ins)
        self._verbatim = False
        return outs


def _guarded(eqn: JaxprEqn, numbers: Sequence[int], *args: jax.Array) -> list[jax.Array]:
    """`eqn` if the first arguments equal `numbers`, and zeros otherwise."""
    indices, operands = args[: len(numbers)], args[len(numbers) :]
    avals: list[Any] = [var.aval for var in eqn.outvars]
    return jax.lax.cond(
        jnp.all(jnp.stack(indices) == jnp.array(numbers)),
        lambda: bind(eqn, *operands),
        lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in avals],
    )
