"""The error messages for a model that cannot be traced, or cut into enough stages."""

from __future__ import annotations

import traceback
from collections.abc import Mapping

import jax
from jax.extend import source_info_util

from pipeactor.core import user_code
from pipeactor.frontend.cut.candidates import Candidates
from pipeactor.frontend.traced.tracing import Role
from pipeactor.ir import cost
from pipeactor.ir.primitives import name_of

_NAMES = {
    "while": "while_loop",
    "custom_vjp_call": "custom_vjp function",
    "custom_jvp_call": "custom_jvp function",
    "pallas_call": "Pallas kernel",
    "pure_callback": "callback",
    "io_callback": "callback",
    "remat2": "checkpoint",
}


def untraceable(error: Exception, example: str, mesh: Mapping[str, int] | None) -> ValueError:
    line = user_code.line(traceback.extract_tb(error.__traceback__))
    cause = "".join(traceback.format_exception_only(error)).strip()
    hint = f"\nA stage's mesh is {dict(mesh or {})}, by mesh=." * ("mesh" in cause.lower())
    return ValueError(
        f"the model cannot be traced on the example ({example}):\n{line}{cause}{hint}"
    )


def too_few_parts(candidates: Candidates, stages: int, per_stage: int) -> ValueError:
    parts = len(candidates.positions) + 1
    each = f" of {per_stage} chunks each" if per_stage > 1 else ""
    most = parts // per_stage
    return ValueError(
        f"the model can fill at most {most} stage{'' if most == 1 else 's'}{each}, not {stages}: "
        + "; ".join(_reasons(candidates, parts))
    )


def _reasons(candidates: Candidates, parts: int) -> list[str]:
    flow, program = candidates.flow, candidates.flow.program
    reasons = [f"it has {parts} part{'' if parts == 1 else 's'}"]
    if candidates.has_boundaries:
        reasons.append(
            "it is cut only at its calls of pa.boundary, and one counts only if it is on a value "
            "that depends on the weights and the input, has work after it, and is outside any "
            "cond, while_loop or custom gradient"
        )
    whole = [node for node in flow.trunk if cost.is_opaque(node.eqn)]
    if whole := [node for node in whole if program.range_of(node) is None]:
        node = max(whole, key=program.flops_of)
        name, line = name_of(node.eqn), source_info_util.summarize(node.eqn.source_info)
        advice = ", unlike a scan or a Python loop" if name == "while" else ""
        reasons.append(f"the {_NAMES.get(name, name)} at {line} cannot be cut{advice}")
    if candidates.pinned:
        value = max(candidates.pinned, key=lambda value: len(candidates.pinned[value]))
        leaf = program.trace.model.layouts[Role.STATE].leaves[program.sources[value].part.leaf]
        reasons.append(
            f"everything between the reading of state{leaf.path} and its new value must be on "
            "one stage"
        )
    if any(isinstance(aval, jax.ref.AbstractRef) for aval in program.graph.avals):
        reasons.append("all uses of a jax.new_ref must be on one stage")
    return reasons
