"""The analysis of rows: for each value of a program, where its rows are, or where they mixed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from pipeactor.core.signature import is_inexact
from pipeactor.ir import cost
from pipeactor.ir.builder import GraphBuilder
from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import (
    CUSTOM_DERIVATIVES,
    JIT,
    REMAT,
    body_of,
    name_of,
    nested,
    params_of,
)
from pipeactor.ir.rows import calls, control, derivatives, draws, indexing, rules, sums
from pipeactor.ir.rows.facts import (
    TERM,
    WHOLE,
    Axis,
    Fact,
    MixesError,
    Mixing,
    Origin,
    RowStep,
    Views,
)

_WITH_BODIES = calls.RULES | control.RULES | derivatives.RULES


class RowAnalysis(GraphBuilder):
    """Where the rows are in a jaxpr on a batch of that many `rows`, given `facts` of its inputs.

    An operation keeps the rows apart only if a rule shows that. Nothing is computed.

    Attributes:
        graph: The jaxpr, with its calls inlined and some operations rewritten to be divisible.
        facts, makers: By value.
        steps: By the id of an operation, how it runs on a microbatch, if only a microbatch can run
            it.
        between: By the id of an operation that reads weights and mixed rows, where those mixed.
        terms: Scalars whose gradient counts as if they were added to the loss, each with the
            results of the custom gradient that attaches it. The loss's must reach one of those.
        maximized: The values whose gradients are combined by their maximum.
    """

    def __init__(
        self,
        jaxpr: Any,
        facts: Sequence[Fact],
        rows: int,
        maximized: Sequence[int] = (),
        own_maxima: bool = False,
    ) -> None:
        super().__init__(JIT, mark_remats=True)
        self.rows, self._own_maxima = rows, own_maxima
        self.row_multiple = 1
        """Among how many devices its `shard_map`s divide a microbatch's rows."""
        self.inputs = self.inputs_of(jaxpr)
        self.facts = dict(zip(self.inputs, facts, strict=True))
        self.maximized = {self.inputs[position] for position in maximized}
        self.makers: dict[int, Op] = {}
        self.steps: dict[int, RowStep] = {}
        self.between: dict[int, Mixing] = {}
        self.terms: dict[int, Sequence[int]] = {}
        self.outputs = self.add_jaxpr(jaxpr, self.inputs)
        self.graph = self.finish(self.inputs, self.outputs)

    def inner(
        self,
        jaxpr: Any,
        facts: Sequence[Fact],
        ins: Sequence[int] = (),
        own_maxima: bool = False,
        rows: int | None = None,
    ) -> RowAnalysis:
        """The analysis of a body, whose first inputs stand for the values `ins` of this one.

        With `own_maxima`, a maximum over the rows is one over the microbatch's.
        """
        maximized = [i for i, value in enumerate(ins) if value in self.maximized]
        body = RowAnalysis(jaxpr, facts, rows or self.rows, maximized, own_maxima)
        self.row_multiple = math.lcm(self.row_multiple, body.row_multiple)
        return body

    def first_mixing(self, values: Sequence[int]) -> Mixing | None:
        facts = sorted((self.facts[value] for value in values), key=lambda fact: not fact.is_late)
        return next((fact.mixing for fact in facts if fact.mixing), None)

    def passes_gradient(self, op: Op, value: int) -> bool:
        """Whether a gradient can go from this result of the operation to its operands."""
        aval = self.avals[value]
        has_one = not hasattr(aval, "dtype") or is_inexact(aval)
        return has_one and name_of(op.eqn) != "stop_gradient"

    def new_constant(self, aval: Any, constant: Any) -> int:
        value = super().new_constant(aval, constant)
        self.facts[value] = Fact(Origin.CONSTANT)
        return value

    def add_eqn(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> list[int]:
        name, facts = name_of(eqn), [self.facts[value] for value in ins]
        is_plain = name in CUSTOM_DERIVATIVES and not any(fact.active for fact in facts)
        if is_plain or (name in REMAT and params_of(eqn)["differentiated"]):
            return self.add_jaxpr(body_of(eqn), ins, eqn)
        if name == "optimization_barrier" and len(ins) > 1:
            return self.add_function(lambda *xs: list(map(jax.lax.optimization_barrier, xs)), ins)
        if name == "device_put" and len(ins) > 1:
            return self.add_function(lambda *xs: [_put(eqn, i, x) for i, x in enumerate(xs)], ins)
        if name not in _WITH_BODIES or not _needs_a_look_inside(eqn, facts):
            return super().add_eqn(eqn, ins)
        try:
            found = _WITH_BODIES[name](self, eqn, ins)
        except MixesError as error:
            op = self._add_unknown(eqn, ins)
            # An operation in the body of one of JAX's functions may not know who has called that.
            mixing = error.mixing if error.mixing and error.mixing.line != "?" else None
            self._mix(op, mixing, has_rows=any(fact.axis for fact in facts))
            return list(op.outs)
        if not isinstance(found, control.Nested):  # it has added other operations in its place
            return found
        op = self._add_unknown(eqn, ins)
        gives = [fact.view for fact in found.facts]
        self.steps[id(op)] = RowStep(op, found.needs, gives, found.run, found.positional)
        self.facts.update(zip(op.outs, found.facts, strict=True))
        return list(op.outs)

    def _add_unknown(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> Op:
        op = super().add_op(eqn, ins)
        self.makers.update(dict.fromkeys(op.outs, op))
        return op

    def add_op(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> Op:
        op, facts = self._add_unknown(eqn, ins), [self.facts[value] for value in ins]
        kinds = {fact.kind for fact in facts}
        top = max(kinds, default=Origin.CONSTANT)
        if _has_effects(eqn):
            self._add_effect(op, facts)
        elif top >= Origin.POOLED or {Origin.ROWS, Origin.SUM} <= kinds:
            self._mix(op)
        elif top is Origin.SUM:
            self._take(op, sums.linear_step(self, op))
        elif top is Origin.ROWS:
            step = indexing.step(self, op) or self._row_step(op, facts)
            step = step or draws.of_activations(op, facts)
            if step is None and self._own_maxima and name_of(eqn) == "reduce_max":
                self.steps[id(op)] = rules.step(op, Views((facts[0].view,), (WHOLE,)))
                self._set(op, op.outs[0], Fact(Origin.WEIGHTS, mixing=Mixing.at(eqn)))
            else:
                self._take(op, step)
        elif top is Origin.WEIGHTS and any(fact.axis for fact in facts):
            self._begin_rows(op, facts)
        else:
            self._set_whole(op, top, facts)
        return op

    def _add_effect(self, op: Op, facts: Sequence[Fact]) -> None:
        """A callback without results, such as a print, sees one microbatch at a time."""
        on_arrays = all(isinstance(self.avals[value], jax.core.ShapedArray) for value in op.ins)
        if op.outs or not on_arrays or any(fact.kind > Origin.ROWS for fact in facts):
            self._mix(op, has_rows=True)
        else:
            link = Views(tuple(fact.axis or WHOLE for fact in facts), ())
            self.steps[id(op)] = rules.step(op, link)

    def _links(self, op: Op, facts: Sequence[Fact]) -> list[tuple[int, Views]]:
        """Of each operand with rows, the surest first: those that keep the rows, then the sums."""
        places = [i for i, fact in enumerate(facts) if fact.axis]
        places.sort(key=lambda i: (facts[i].is_guess, -self.avals[op.ins[i]].ndim))
        found = [
            (place, link)
            for place in places
            for link in rules.links(op.eqn, place, facts[place].axis or Axis(0), self.rows)
        ]
        return sorted(found, key=lambda pair: (facts[pair[0]].is_guess, TERM in pair[1].outs))

    def _row_step(self, op: Op, facts: Sequence[Fact]) -> RowStep | None:
        place = next(i for i, fact in enumerate(facts) if fact.kind is Origin.ROWS)
        for link in rules.links(op.eqn, place, facts[place].axis or Axis(0), self.rows):
            pairs = zip(facts, link.ins, strict=True)
            if all(fact.kind < Origin.ROWS or fact.axis == view for fact, view in pairs):
                return rules.step(op, link)
        return None

    def _begin_rows(self, op: Op, facts: Sequence[Fact]) -> None:
        """Where data meets weights. An axis that a weight has too is hardly that of the rows."""
        for place, link in self._links(op, facts):
            pairs = zip(facts, link.ins, strict=True)
            if not (
                facts[place].is_guess and any(f.is_weight and v is not WHOLE for f, v in pairs)
            ):
                return self._take(op, rules.step(op, link))
        if all(fact.is_guess for fact in facts if fact.axis):
            return self._set_whole(op, Origin.WEIGHTS, [fact._replace(axis=None) for fact in facts])
        return self._mix(op, has_rows=True)

    def _take(self, op: Op, step: RowStep | None) -> None:
        if step is None:
            return self._mix(op)
        self.steps[id(op)] = step
        for value, view in zip(op.outs, step.gives, strict=True):
            if isinstance(view, Axis):
                self._set(op, value, Fact(Origin.ROWS, view))
            else:
                mixing = self.first_mixing(op.ins)
                fact = Fact(Origin.SUM, grows=mixing is None, mixing=mixing or Mixing.at(op.eqn))
                self._set(op, value, fact)
        return None

    def _mix(self, op: Op, mixing: Mixing | None = None, *, has_rows: bool = False) -> None:
        facts = [self.facts[value] for value in op.ins]
        has_rows = has_rows or any(fact.kind in (Origin.ROWS, Origin.MIXED) for fact in facts)
        mixing = self.first_mixing(op.ins) or mixing or Mixing.at(op.eqn)
        reads_weights = any(fact.is_weight for fact in facts)
        if has_rows and reads_weights:
            self.between[id(op)] = mixing
        fact = Fact(
            Origin.MIXED if has_rows else Origin.POOLED,
            is_weight=reads_weights and not has_rows,
            grows=has_rows and name_of(op.eqn) == "reduce_sum",
            mixing=mixing,
        )
        for value in op.outs:
            self._set(op, value, fact)

    def _set_whole(self, op: Op, kind: Origin, facts: Sequence[Fact]) -> None:
        fact = Fact(kind, is_weight=any(each.is_weight for each in facts))
        found = self._links(op, facts)
        for position, value in enumerate(op.outs):
            if not found:
                self._set(op, value, fact._replace(**self._guess(op, value, facts)))
            elif isinstance(view := found[0][1].outs[position], Axis):
                self._set(op, value, fact._replace(axis=view, is_guess=facts[found[0][0]].is_guess))
            else:
                self._set(op, value, fact._replace(grows=True))
        if op.ins and self.maximized.issuperset(op.ins):
            self.maximized.update(op.outs)

    def _guess(self, op: Op, value: int, facts: Sequence[Fact]) -> dict[str, Any]:
        """Data that has been shuffled or drawn has rows again, if it has an axis that suits."""
        name, shape = name_of(op.eqn), getattr(self.avals[value], "shape", ())
        if name in draws.DRAWS:
            is_noise = facts[0].kind in (Origin.DATA, Origin.RANDOM) and shape[:1] == (self.rows,)
            return {"axis": Axis(0), "is_guess": True} if is_noise else {}
        fact = next((each for each in facts if each.axis), None)
        if fact is None or fact.axis is None:
            # Groups of rows that are joined again have rows again.
            joins = name == "reshape" and facts[0].kind is Origin.DATA and shape[:1] == (self.rows,)
            return {"axis": Axis(0), "is_guess": True} if joins else {}
        suit = [i for i, length in enumerate(shape) if length and length % self.rows == 0]
        if not suit or name.startswith(("reduce_", "argm")):
            return {}
        index = fact.axis.dim if fact.axis.dim in suit else suit[0]
        return {"axis": Axis(index), "is_guess": fact.is_guess}

    def _set(self, op: Op, value: int, fact: Fact) -> None:
        aval, facts = self.avals[value], [self.facts[each] for each in op.ins]
        passes = self.passes_gradient(op, value)
        self.facts[value] = fact._replace(
            active=passes and (_has_effects(op.eqn) or any(each.active for each in facts)),
            is_weight=fact.is_weight and cost.size(aval) > 1,
            mixing=fact.mixing or next((each.mixing for each in facts if each.mixing), None),
            grows=fact.grows or (any(each.grows for each in facts) and sums.grows(self, op)),
        )


def _put(eqn: JaxprEqn, position: int, array: Any) -> Any:
    """One of the arrays of a `device_put`, whose parameters each have an entry for every array."""
    params = {name: each[position : position + 1] for name, each in eqn.params.items()}
    return bind(eqn.replace(params=params), array)[0]


def _has_effects(eqn: JaxprEqn) -> bool:
    """To use an axis of the mesh is an effect to JAX, but none that can be seen."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _needs_a_look_inside(eqn: JaxprEqn, facts: Sequence[Fact]) -> bool:
    """Otherwise it is computed whole, before or after the microbatches or in each."""
    kinds = {fact.kind for fact in facts}
    if Origin.ROWS in kinds or (Origin.WEIGHTS in kinds and any(fact.axis for fact in facts)):
        return True
    if any(fact.is_late for fact in facts):
        return False
    if Origin.SUM in kinds or _has_effects(eqn):
        return True
    # A custom gradient must see the sum of the microbatches' gradients, unless it is linear.
    has_rule = any(derivatives.may_be_nonlinear(each) for each, _ in nested([eqn]))
    return has_rule and any(fact.active for fact in facts)
