"""The FLOPs of JAX's fused GPU kernels, which have no body to count and no cost in XLA."""

from __future__ import annotations

import math
import re
from typing import Any

from jax.extend.core import JaxprEqn

_ATTENTION = re.compile(r"dot_product_attention(?:_fp8)?_(fwd|bwd)(?:_wrapper)?")
_SCALED_MATMUL = ("scaled_matmul", "scaled_matmul_wrapper")
_HEADS_FIRST = 1  # the layout BNTH; the other is BTNH
_BACKWARD = 2.5  # it computes the scores again, and then four products for the forward's two


def flops(eqn: JaxprEqn) -> float:
    """0 for any other operation."""
    name = eqn.primitive.name
    shapes: list[Any] = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    if name in _SCALED_MATMUL:  # (batch, m, k) by (batch, n, k)
        return 2 * math.prod(shapes[0]) * shapes[1][1]
    if name == "scaled_dot":
        terms = math.prod(shapes[0][axis] for axis in eqn.params["dimension_numbers"][0][0])
        return 2 * math.prod(getattr(eqn.outvars[0].aval, "shape", ())) * terms
    if match := _ATTENTION.fullmatch(name):
        return _attention(shapes, eqn.params) * (_BACKWARD if match[1] == "bwd" else 1)
    return 0


def _attention(shapes: list[tuple[int, ...]], params: dict[str, Any]) -> float:
    """cuDNN skips the scores that a causal mask or a window hides."""
    query, key, value = shapes[:3]
    keys: float = key[2 if params["layout"] == _HEADS_FIRST else 1]
    # Paged keys are (blocks, block size, ...), with a table of (batch, 1, blocks of a row, 1).
    if "mask_type" in params and len(table := shapes[8]) == 4:
        keys *= table[2]
    if params.get("use_causal_mask") or "CAUSAL" in str(params.get("mask_type")):
        keys /= 2
    keys = min(keys, params.get("sliding_window_length") or keys)
    return 2 * math.prod(query[:3]) * keys * (query[3] + value[3])
