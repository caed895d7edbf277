"""A weight matrix as the decoder holds it, and the products with it.

XLA's CPU kernels repack their second operand for every product, which for a few rows costs more
than the arithmetic. So each dtype is laid out for the kernel that is fastest with it.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

Linear = dict[str, jax.Array]
"""Either "rows", of (outputs, inputs), or its transpose "columns". It may have a "scale" for each
output, and a "bias"."""

_LARGEST = 127
_REST = 254  # what rounding leaves is at most a half


def held(matrix: jax.Array, quantize: bool) -> Linear:
    """From a matrix of (outputs, inputs)."""
    if quantize:
        rows, scale = _quantized(matrix)
        return {"rows": rows, "scale": scale}
    return {"rows": matrix} if matrix.dtype == jnp.float32 else {"columns": matrix.T}


@jax.jit
def _quantized(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    scaled, scale = _scaled(matrix.astype(jnp.float32))
    return jnp.round(scaled).astype(jnp.int8), scale[:, 0]


def _scaled(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale = jnp.abs(rows).max(-1, keepdims=True) / _LARGEST
    return rows / jnp.where(scale == 0, 1, scale), scale


def look_up(table: Linear, tokens: jax.Array) -> jax.Array:
    if "columns" in table:
        # As bits, or XLA on a CPU would widen the whole table first.
        bits = jax.lax.bitcast_convert_type(table["columns"], jnp.uint16)[:, tokens]
        return jax.lax.bitcast_convert_type(bits, table["columns"].dtype).T.astype(jnp.float32)
    rows = table["rows"][tokens].astype(jnp.float32)
    return rows * table["scale"][tokens, None] if "scale" in table else rows


def project(linear: Linear, x: jax.Array) -> jax.Array:
    """From float32 (tokens, inputs) to float32 (tokens, outputs)."""
    if (columns := linear.get("columns")) is not None:
        y = jnp.matmul(x.astype(columns.dtype), columns, preferred_element_type=jnp.float32)
    elif "scale" in linear:
        y = _with_int8(linear["rows"], x) * linear["scale"]
    else:
        y = _with_rows(linear["rows"], x, precision="highest")
    return y + linear["bias"].astype(jnp.float32) if "bias" in linear else y


def _with_rows(rows: jax.Array, x: jax.Array, **options: Any) -> jax.Array:
    """The barrier keeps the weight the first operand."""
    return jax.lax.optimization_barrier(jnp.einsum("oi,ti->ot", rows, x, **options)).T


def _with_int8(rows: jax.Array, x: jax.Array) -> jax.Array:
    """Activations have outliers that 8 bits would not do justice to, so each takes two int8."""
    scaled, scale = _scaled(x)
    high = jnp.round(scaled)
    both = jnp.concatenate([high, jnp.round((scaled - high) * _REST)]).astype(jnp.int8)
    y = _with_rows(rows, both, preferred_element_type=jnp.int32).astype(jnp.float32)
    return (y[: len(x)] + y[len(x) :] / _REST) * scale
