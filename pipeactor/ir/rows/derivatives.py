"""How a function with a custom derivative runs on one microbatch. Its rule is analysed too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from pipeactor.core import compat
from pipeactor.core.signature import is_inexact
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import name_of
from pipeactor.ir.rows.control import Nested, Rule, require_apart, result_of
from pipeactor.ir.rows.facts import WHOLE, Fact, MixesError, Origin, RowSpan, View
from pipeactor.ir.rows.microbatch import MicrobatchProgram

if TYPE_CHECKING:
    from pipeactor.ir.rows.analysis import RowAnalysis


def may_be_nonlinear(eqn: JaxprEqn) -> bool:
    """Whether its gradient may be any function of its cotangents, as a clipped one is."""
    if name_of(eqn) == "call_hi_primitive":
        return not compat.is_from_jax_numpy(eqn)
    return name_of(eqn) == "custom_vjp_call"


class _Call:
    """An operation with a custom derivative, as a function of its `active` operands.

    Inside its rule nothing is differentiated, so there no value is active.
    """

    def __init__(self, analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]) -> None:
        self.analysis, self.eqn, self.ins = analysis, eqn, ins
        self.avals = [analysis.avals[value] for value in ins]
        self.active = [i for i, value in enumerate(ins) if analysis.facts[value].active]
        self.inexact = [i for i, var in enumerate(eqn.outvars) if is_inexact(var.aval)]
        self.facts = [analysis.facts[value]._replace(active=False) for value in ins]

    def around(self, operands: Sequence[Any]) -> Callable[..., tuple[list[Any], list[Any]]]:
        """From the active operands to the results that have a derivative, and to all results."""

        def call(*active: Any) -> tuple[list[Any], list[Any]]:
            changed = dict(zip(self.active, active, strict=True))
            results = bind(self.eqn, *(changed.get(i, a) for i, a in enumerate(operands)))
            return [results[i] for i in self.inexact], results

        return call

    def results(self, body: RowAnalysis) -> list[Fact]:
        facts = (result_of(body.facts[value]) for value in body.outputs[: len(self.eqn.outvars)])
        return [fact._replace(active=i in self.inexact) for i, fact in enumerate(facts)]

    def whole(self, inputs: Sequence[int], positions: Sequence[int]) -> list[int]:
        """A derivative has the view of its operand, which for a weight is the whole of it."""
        pairs = zip(inputs, positions, strict=True)
        return [value for value, i in pairs if self.facts[i].kind < Origin.ROWS]

    def views(self, body: RowAnalysis, program: MicrobatchProgram) -> list[View]:
        read = dict(program.needs)
        pairs = zip(body.inputs, self.facts, strict=False)
        return [read.get(value, fact.view) for value, fact in pairs]


def _call(
    program: MicrobatchProgram, body: RowAnalysis, span: RowSpan, arrays: Sequence[Any]
) -> Any:
    given = dict(zip(body.inputs, arrays, strict=False))
    return program(span, *(given[value] for value, _ in program.needs))


def _custom_jvp(analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]) -> Nested:
    call = _Call(analysis, eqn, ins)
    count, active = len(ins), call.active

    def rule(*args: Any) -> list[Any]:
        primals = tuple(args[i] for i in active)
        _, tangents, results = jax.jvp(
            call.around(args[:count]), primals, args[count:], has_aux=True
        )
        return [*results, *tangents]

    if any(fact.is_late for fact in call.facts):
        raise MixesError
    traced = jax.make_jaxpr(rule)(*call.avals, *(call.avals[i] for i in active))
    body = analysis.inner(traced, [*call.facts, *(call.facts[i] for i in active)])
    require_apart(body)
    results = call.results(body)
    views = [fact.view for fact in (*results, *(results[i] for i in call.inexact))]
    wanted = list(zip(body.outputs, views, strict=True))
    if any(body.facts[v].kind >= Origin.ROWS and body.facts[v].view != view for v, view in wanted):
        raise MixesError(body.first_mixing(body.outputs))
    varied = [*(body.inputs[i] for i in active), *body.inputs[count:]]
    both = MicrobatchProgram(body, wanted, call.whole(varied, active * 2))
    given = [value for value, view in both.needs if view is WHOLE]
    primal = MicrobatchProgram(body, wanted[: len(results)], given)

    def run(span: RowSpan, *operands: Any) -> list[Any]:
        def assemble(active_operands: Sequence[Any], others: Sequence[Any]) -> list[Any]:
            arrays = dict(zip(active, active_operands, strict=True))
            rest = iter(others)
            return [arrays[i] if i in arrays else next(rest) for i in range(count)]

        @jax.custom_jvp
        def function(own: list[Any], others: list[Any], start: Any) -> list[Any]:
            return _call(primal, body, span._replace(start=start), assemble(own, others))

        @function.defjvp
        def _(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
            own, others, start = primals
            arrays = [*assemble(own, others), *tangents[0]]
            made = _call(both, body, span._replace(start=start), arrays)
            ys, found = (
                made[: len(results)],
                dict(zip(call.inexact, made[len(results) :], strict=True)),
            )
            return ys, [
                found.get(i, np.zeros(y.shape, jax.dtypes.float0)) for i, y in enumerate(ys)
            ]

        others = [array for i, array in enumerate(operands) if i not in active]
        return function(
            [operands[i] for i in active], others, span.start if both.positional else None
        )

    needs = list(zip(ins, call.views(body, both), strict=True))
    return Nested(needs, results, run, both.positional)


class _Gradient:
    """The two halves of a `custom_vjp`, each as a graph."""

    def __init__(self, call: _Call) -> None:
        self.call, outvars = call, call.eqn.outvars
        structures: list[Any] = []

        def forward(*operands: Any) -> list[Any]:
            primals = (operands[i] for i in call.active)
            _, pullback, results = jax.vjp(call.around(operands), *primals, has_aux=True)
            residuals, structure = jax.tree.flatten(pullback)
            structures.append(structure)
            return [*results, *residuals]

        def backward(residuals: list[Any], cotangents: list[Any]) -> Any:
            return structures[0].unflatten(residuals)(cotangents)

        self._forward = jax.make_jaxpr(forward)(*call.avals)
        avals = self._forward.out_avals
        self._backward = jax.make_jaxpr(backward)(
            avals[len(outvars) :], [avals[i] for i in call.inexact]
        )
        self.analyse()

    def analyse(self) -> None:
        call = self.call
        # Flax's fp8 rules give a scale the largest entry that they see as its gradient.
        maxima = not call.analysis.maximized.isdisjoint(call.ins)
        self.forward = forward = call.analysis.inner(self._forward, call.facts, own_maxima=maxima)
        self.results = call.results(forward)
        self.residuals = forward.outputs[len(self.results) :]
        facts = [forward.facts[value] for value in self.residuals]
        facts += [_of_cotangent(self.results[i]) for i in call.inexact]
        self.backward = call.analysis.inner(self._backward, facts, own_maxima=maxima)
        pairs = zip(call.active, self.backward.outputs, strict=True)
        self.cotangents = {i: self.backward.facts[value] for i, value in pairs}
        exact = [
            f for i, f in self.cotangents.items() if call.ins[i] not in call.analysis.maximized
        ]
        if local := [f.mixing for f in (*self.results, *exact) if f.kind < Origin.SUM and f.mixing]:
            raise MixesError(local[0])


def _of_cotangent(fact: Fact) -> Fact:
    """Each microbatch gives a weight a term of its gradient, and gives a sum the whole of it."""
    if fact.kind is Origin.ROWS:
        return Fact(Origin.ROWS, fact.axis)
    return Fact(Origin.WEIGHTS if fact.kind is Origin.SUM else Origin.SUM)


def _custom_vjp(analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]) -> Nested | list[int]:
    call = _Call(analysis, eqn, ins)
    rule = _Gradient(call)
    if any(fact.is_late for fact in rule.results):
        raise MixesError(rule.forward.first_mixing(rule.forward.outputs))
    if any(fact.is_late for fact in call.facts):
        return _detach(call, rule)
    # A broadcast weight, or an initial state, has rows if its gradient has.
    found = rule.cotangents.items()
    if rowed := {
        i: f for i, f in found if f.kind is Origin.ROWS and call.facts[i].kind < Origin.ROWS
    }:
        call.facts = [rowed.get(i, fact) for i, fact in enumerate(call.facts)]
        rule.analyse()
    forward, backward = rule.forward, rule.backward
    require_apart(backward)
    scales = [i for i in call.active if ins[i] in analysis.maximized]
    views = [WHOLE if i in scales else _of_cotangent(call.facts[i]).view for i in call.active]
    for fact, view in zip(rule.cotangents.values(), views, strict=True):
        if fact.kind >= Origin.ROWS and fact.view != view:
            raise MixesError(fact.mixing)
    cotangents = backward.inputs[len(rule.residuals) :]
    given = [value for value in cotangents if backward.facts[value].kind < Origin.ROWS]
    pull_back = MicrobatchProgram(backward, list(zip(backward.outputs, views, strict=True)), given)
    residual_of = dict(zip(backward.inputs, rule.residuals, strict=False))
    kept = [(value, view) for value, view in pull_back.needs if value in residual_of]
    wanted = [(v, fact.view) for v, fact in zip(forward.outputs, rule.results, strict=False)]
    wanted += [(residual_of[value], view) for value, view in kept]
    whole = call.whole([forward.inputs[i] for i in call.active], call.active)
    push = MicrobatchProgram(forward, wanted, whole)
    positional, count = push.positional or pull_back.positional, len(rule.results)

    def run(span: RowSpan, *operands: Any) -> list[Any]:
        def first_half(start: Any, *arrays: Any) -> tuple[list[Any], Any]:
            made = _call(push, forward, span._replace(start=start), arrays)
            return made[:count], (start, made[count:])

        def second_half(saved: Any, of_results: list[Any]) -> tuple[Any, ...]:
            start, residuals = saved
            arrays = dict(zip((value for value, _ in kept), residuals, strict=True))
            arrays.update(zip(cotangents, (of_results[i] for i in call.inexact), strict=True))
            made = pull_back(span._replace(start=start), *(arrays[v] for v, _ in pull_back.needs))
            found = dict(zip(call.active, made, strict=True))
            return None, *map(found.get, range(len(ins)))

        function = jax.custom_vjp(lambda *args: first_half(*args)[0])
        function.defvjp(first_half, second_half)
        return function(span.start if positional else None, *operands)

    needs = list(zip(ins, call.views(forward, push), strict=True))
    return Nested(needs, rule.results, run, positional)


def _detach(call: _Call, rule: _Gradient) -> list[int]:
    """For a call that passes its rows on, and gives a term of the loss a fixed gradient."""
    analysis, late = call.analysis, [i for i, fact in enumerate(call.facts) if fact.is_late]
    attached = [i for i in late if i in call.active]
    rest = [fact for i, fact in rule.cotangents.items() if i not in late]
    if any(f.is_late for f in rest) or any(
        rule.cotangents[i].kind >= Origin.ROWS for i in attached
    ):
        raise MixesError
    if any(fact.kind is Origin.SUM for fact in rule.results):  # its cotangent would pass for fixed
        raise MixesError

    def apart(*operands: Any) -> list[Any]:
        blind = [jnp.zeros_like(a) if i in late else a for i, a in enumerate(operands)]
        fixed = jax.lax.stop_gradient(blind)
        ys, pullback, _ = jax.vjp(
            call.around(fixed), *(fixed[i] for i in call.active), has_aux=True
        )
        found = dict(zip(call.active, pullback(list(map(jnp.zeros_like, ys))), strict=True))
        return [*bind(call.eqn, *blind), *((found[i] * operands[i]).sum() for i in attached)]

    made = analysis.add_function(apart, call.ins)
    results = made[: len(rule.results)]
    analysis.terms.update(dict.fromkeys(made[len(results) :], results))
    return results


def _high_primitive(
    analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]
) -> Nested | list[int]:
    """One that is defined by other primitives and has its own derivative, like `searchsorted`."""
    call = _Call(analysis, eqn, ins)
    avals = [*call.avals, *(var.aval for var in eqn.outvars)]
    if eqn.effects or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        raise MixesError
    if not (call.active and call.inexact):
        return analysis.add_function(functools.partial(compat.expand, eqn), ins)
    try:
        return _custom_vjp(analysis, eqn, ins)
    except NotImplementedError:  # it has no derivative, which the loss may not need
        raise MixesError from None


RULES: dict[str, Rule] = {
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
    "call_hi_primitive": _high_primitive,
}
