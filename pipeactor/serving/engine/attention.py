"""Causal attention over a KV cache that is kept in pages."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SPAN = 128
"""About how many tokens of each text are read at once."""
_HIDDEN = -1e30


class Places(NamedTuple):
    """Where a step's tokens are, in their texts and in the cache.

    Attributes:
        positions: Each token's position. Padding has -1.
        tables: The pages of each token's text, or one row if they are all of the same text.
    """

    positions: Any
    tables: Any


def table_width(context: int, page_size: int) -> int:
    at_once = _pages_at_once(page_size)
    return at_once * math.ceil(context / (at_once * page_size))


def _pages_at_once(page_size: int) -> int:
    return max(1, _SPAN // page_size)


def page_type(keys: Any, page_size: int) -> jax.ShapeDtypeStruct:
    """One layer's page, as bits: on a CPU, XLA would widen a whole cache of bfloat16 to write."""
    _, heads, size = keys.shape
    return jax.ShapeDtypeStruct((2, heads, page_size, size), f"uint{8 * keys.dtype.itemsize}")


def write(cache: jax.Array, places: Places, keys: jax.Array, values: jax.Array) -> jax.Array:
    """`cache` with the step's keys and values, which are (tokens, heads, head size)."""
    (positions, tables), page_size = places, cache.shape[3]
    rows = np.arange(len(positions)) % len(tables)
    pages = jnp.where(positions < 0, len(cache), tables[rows, positions // page_size])
    new = jax.lax.bitcast_convert_type(jnp.stack([keys, values], 1), cache.dtype)
    return cache.at[pages, :, :, positions % page_size].set(new, mode="drop")


def read(
    cache: jax.Array, places: Places, queries: jax.Array, dtype: Any, window: int | None
) -> jax.Array:
    """What `queries` attend to. It reads only the pages in use, with a running softmax."""
    (_, _, heads, page_size, size), texts = cache.shape, len(places.tables)
    at_once = _pages_at_once(page_size)
    span, each = at_once * page_size, len(queries) // texts
    # As (texts, heads of the keys, rows, size). Several heads of queries share each of those.
    grouped = queries.reshape(texts, each, heads, -1, size).swapaxes(1, 2)
    last = jnp.repeat(places.positions.reshape(texts, 1, each, 1), grouped.shape[3], axis=2)
    first = jnp.maximum(last - window + 1, 0) if window else jnp.zeros_like(last)
    flat = grouped.reshape(texts, heads, -1, size)

    def add_span(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, attended = carry
        pages = jax.lax.dynamic_slice_in_dim(places.tables, index * at_once, at_once, axis=1)
        columns = index * span + jnp.arange(span)

        def fetch(part: int) -> jax.Array:
            bits = cache.at[pages, part].get(mode="promise_in_bounds", wrap_negative_indices=False)
            bits = bits.swapaxes(1, 2).reshape(texts, heads, span, size)
            return jax.lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)

        scores = jnp.matmul(flat, fetch(0).mT, precision="highest")
        scores = jnp.where((first <= columns) & (columns <= last), scores, _HIDDEN)
        # What lies past a text's end is another's or unwritten, and zero times NaN is NaN.
        values = jnp.where(columns[:, None] <= last.max(2, keepdims=True), fetch(1), 0)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        shares, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = decay * total + shares.sum(-1, keepdims=True)
        return new_peak, total, decay * attended + jnp.matmul(shares, values, precision="highest")

    start = jnp.min(first, where=last >= 0, initial=2**30) // span if window else 0
    zeros = jnp.zeros_like(flat[..., :1])
    nothing = zeros - jnp.inf, zeros, jnp.zeros_like(flat)
    _, total, attended = jax.lax.fori_loop(start, last.max() // span + 1, add_span, nothing)
    return (attended / total).reshape(grouped.shape).swapaxes(1, 2).reshape(queries.shape)
