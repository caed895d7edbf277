"""Operations on sums over the rows: which are linear, and which turn a total into a mean."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from pipeactor.ir.graph import Op
from pipeactor.ir.primitives import name_of, traits_of
from pipeactor.ir.rows import constants, rules
from pipeactor.ir.rows.facts import TERM, WHOLE, Origin, RowStep, Views

if TYPE_CHECKING:
    from pipeactor.ir.rows.analysis import RowAnalysis

_BILINEAR = ("mul", "dot_general")


def linear_step(analysis: RowAnalysis, op: Op) -> RowStep | None:
    """If the operation gives the same on each microbatch's terms, summed, as on the sums."""
    name, places = name_of(op.eqn), range(len(op.ins))
    sums = [i for i in places if analysis.facts[op.ins[i]].kind is Origin.SUM]
    linear = sums[:1] if name in _BILINEAR else places[traits_of(op.eqn).linear_in]
    if not set(sums) <= set(linear):
        return None
    before, after = (analysis.avals[value].dtype for value in (op.ins[sums[0]], op.outs[0]))
    if not jnp.issubdtype(after, jnp.inexact) and (name == "div" or before != after):
        return None  # it rounds
    if before != after and not _holds_any_term(before):
        return None
    views = tuple(TERM if i in linear else WHOLE for i in places)
    return rules.step(op, Views(views, (TERM,) * len(op.outs)))


def _holds_any_term(dtype: Any) -> bool:
    """Other terms add up only in their own type: booleans saturate, and the rest wrap around."""
    is_wide = jnp.issubdtype(dtype, jnp.signedinteger) and dtype.itemsize >= 4
    return is_wide or jnp.issubdtype(dtype, jnp.inexact)


def grows(analysis: RowAnalysis, op: Op) -> bool:
    """Whether a result is a total, given that an operand is one."""
    name = name_of(op.eqn)
    if name not in ("div", "mul"):
        return True
    first, second = op.ins
    if name == "mul" and not analysis.facts[first].grows:
        first, second = second, first
    if (factor := constants.value_of(analysis, second)) is None or factor.size != 1:
        return name == "mul"
    if not (number := float(factor.item().real)):
        return False
    per_row = abs(number if name == "div" else 1 / number) / analysis.rows
    return round(per_row) == 0 or abs(per_row / round(per_row) - 1) > 1e-3
