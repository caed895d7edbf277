"""Finding the outputs of a jaxpr that are its inputs unchanged, also by way of calls and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

from pipeactor.ir.primitives import CALLS, REMAT, Category, body_of, name_of, scan_counts, traits_of


class _Origin(NamedTuple):
    """An input with its axes in this order, less those that the scans around it run over."""

    position: int
    axes: tuple[int, ...]


_Origins = Sequence[_Origin | None]


def forwarded(jaxpr: Any) -> list[int | None]:
    """For each output, the position of the input that it equals but for a cast, if there is one."""
    inputs = [_Origin(i, tuple(range(aval.ndim))) for i, aval in enumerate(jaxpr.in_avals)]
    return [o.position if o and o == inputs[o.position] else None for o in _run(jaxpr, inputs)]


def _run(body: Any, ins: _Origins) -> _Origins:
    jaxpr = getattr(body, "jaxpr", body)
    origins = dict(zip(jaxpr.invars, ins, strict=True))

    def read(atoms: Sequence[Any]) -> _Origins:
        return [None if isinstance(atom, Literal) else origins.get(atom) for atom in atoms]

    for eqn in jaxpr.eqns:
        if any(operands := read(eqn.invars)):
            origins.update(zip(eqn.outvars, _apply(eqn, operands), strict=False))
    return read(jaxpr.outvars)


def _apply(eqn: JaxprEqn, ins: _Origins) -> _Origins:
    name, params = name_of(eqn), eqn.params
    if traits_of(eqn).category is Category.IDENTITY or name == "pvary":
        return ins
    if name == "transpose" and (origin := ins[0]):
        return [origin._replace(axes=tuple(origin.axes[i] for i in params["permutation"]))]
    if name in CALLS | REMAT | {"shard_map"}:
        return _run(body_of(eqn), ins)
    if name == "cond":
        return _common(*(_run(branch, ins[1:]) for branch in params["branches"]))
    if name == "while":
        fixed = ins[params["cond_nconsts"] :][: params["body_nconsts"]]
        return _loop(params["body_jaxpr"], fixed, ins[params["cond_nconsts"] + len(fixed) :], [])
    return _scan(eqn, ins) if name == "scan" else []


def _scan(eqn: JaxprEqn, ins: _Origins) -> _Origins:
    fixed, carried = scan_counts(eqn)
    xs = ins[fixed + carried :]
    rows = [x and x._replace(axes=x.axes[1:]) for x in xs]
    outs = _loop(eqn.params["jaxpr"], ins[:fixed], ins[fixed : fixed + carried], rows)
    stacked = dict(zip(rows, xs, strict=True))
    return [*outs[:carried], *map(stacked.get, outs[carried:])]


def _loop(body: Any, fixed: _Origins, carry: _Origins, rows: _Origins) -> _Origins:
    while True:
        outs = _run(body, [*fixed, *carry, *rows])
        if (kept := _common(carry, outs[: len(carry)])) == list(carry):
            return [*kept, *outs[len(carry) :]]
        carry = kept


def _common(*alternatives: _Origins) -> _Origins:
    return [each[0] if len(set(each)) == 1 else None for each in zip(*alternatives, strict=True)]
