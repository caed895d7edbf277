"""A pass that has a backward pass add narrow floats in float32, as `jnp.sum` does.

The gradient of a broadcast is a sum in the value's own type. Over a stack of microbatches, it would
lose the small terms that the accumulators keep when each microbatch runs alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from pipeactor.ir.builder import GraphBuilder, in_bodies, rewrite
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import nested


def widen_sums(graph: Graph) -> Graph:
    """Each narrow sum is rounded once, at its end, in scans and remats too."""

    def replace(builder: GraphBuilder, op: Op, ins: tuple[int, ...]) -> Sequence[int] | None:
        eqn = op.eqn

        def wide(x: Any) -> Any:
            return bind(eqn, x.astype(jnp.float32))[0].astype(x.dtype)

        if _is_narrow_sum(eqn):
            return builder.add_function(wide, ins)
        return in_bodies(graph, widen_sums, _is_narrow_sum)(builder, op, ins)

    has_any = any(_is_narrow_sum(eqn) for eqn, _ in nested(op.eqn for op in graph.ops))
    return rewrite(graph, replace) if has_any else graph


def _is_narrow_sum(eqn: JaxprEqn) -> bool:
    dtype = getattr(eqn.invars[0].aval, "dtype", None) if eqn.invars else None
    return eqn.primitive.name == "reduce_sum" and dtype in (jnp.bfloat16, jnp.float16)
