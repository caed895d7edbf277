"""How a `scan`, a `while_loop` or a `cond` runs on one microbatch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import scan_counts
from pipeactor.ir.rows.facts import WHOLE, Axis, Fact, MixesError, Origin, RowSpan, View
from pipeactor.ir.rows.microbatch import MicrobatchProgram

if TYPE_CHECKING:
    from pipeactor.ir.rows.analysis import RowAnalysis

_LONGEST_UNROLLED = 256


class Nested(NamedTuple):
    """How an operation with a body runs on a microbatch, and what is known about its results."""

    needs: Sequence[tuple[int, View]]
    facts: Sequence[Fact]
    run: Callable[..., Sequence[Any]]
    positional: bool


Rule = Callable[["RowAnalysis", JaxprEqn, tuple[int, ...]], Nested | list[int]]
"""It gives a `Nested`, or the results of operations that it has added, or raises `MixesError`."""


def require_apart(body: RowAnalysis) -> None:
    """Raise unless one microbatch can compute all the body's results and effects."""
    effects = [op for op in body.ops if op.eqn.effects and id(op) not in body.steps]
    values = [*body.outputs, *body.terms, *(v for op in effects for v in (*op.ins, *op.outs))]
    if any(body.facts[value].is_late for value in values):
        raise MixesError(body.first_mixing(values))


def result_of(fact: Fact) -> Fact:
    """What comes out of a body is made by the microbatch, even if it is only data."""
    if fact.kind >= Origin.ROWS:
        return fact
    if fact.axis is not None:
        return fact._replace(kind=Origin.ROWS, is_guess=False, is_weight=False)
    return fact._replace(kind=Origin.WEIGHTS)


def joined(one: Fact, other: Fact) -> Fact:
    """What holds for a value that may be either."""
    low, high = sorted((one, other), key=lambda fact: (fact.kind, fact.axis is not None))
    if low.kind >= Origin.ROWS and low.view != high.view:
        raise MixesError(high.mixing)
    return high._replace(active=one.active or other.active)


def _with_carry(
    analysis: RowAnalysis, jaxpr: Any, ins: Sequence[int], facts: list[Fact], carried: slice
) -> tuple[RowAnalysis, list[Fact]]:
    """A loop's body, and the facts about its carry that hold in every iteration."""
    while True:
        body = analysis.inner(jaxpr, facts, ins)
        pairs = zip(facts[carried], body.outputs, strict=False)
        carry = [_carried(fact, body.facts[value]) for fact, value in pairs]
        if any(fact.is_late for fact in carry) or carry == facts[carried]:
            return body, carry
        facts[carried] = carry


def _carried(before: Fact, after: Fact) -> Fact:
    if before.is_late or after.is_late:
        return after if after.is_late else before
    fact = joined(before, after)
    if fact.kind is before.kind and fact.axis == before.axis:
        fact = before._replace(active=fact.active)
    return result_of(fact) if fact.axis else fact


def _scan(analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]) -> Nested | list[int]:
    fixed, count = scan_counts(eqn)
    first, facts = fixed + count, [analysis.facts[value] for value in ins]
    over_rows = [f for f in facts[first:] if f.axis and f.axis.dim == 0 and not f.is_guess]
    if any(f.kind is Origin.ROWS for f in over_rows) or (
        over_rows and not _has_rows(facts[:first])
    ):
        return _map(analysis, eqn, ins, over_rows)
    facts[first:] = [_sliced(fact) for fact in facts[first:]]
    start = list(facts)
    body, carry = _with_carry(analysis, eqn.params["jaxpr"], ins, facts, slice(fixed, first))
    try:
        require_apart(body)
        if any(fact.is_late for fact in facts):
            raise MixesError
    except MixesError:
        pairs = zip(start[fixed:first], carry, strict=True)
        stays_apart = not body.between and not any(a.axis and b.is_late for a, b in pairs)
        if stays_apart and 0 < eqn.params["length"] <= _LONGEST_UNROLLED:
            return analysis.add_function(lambda *operands: _unrolled(eqn, operands), ins)
        raise
    stacked = [result_of(body.facts[value]) for value in body.outputs[count:]]
    wanted = [(v, fact.view) for v, fact in zip(body.outputs, [*carry, *stacked], strict=True)]
    program = MicrobatchProgram(body, wanted, _whole(body.inputs[fixed:first], carry))
    views = dict(program.needs) | _views(body.inputs[fixed:first], carry)
    used = [value for value in body.inputs if value in views]
    position = {value: i for i, value in enumerate(body.inputs)}

    def run(span: RowSpan, *operands: Any) -> list[Any]:
        given = dict(zip(used, operands, strict=True))

        def iterate(carry: list[Any], xs: dict[int, Any]) -> tuple[list[Any], list[Any]]:
            arrays = given | xs | dict(zip(body.inputs[fixed:first], carry, strict=True))
            results = program(span, *(arrays[value] for value, _ in program.needs))
            return results[:count], results[count:]

        carry, ys = jax.lax.scan(
            iterate,
            [given[value] for value in body.inputs[fixed:first]],
            {value: array for value, array in given.items() if position[value] >= first},
            **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*carry, *ys]

    needs = [(ins[position[v]], _shifted(views[v], int(position[v] >= first))) for v in used]
    results = [*map(result_of, carry), *(f._replace(axis=_up(f.axis)) for f in stacked)]
    return Nested(needs, results, run, program.positional)


