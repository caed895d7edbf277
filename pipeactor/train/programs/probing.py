"""Whether a chunk can run on a stack of microbatches, and what its work is."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from pipeactor.compute.programs import CompileContext
from pipeactor.core import trees
from pipeactor.ir import cost, estimate
from pipeactor.ir.primitives import Vmap, nested, traits_of
from pipeactor.plan.stacking import ChunkWork
from pipeactor.train.programs.chunk import ForwardTrace

_LAUNCH_SECONDS, _OPERATION_SECONDS = 6e-5, 1e-6
_WEIGHT_TRAFFIC = 8  # weights come from main memory, and a product first packs or transposes them


def measure(trace: ForwardTrace, context: CompileContext) -> ChunkWork | None:
    """None if stacking could change more than the rounding."""
    graph, count = trace
    eqns = list(nested(op.eqn for op in graph.ops))
    if context.placement.uses_mesh or any(_is_obstacle(eqn) for eqn, _ in eqns):
        return None
    parameters, data = graph.inputs[:count], graph.inputs[count:]
    varying = graph.dependents(data)
    own = [op.eqn for op in graph.ops if not varying.isdisjoint(op.ins)]
    made = sum(times * trees.nbytes(var.aval) for eqn, times in nested(own) for var in eqn.outvars)
    speed = estimate.nominal_speed(context.placement.device.platform)
    return ChunkWork(
        _LAUNCH_SECONDS + _OPERATION_SECONDS * sum(times for _, times in eqns),
        _WEIGHT_TRAFFIC * graph.nbytes(parameters) / speed.bytes,
        sum(map(cost.flops, own)) / speed.flops + made / speed.bytes,
        made + graph.nbytes(data),
        context.spare_bytes,
    )


def _is_obstacle(eqn: JaxprEqn) -> bool:
    if eqn.effects or traits_of(eqn).vmap < Vmap.SAME_GRADIENT:
        return True
    avals = (var.aval for var in (*eqn.invars, *eqn.outvars))
    return any(_is_unfit(aval) for aval in avals if hasattr(aval, "dtype"))


def _is_unfit(aval: Any) -> bool:
    dtype = aval.dtype
    if trees.is_key(aval):
        return trees.draws_otherwise_under_vmap(aval)
    # A stack's gradient is summed in its own dtype, where microbatches' are summed in float32.
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
