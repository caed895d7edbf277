"""How long a function should take, by XLA's count of its work. Nothing runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from pipeactor.core.signature import shape_of
from pipeactor.ir import fused_kernels
from pipeactor.ir.builder import trace
from pipeactor.ir.primitives import CALLS, REMAT

_CONTROL_FLOW = ("scan", "while", "cond")
_FLOPS_PER_TRANSCENDENTAL = 10


class Speed(NamedTuple):
    """A device's rates per second. Bytes are counted before fusion, so theirs is high."""

    flops: float
    bytes: float


_CPU_CORE, _ACCELERATOR = Speed(5e10, 5e10), Speed(5e13, 2e12)


def nominal_speed(platform: str) -> Speed:
    return _CPU_CORE if platform == "cpu" else _ACCELERATOR


def seconds(fn: Callable[..., Sequence[Any]], shapes: Sequence[Any], platform: str) -> float:
    """The time of `fn(*arrays)` on a nominal device. It serves to compare, not to predict.

    XLA counts a loop's body once and a fused kernel not at all, so those are counted by themselves.
    """
    graph = trace(fn, shapes, CALLS | REMAT)
    ops = graph.ops_for(graph.outputs, effects=True)
    apart = [op for op in ops if _is_miscounted(op.eqn)]
    inputs = [*graph.inputs, *(value for op in apart for value in op.outs)]
    outputs = [*graph.outputs, *(value for op in apart for value in op.ins)]
    avals = [graph.avals[value] for value in inputs]
    straight = _straight(graph.function(inputs, outputs), _shapes(avals), platform)
    return straight + sum(_by_itself(op.eqn, platform) for op in apart)


def _is_miscounted(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CONTROL_FLOW or fused_kernels.flops(eqn) > 0


def _by_itself(eqn: JaxprEqn, platform: str) -> float:
    def once(body: Any) -> float:
        return seconds(jaxpr_as_fun(body), _shapes(body.in_avals), platform)

    if flops := fused_kernels.flops(eqn):
        return flops / nominal_speed(platform).flops
    if eqn.primitive.name == "scan":
        return eqn.params["length"] * once(eqn.params["jaxpr"])
    if eqn.primitive.name == "cond":
        return max(map(once, eqn.params["branches"]))
    return once(eqn.params["cond_jaxpr"]) + once(eqn.params["body_jaxpr"])  # its length is data


def _straight(fn: Callable[..., Sequence[Any]], shapes: Sequence[Any], platform: str) -> float:
    lowered = jax.jit(fn).lower(*shapes)
    # Not every backend can count without compiling.
    counts = lowered.cost_analysis() or lowered.compile().cost_analysis() or {}
    flops, transcendentals, moved = (
        max(counts.get(name, 0.0), 0.0)  # a custom call counts as -1
        for name in ("flops", "transcendentals", "bytes accessed")
    )
    speed = nominal_speed(platform)
    return (flops + _FLOPS_PER_TRANSCENDENTAL * transcendentals) / speed.flops + moved / speed.bytes


def _shapes(avals: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [shape_of(a) for a in avals]
