"""How much arithmetic an operation is, in FLOPs, from its shapes alone."""

from __future__ import annotations

import math
from typing import Any

from jax.extend.core import JaxprEqn

from pipeactor.ir import fused_kernels
from pipeactor.ir.primitives import BUILT_IN, jaxprs_in, name_of

_MOVES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "unstack", "rev"}
    | {"concatenate", "stack", "pad", "dynamic_slice", "convert_element_type", "copy", "iota"}
    | {"name", "stop_gradient", "sharding_constraint", "device_put", "optimization_barrier"}
)
_PRODUCTS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})
_CUBIC = frozenset({"cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"})
_HASH_FLOPS = 20


def size(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ()))


def flops(eqn: JaxprEqn) -> float:
    """A `while_loop` counts as one iteration, since its length is data."""
    name, params = name_of(eqn), eqn.params
    if name in _MOVES:
        return 0
    if name in _PRODUCTS:
        return 2 * size(eqn.outvars[0].aval) * _terms(eqn)
    if fused := fused_kernels.flops(eqn):
        return fused
    if (estimate := params.get("cost_estimate")) is not None:
        return estimate.flops
    if bodies := [sum(map(flops, body.eqns)) for body in jaxprs_in(eqn)]:
        if name == "cond":
            return max(bodies)
        if name.startswith("scatter"):
            return size(eqn.invars[-1].aval)
        return sum(bodies) * _repeats(eqn)
    if name == "dynamic_update_slice":
        return size(eqn.invars[1].aval)
    read = () if name == "gather" else eqn.invars
    largest: Any = max((var.aval for var in (*read, *eqn.outvars)), key=size, default=None)
    if name in _CUBIC:
        return size(largest) * largest.shape[-1]
    if name in ("fft", "sort"):
        return 5 * size(largest) * math.log2(max(largest.shape[-1], 2))
    return size(largest) * (_HASH_FLOPS if name == "random_bits" else 1)


def is_product(eqn: JaxprEqn) -> bool:
    """Whether it is a matrix product, a convolution or the like. An outer product is not."""
    name = eqn.primitive.name
    if name in _PRODUCTS:
        return _terms(eqn) > 1
    return name in _CUBIC or name == "fft" or fused_kernels.flops(eqn) > 0


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether it runs code of its own: a loop, a kernel, a callback or a custom gradient."""
    if name_of(eqn) == "custom_jvp_call":  # most are activation functions
        inner = (each for body in jaxprs_in(eqn) for each in body.eqns)
        return any(is_product(each) or is_opaque(each) for each in inner)
    return name_of(eqn) not in BUILT_IN | {"platform_index", "rng_bit_generator"}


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
