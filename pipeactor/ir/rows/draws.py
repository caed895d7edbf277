"""Draws only one microbatch's rows of an array of random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.random import threefry2x32_p

from pipeactor.ir import threefry
from pipeactor.ir.graph import Op
from pipeactor.ir.primitives import name_of
from pipeactor.ir.rows import rules
from pipeactor.ir.rows.facts import WHOLE, Axis, Fact, Origin, RowSpan, RowStep, Views

DRAWS = ("random_bits", "random_split")


def of_activations(op: Op, facts: Sequence[Fact]) -> RowStep | None:
    """A draw whose parameter has rows. Only the microbatch's own key may make a smaller one."""
    if name_of(op.eqn) not in ("random_gamma", "random_poisson"):
        return None
    key: Any = op.eqn.invars[0].aval
    if key.ndim or facts[0].kind is not Origin.RANDOM:
        return None
    return rules.step(op, Views((WHOLE, facts[1].view), (facts[1].view,)))


def step(op: Op, kind: Origin, axis: Axis) -> RowStep | None:
    """From the microbatch's own key it is a smaller draw. From any other, a part of the whole."""
    name = name_of(op.eqn)
    key: Any = op.eqn.invars[0].aval
    result: Any = op.eqn.outvars[0].aval
    if name not in DRAWS or axis.dim < key.ndim:
        return None
    if kind is Origin.RANDOM:
        return rules.step(op, Views((WHOLE,), (axis,)))
    is_small = result.size < 2**32 and result.dtype.itemsize <= 4
    if name != "random_bits" or key.ndim or not is_small or not threefry.is_counted(op.eqn):
        return None

    def run(span: RowSpan, key: jax.Array) -> list[jax.Array]:
        whole = axis.unmerged(result.shape, span.rows)
        own = (*whole[: axis.dim + 1], span.size, *whole[axis.dim + 2 :])
        strides = [np.uint32(math.prod(whole[i + 1 :])) for i in range(len(whole))]
        index = span.start.astype(np.uint32) * strides[axis.dim + 1]
        for i, stride in enumerate(strides):
            index = jax.lax.broadcasted_iota(np.uint32, own, i) * stride + index
        # Under `vmap`, both words of the index must be mapped, and zeros would not be.
        words = threefry2x32_p.bind(*jax.random.key_data(key), index ^ index, index)
        return [(words[0] ^ words[1]).astype(result.dtype).reshape(span.shape(result.shape, axis))]

    return RowStep(op, [(op.ins[0], WHOLE)], [axis], run, positional=True)
