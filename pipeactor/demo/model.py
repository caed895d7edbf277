"""A byte-level transformer as a list of layers, with its loss and optimizer."""

import jax
import jax.numpy as jnp
import optax

from pipeactor.core.layer import Layer

VOCABULARY = 256
WIDTH = 64
HEADS = 4
BLOCKS = 4

Params = dict[str, jax.Array]


def make_layers() -> list[Layer]:
    """From bytes (batch, length) to the logits of the byte after each."""
    block = [
        Layer(_attention, init=_init_attention, name="attention"),
        Layer(_feed_forward, init=_init_feed_forward, name="feed-forward"),
    ]
    return [
        Layer(_embed, init=_init_embedding, name="embedding"),
        *block * BLOCKS,
        Layer(_head, init=_init_head, name="head"),
    ]


def loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def make_optimizer(steps: int) -> optax.GradientTransformation:
    warmup = steps // 10
    rate = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, warmup, steps, end_value=5e-4)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))


def _matrix(key: jax.Array, inputs: int, outputs: int, scale: float = 1.0) -> jax.Array:
    return jax.random.uniform(key, (inputs, outputs), minval=-1) * scale * (3 / inputs) ** 0.5


def _init_embedding(key: jax.Array) -> jax.Array:
    return _matrix(key, VOCABULARY, WIDTH, scale=VOCABULARY**0.5)


def _init_attention(key: jax.Array) -> Params:
    first, second = jax.random.split(key)
    return {"in": _matrix(first, WIDTH, 3 * WIDTH), "out": _matrix(second, WIDTH, WIDTH, 0.3)}


def _init_feed_forward(key: jax.Array) -> Params:
    first, second = jax.random.split(key)
    return {"in": _matrix(first, WIDTH, 4 * WIDTH), "out": _matrix(second, 4 * WIDTH, WIDTH, 0.3)}


def _init_head(key: jax.Array) -> jax.Array:
    return _matrix(key, WIDTH, VOCABULARY, scale=0.1)


def _normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def _embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    return table[tokens]


def _attention(params: Params, x: jax.Array) -> jax.Array:
    batch, length, _ = x.shape
    qkv = (_normalize(x) @ params["in"]).reshape(batch, length, 3, HEADS, -1)
    queries, keys, values = qkv.transpose(2, 0, 3, 1, 4)
    # Each head discounts distant bytes at a rate of its own (ALiBi), so no positions are learned.
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    slopes = 2.0 ** -jnp.arange(HEADS)[:, None, None]
    bias = jnp.where(distance >= 0, -slopes * distance, -jnp.inf)
    weights = jax.nn.softmax(queries @ keys.mT * queries.shape[-1] ** -0.5 + bias)
    return x + (weights @ values).transpose(0, 2, 1, 3).reshape(x.shape) @ params["out"]


def _feed_forward(params: Params, x: jax.Array) -> jax.Array:
    return x + jax.nn.relu(_normalize(x) @ params["in"]) @ params["out"]


def _head(matrix: jax.Array, x: jax.Array) -> jax.Array:
    return _normalize(x) @ matrix