def _has_rows(facts: Sequence[Fact]) -> bool:
    return any(fact.axis and not fact.is_guess for fact in facts)


def _sliced(fact: Fact) -> Fact:
    return fact._replace(axis=fact.axis.shifted(-1) if fact.axis and fact.axis.dim else None)


def _up(axis: Axis | None) -> Axis | None:
    return axis and axis.shifted(1)


def _shifted(view: View, by: int) -> View:
    return view.shifted(by) if isinstance(view, Axis) else view


def _views(values: Sequence[int], facts: Sequence[Fact]) -> dict[int, View]:
    return {value: fact.view for value, fact in zip(values, facts, strict=True)}


def _whole(values: Sequence[int], facts: Sequence[Fact]) -> list[int]:
    return [value for value, view in _views(values, facts).items() if view is WHOLE]


def _map(
    analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...], over: Sequence[Fact]
) -> Nested:
    """`lax.map` over the rows: the same body, fewer times."""
    fixed, count = scan_counts(eqn)
    axis, facts = over[0].axis, [analysis.facts[value] for value in ins]
    views = [WHOLE] * fixed + [axis or WHOLE] * (len(ins) - fixed)
    pairs = zip(facts, views, strict=True)
    if count or any(fact.kind >= Origin.ROWS and fact.view != view for fact, view in pairs):
        raise MixesError
    if any(fact.is_late for fact in facts):
        raise MixesError

    def run(span: RowSpan, *operands: Any) -> list[Any]:
        length = eqn.params["length"] // span.rows * span.size
        params = eqn.params | {"length": length, "unroll": min(eqn.params["unroll"], length)}
        return bind(eqn.replace(params=params), *operands)

    result = Fact(Origin.ROWS, axis, active=any(fact.active for fact in facts))
    return Nested(list(zip(ins, views, strict=True)), [result] * len(eqn.outvars), run, False)


