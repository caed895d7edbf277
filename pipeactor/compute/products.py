"""Products in the form that XLA's CPU backend runs without copying their operands."""

from __future__ import annotations

import math
from typing import Any

from jax.extend.core import JaxprEqn

from pipeactor.compute.graph import bind


def bind_with_merged_axes(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """`bind`, but a product that sums over several leading axes sums over their merger.

    A weight's gradient is such a product, over a stack, its rows and their tokens. XLA would first
    transpose both operands.
    """
    if eqn.primitive.name == "dot_general":
        (left, right), (batch, _) = eqn.params["dimension_numbers"]
        count = len(left)
        if count > 1 and not batch and tuple(left) == tuple(right) == tuple(range(count)):
            args = tuple(a.reshape(math.prod(a.shape[:count]), *a.shape[count:]) for a in args)
            eqn = eqn.replace(params={**eqn.params, "dimension_numbers": (((0,), (0,)), ((), ()))})
    return bind(eqn, *args)
