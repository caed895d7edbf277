"""Counts an operation's FLOPs from its shapes."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from jax.extend.core import JaxprEqn

from pipeactor.ir import fused_kernels
from pipeactor.ir.graph import Op
from pipeactor.ir.primitives import Category, Cost, jaxprs_in, name_of, traits_of

_HASH_FLOPS = 20


def size(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ()))


def flops(eqn: JaxprEqn) -> float:
    """A `while_loop` counts as one iteration, since its length is data."""
    formula = traits_of(eqn).cost
    if formula is Cost.FREE:
        return 0
    if formula is Cost.PRODUCT:
        return 2 * size(eqn.outvars[0].aval) * _terms(eqn)
    if formula is Cost.PER_UPDATE:
        return size(eqn.invars[1 if name_of(eqn) == "dynamic_update_slice" else -1].aval)
    if fused := fused_kernels.flops(eqn):
        return fused
    if (estimate := eqn.params.get("cost_estimate")) is not None:
        return estimate.flops
    if traits_of(eqn).category is Category.OPAQUE and (bodies := list(jaxprs_in(eqn))):
        counts = [sum(map(flops, body.eqns)) for body in bodies]
        return max(counts) if name_of(eqn) == "cond" else sum(counts) * _repeats(eqn)
    read = () if formula is Cost.PER_RESULT else eqn.invars
    largest: Any = max((var.aval for var in (*read, *eqn.outvars)), key=size, default=None)
    if formula is Cost.CUBIC:
        return size(largest) * largest.shape[-1]
    if formula in (Cost.FFT, Cost.SORT):
        return 5 * size(largest) * math.log2(max(largest.shape[-1], 2))
    return size(largest) * (_HASH_FLOPS if formula is Cost.HASH else 1)


def backward_passes(op: Op, active: Collection[int]) -> int:
    """How many times its FLOPs the backward pass takes, if the values `active` have gradients."""
    count = sum(value in active for value in op.ins)
    if not count:
        return 0
    # A product with a frozen weight needs only one of its two gradients.
    return count if traits_of(op.eqn).cost is Cost.PRODUCT else 2


def is_product(eqn: JaxprEqn) -> bool:
    """Whether it is a matrix product, a convolution or the like. An outer product is not."""
    if (formula := traits_of(eqn).cost) is Cost.PRODUCT:
        return _terms(eqn) > 1
    return formula in (Cost.CUBIC, Cost.FFT) or fused_kernels.flops(eqn) > 0


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether it runs code of its own: a loop, a kernel, a callback or a custom gradient."""
    if name_of(eqn) == "custom_jvp_call":  # most are activation functions
        inner = (each for body in jaxprs_in(eqn) for each in body.eqns)
        return any(is_product(each) or is_opaque(each) for each in inner)
    return traits_of(eqn).category is Category.OPAQUE


def _terms(eqn: JaxprEqn) -> int:
    """How many products are summed for each entry of the result."""
    left, right = (getattr(var.aval, "shape", ()) for var in eqn.invars[:2])
    if eqn.primitive.name == "conv_general_dilated":
        features = right[eqn.params["dimension_numbers"].rhs_spec[0]]
        return math.prod(right) // max(features * math.prod(eqn.params["lhs_dilation"]), 1)
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    numbers = eqn.params["dimension_numbers"] if ragged is None else ragged.dot_dimension_numbers
    return math.prod(left[axis] for axis in numbers[0][0])


def _repeats(eqn: JaxprEqn) -> int:
    name, params = eqn.primitive.name, eqn.params
    if name == "pallas_call":
        return math.prod(n for n in params["grid_mapping"].grid if isinstance(n, int))
    if name == "shard_map":
        return params["mesh"].size
    return params["length"] if name == "scan" else 1
