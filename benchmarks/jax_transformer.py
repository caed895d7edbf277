"""The benchmark's transformer, built as GPT-2 is, for every contender written in JAX."""

from typing import Any

import jax
import optax

from benchmarks import workloads
from benchmarks.measure import Settings

Pair = tuple[jax.Array, jax.Array]

OPTIMIZER = optax.adamw(workloads.TRANSFORMER_LEARNING_RATE, weight_decay=workloads.WEIGHT_DECAY)


def initial_params(settings: Settings) -> dict[str, Any]:
    table, positions = workloads.embedding_weights(settings)
    return {
        "table": table,
        "positions": positions,
        "blocks": [workloads.decoder_weights(i, settings.width) for i in range(settings.blocks)],
        "norm": workloads.norm_weights(settings.width),
    }


def _linear(weights: Pair, h: jax.Array) -> jax.Array:
    return h @ weights[0] + weights[1]


def _norm(weights: Pair, h: jax.Array) -> jax.Array:
    return jax.nn.standardize(h, epsilon=workloads.NORM_EPSILON) * weights[0] + weights[1]


def embed(params: dict[str, Any], ids: jax.Array) -> jax.Array:
    return params["table"][ids] + params["positions"]


def block(weights: dict[str, Pair], h: jax.Array) -> jax.Array:
    qkv = _linear(weights["qkv"], _norm(weights["norm1"], h))
    q, k, v = (a.reshape(*h.shape[:2], workloads.HEADS, -1) for a in jax.numpy.split(qkv, 3, -1))
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    h += _linear(weights["out"], attended.reshape(h.shape))
    hidden = jax.nn.gelu(_linear(weights["up"], _norm(weights["norm2"], h)))
    return h + _linear(weights["down"], hidden)


def blocks(weights: list[dict[str, Pair]], h: jax.Array) -> jax.Array:
    for each in weights:
        h = block(each, h)
    return h


def head(params: dict[str, Any], h: jax.Array) -> jax.Array:
    return _norm(params["norm"], h) @ params["table"].T


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def update(params: Any, state: optax.OptState, grads: Any) -> tuple[Any, optax.OptState]:
    updates, state = OPTIMIZER.update(grads, state, params)
    return optax.apply_updates(params, updates), state