def _unrolled(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """For a body with a part that must wait for all microbatches, such as a balance loss."""
    fixed, count = scan_counts(eqn)
    constants, carry = operands[:fixed], operands[fixed : fixed + count]
    body, ys = jax.jit(lambda *args: jaxpr_as_fun(eqn.params["jaxpr"])(*args)), {}
    for i in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
        xs = (jax.lax.index_in_dim(x, i, keepdims=False) for x in operands[fixed + count :])
        results = body(*constants, *carry, *xs)
        carry, ys[i] = results[:count], results[count:]
    return [*carry, *map(jnp.stack, zip(*(ys[i] for i in sorted(ys)), strict=True))]


def _while(analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]) -> Nested:
    """Under `vmap`, the condition has rows, and each row keeps its carry once it is done."""
    tested, fixed = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    facts = [analysis.facts[value] for value in ins]
    carried = slice(fixed, None)

    def analyse(given: list[Fact]) -> tuple[RowAnalysis, list[Fact], RowAnalysis]:
        body, carry = _with_carry(analysis, eqn.params["body_jaxpr"], ins[tested:], given, carried)
        return body, carry, analysis.inner(eqn.params["cond_jaxpr"], [*facts[:tested], *carry])

    body, carry, test = analyse(facts[tested:])
    by_row, axis = test.avals[test.outputs[0]].ndim > 0, test.facts[test.outputs[0]].axis
    if by_row and axis and any(fact.kind < Origin.ROWS for fact in carry):
        # Even a counter has rows, since each row stops it at another time.
        own = (Fact(Origin.ROWS, axis) if fact.kind < Origin.ROWS else fact for fact in carry)
        body, carry, test = analyse([*facts[tested : tested + fixed], *own])
    for each in (body, test):
        require_apart(each)
    goes_on = test.facts[test.outputs[0]]
    if any(fact.is_late for fact in facts) or goes_on.kind is Origin.SUM:
        raise MixesError(goes_on.mixing)
    if by_row and (goes_on.axis is None or any(fact.axis != goes_on.axis for fact in carry)):
        raise MixesError
    wanted = [(v, fact.view) for v, fact in zip(body.outputs, carry, strict=True)]
    step = MicrobatchProgram(body, wanted, _whole(body.inputs[fixed:], carry))
    wanted = [(test.outputs[0], goes_on.axis if by_row and goes_on.axis else WHOLE)]
    check = MicrobatchProgram(test, wanted, _whole(test.inputs[tested:], carry))
    test_views, body_views = dict(check.needs), dict(step.needs)
    views = [test_views.get(value, WHOLE) for value in test.inputs[:tested]]
    views += [body_views.get(value, WHOLE) for value in body.inputs[:fixed]]
    views += [fact.view for fact in carry]
    views = [f.view if f.kind >= Origin.ROWS else v for f, v in zip(facts, views, strict=True)]

    def run(span: RowSpan, *operands: Any) -> list[Any]:
        def call(program: MicrobatchProgram, inputs: Sequence[int], *given: Any) -> list[Any]:
            arrays = dict(zip(inputs, given, strict=True))
            return program(span, *(arrays[value] for value, _ in program.needs))

        def active(carry: list[Any]) -> Any:
            return call(check, test.inputs, *operands[:tested], *carry)[0]

        def iterate(old: list[Any]) -> list[Any]:
            new = call(step, body.inputs, *operands[tested : tested + fixed], *old)
            if not by_row:
                return new
            mask = active(old)
            masks = (jax.lax.broadcast_in_dim(mask, a.shape, range(mask.ndim)) for a in old)
            return list(map(jax.lax.select, masks, new, old))

        start = list(operands[tested + fixed :])
        return jax.lax.while_loop(lambda carry: active(carry).any(), iterate, start)

    needs = list(zip(ins, views, strict=True))
    return Nested(needs, list(map(result_of, carry)), run, step.positional or check.positional)


def _cond(analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]) -> Nested:
    index, *facts = (analysis.facts[value] for value in ins)
    if index.kind >= Origin.ROWS or any(fact.is_late for fact in facts):
        raise MixesError
    bodies = [analysis.inner(branch, facts, ins[1:]) for branch in eqn.params["branches"]]
    for body in bodies:
        require_apart(body)
    results = [bodies[0].facts[value] for value in bodies[0].outputs]
    for body in bodies[1:]:
        results = [joined(f, body.facts[v]) for f, v in zip(results, body.outputs, strict=True)]
    results = list(map(result_of, results))
    programs = [
        MicrobatchProgram(body, [(v, f.view) for v, f in zip(body.outputs, results, strict=True)])
        for body in bodies
    ]
    reads = [
        [(ins[1 + body.inputs.index(value)], view) for value, view in program.needs]
        for body, program in zip(bodies, programs, strict=True)
    ]
    needs = list(dict.fromkeys(need for own in reads for need in own))
    positional = any(program.positional for program in programs)

    def run(span: RowSpan, index: Any, *operands: Any) -> list[Any]:
        def branch(program: MicrobatchProgram, own: list[tuple[int, View]]) -> Any:
            def call(start: Any, *arrays: Any) -> list[Any]:
                given = dict(zip(needs, arrays, strict=True))
                return program(span._replace(start=start), *(given[need] for need in own))

            return jax.make_jaxpr(call)(start, *operands)

        start = span.start if positional else 0
        # Bound anew rather than by `lax.switch`, which would forget a branch's platforms.
        params = eqn.params | {"branches": tuple(map(branch, programs, reads))}
        return bind(eqn.replace(params=params), index, start, *operands)

    return Nested([(ins[0], WHOLE), *needs], results, run, positional)


RULES: dict[str, Rule] = {"scan": _scan, "while": _while, "cond": _cond}
