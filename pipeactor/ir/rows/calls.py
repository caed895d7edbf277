"""How a `shard_map` or a linear solve runs on one microbatch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import JaxprEqn

from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import name_of
from pipeactor.ir.rows.control import Nested, Rule, require_apart, result_of
from pipeactor.ir.rows.facts import Axis, Fact, MixesError, Origin, RowSpan, View
from pipeactor.ir.rows.microbatch import MicrobatchProgram

if TYPE_CHECKING:
    from pipeactor.ir.rows.analysis import RowAnalysis

_SAME_ON_ALL_DEVICES = {
    "all_gather",
    "all_gather_invariant",
    "psum",
    "psum_invariant",
    "pmax",
    "pmin",
}


def _shard_map(analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]) -> Nested:
    """If the mesh divides the rows themselves, no device may learn which rows it has."""
    params, facts = eqn.params, [analysis.facts[value] for value in ins]
    specs = params["in_specs"]
    across = next((_over(s, f.axis) for s, f in zip(specs, facts, strict=True) if f.axis), ())
    shards = math.prod(params["mesh"].shape[name] for name in across)
    if analysis.rows % shards or any(fact.is_late for fact in facts):
        raise MixesError
    body = analysis.inner(params["jaxpr"], facts, ins, rows=analysis.rows // shards)
    require_apart(body)
    results = [result_of(body.facts[value]) for value in body.outputs]
    wanted = [(value, fact.view) for value, fact in zip(body.outputs, results, strict=True)]
    program = MicrobatchProgram(body, wanted)
    places = [body.inputs.index(value) for value, _ in program.needs]
    views = [*(view for _, view in program.needs), *(fact.view for fact in results)]
    pairs = zip([*(specs[i] for i in places), *params["out_specs"]], views, strict=True)
    if any(isinstance(view, Axis) and _over(spec, view) != across for spec, view in pairs):
        raise MixesError
    is_merged = any(isinstance(view, Axis) and view.outer > 1 for view in views)
    if shards > 1 and (program.positional or is_merged or _depends_on_device(body, specs, across)):
        raise MixesError
    analysis.row_multiple = math.lcm(analysis.row_multiple, shards)

    def run(span: RowSpan, *operands: Any) -> Any:
        if span.size % shards:
            raise ValueError(
                f"a shard_map divides the rows among {shards} devices, but a microbatch has "
                f"{span.size}; choose the batch's size or microbatches so that they divide"
            )
        own = RowSpan(span.start, span.size // shards, span.rows // shards)
        return jax.shard_map(
            lambda *arrays: tuple(program(own, *arrays)),
            mesh=params["mesh"],
            in_specs=tuple(specs[i] for i in places),
            out_specs=tuple(params["out_specs"]),
            axis_names=params.get("newly_manual_axes") or params["manual_axes"],
            check_vma=params["check_vma"],
        )(*operands)

    needs = [(ins[i], view) for i, (_, view) in zip(places, program.needs, strict=True)]
    return Nested(needs, results, run, program.positional)


def _depends_on_device(body: RowAnalysis, specs: Any, across: tuple[str, ...]) -> bool:
    """Whether a row's result depends on which of the devices along `across` has the row."""
    # By value without rows, the axes among those along which the devices have it differently.
    differs = {
        value: {name for name in jax.tree.leaves(tuple(spec)) if name in across}
        for value, spec in zip(body.inputs, specs, strict=True)
        if not body.facts[value].axis
    }
    for op in body.ops:
        inherited = {name for value in op.ins for name in differs.get(value, ())}
        named = {getattr(effect, "name", None) for effect in op.eqn.effects}
        if any(body.facts[value].axis for value in (*op.ins, *op.outs)):
            if inherited or named & {None, *across}:
                return True
        elif name_of(op.eqn) in _SAME_ON_ALL_DEVICES and not op.eqn.params.get("axis_index_groups"):
            differs |= dict.fromkeys(op.outs, inherited - named)
        else:
            differs |= dict.fromkeys(op.outs, inherited | {n for n in across if n in named})
    return False


def _over(spec: Any, axis: Axis) -> tuple[str, ...]:
    """The axes of the mesh that divide an axis of an array."""
    entry = spec[axis.dim] if axis.dim < len(spec) else None
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _linear_solve(analysis: RowAnalysis, eqn: JaxprEqn, ins: tuple[int, ...]) -> Nested:
    """A system for each row. Each of its four functions takes its own constants, and a vector."""
    facts, counts = [analysis.facts[value] for value in ins], eqn.params["const_lengths"]
    axis = next((fact.axis for fact in facts[::-1] if fact.axis), None)
    vectors = [Fact(Origin.ROWS, axis)] * (len(ins) - sum(counts))
    if axis is None or len(eqn.outvars) != len(vectors) or any(f.kind > Origin.ROWS for f in facts):
        raise MixesError
    views: list[View] = []
    bodies: list[tuple[RowAnalysis, MicrobatchProgram, slice] | None] = []
    for jaxpr, count in zip(eqn.params["jaxprs"], counts, strict=True):
        own = slice(len(views), len(views) + count)
        if jaxpr is None:
            bodies.append(None)
            continue
        # Only the first, the matrix's product, is differentiated with respect to its constants.
        constants = [fact._replace(active=fact.active and not bodies) for fact in facts[own]]
        body = analysis.inner(jaxpr, [*constants, *vectors], ins[own])
        if any(body.facts[value].view != axis for value in body.outputs):
            raise MixesError(body.first_mixing(body.outputs))
        program = MicrobatchProgram(body, [(value, axis) for value in body.outputs])
        if program.positional:
            raise MixesError
        read = dict(program.needs)
        views += [read.get(v, fact.view) for v, fact in zip(body.inputs, facts[own], strict=False)]
        bodies.append((body, program, own))
    if any(fact.kind is Origin.ROWS and fact.axis != axis for fact in facts[len(views) :]):
        raise MixesError

    def run(span: RowSpan, *operands: Any) -> list[Any]:
        def traced(body: RowAnalysis, program: MicrobatchProgram, own: slice) -> Any:
            def call(*arrays: Any) -> list[Any]:
                given = dict(zip(body.inputs, arrays, strict=True))
                return program(span, *(given[value] for value, _ in program.needs))

            return jax.make_jaxpr(call)(*operands[own], *operands[len(views) :])

        jaxprs = type(eqn.params["jaxprs"])(*(each and traced(*each) for each in bodies))
        return bind(eqn.replace(params=eqn.params | {"jaxprs": jaxprs}), *operands)

    result = Fact(Origin.ROWS, axis, active=any(fact.active for fact in facts))
    needs = list(zip(ins, [*views, *[axis] * len(vectors)], strict=True))
    return Nested(needs, [result] * len(vectors), run, False)


RULES: dict[str, Rule] = {"shard_map": _shard_map, "custom_linear_solve": _linear_solve}
