"""The benchmark's model, for every contender written in JAX."""

import jax
import jax.numpy as jnp

Weights = tuple[jax.Array, jax.Array]


def block(weights: Weights, x: jax.Array) -> jax.Array:
    w1, w2 = weights
    return x + jnp.tanh(x @ w1) @ w2


def drawn_blocks(count: int, width: int, scanned: bool) -> list[Weights] | Weights:
    """Random weights: a list of blocks, or one block's weights stacked for a scan."""

    def draw(key: jax.Array) -> Weights:
        one, two = jax.random.split(key)
        return (
            jax.random.normal(one, (width, 4 * width)) * width**-0.5,
            jax.random.normal(two, (4 * width, width)) * 0.5 * (4 * width) ** -0.5,
        )

    keys = jax.random.split(jax.random.key(0), count)
    return jax.vmap(draw)(keys) if scanned else [draw(key) for key in keys]


def forward(blocks: list[Weights] | Weights, x: jax.Array) -> jax.Array:
    if isinstance(blocks, tuple):
        return jax.lax.scan(lambda x, weights: (block(weights, x), None), x, blocks)[0]
    for weights in blocks:
        x = block(weights, x)
    return x


def squared_error(y: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean((y - targets) ** 2)


def mean_loss_and_grads(
    blocks: list[Weights], xs: jax.Array, targets: jax.Array
) -> tuple[jax.Array, list[Weights]]:
    """Accumulate over the microbatches, which lie along the first axis."""
    count = len(xs)

    def piece(x: jax.Array, target: jax.Array) -> tuple[jax.Array, list[Weights]]:
        return jax.value_and_grad(lambda b: squared_error(forward(b, x), target) / count)(blocks)

    if count == 1:
        return piece(xs[0], targets[0])
    zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, blocks))
    total, _ = jax.lax.scan(
        lambda total, pair: (jax.tree.map(jnp.add, total, piece(*pair)), None), zeros, (xs, targets)
    )
    return total
