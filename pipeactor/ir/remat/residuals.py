"""What JAX keeps of one operation for its backward pass."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from pipeactor.core import trees
from pipeactor.core.lru import LruCache
from pipeactor.core.signature import is_inexact
from pipeactor.ir import builder
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import Category, Cost, traits_of


class Residuals(NamedTuple):
    """Positions among its operands and then its results, and the size of further arrays."""

    kept: tuple[int, ...] = ()
    more_bytes: int = 0


class ResidualFinder:
    """Differentiates each distinct operation once."""

    def __init__(self) -> None:
        self._known: LruCache[Hashable, Residuals] = LruCache(4096)

    def __call__(self, eqn: JaxprEqn, active: Sequence[bool], varying: Sequence[bool]) -> Residuals:
        """By operand: whether it has a gradient, and whether it depends on more than weights."""
        traits, places = traits_of(eqn), range(len(active))
        if traits.cost is Cost.PRODUCT:
            return Residuals(tuple(i for i in places if any(active[j] for j in places if j != i)))
        if traits.category <= Category.ARRANGEMENT or traits.linear_in == slice(None):
            return Residuals(tuple(i for i in places if not _is_float(eqn.invars[i].aval)))
        avals = tuple(var.aval for var in eqn.invars)
        try:
            key = eqn.primitive, tuple(eqn.params.items()), avals, tuple(active), tuple(varying)
            if key not in self._known:
                self._known[key] = _traced(eqn, active, varying)
            return self._known[key]
        except Exception:  # the stage will say why it cannot be differentiated
            return Residuals(tuple(places))


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and is_inexact(aval)


def _traced(eqn: JaxprEqn, active: Sequence[bool], varying: Sequence[bool]) -> Residuals:
    def apply(operands: Sequence[Any], changed: dict[int, Any]) -> list[Any]:
        return bind(eqn, *(changed.get(i, each) for i, each in enumerate(operands)))

    def forward(*operands: Any) -> list[Any]:
        changed = {i: each for i, each in enumerate(operands) if active[i]}
        results, pullback = jax.vjp(functools.partial(apply, operands), changed)
        return [*results, *jax.tree.leaves(pullback)]

    graph, count = builder.trace(forward, [var.aval for var in eqn.invars]), len(eqn.outvars)
    own = [*graph.inputs, *graph.outputs[:count]]
    of_data = graph.dependents(v for v, varies in zip(graph.inputs, varying, strict=True) if varies)
    residuals = of_data.intersection(graph.outputs[count:])
    more = sum(trees.nbytes(graph.avals[value]) for value in residuals.difference(own))
    return Residuals(tuple(i for i, value in enumerate(own) if value in residuals), more)
