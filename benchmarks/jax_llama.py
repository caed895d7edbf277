"""The real step's model, for every contender written in JAX.

As a program, it writes the initial weights to a file, for the contenders written in torch.
"""

import json
import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import planner_models, workloads
from benchmarks.measure import Settings

OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(workloads.CLIP_NORM),
    optax.adamw(workloads.LLAMA_LEARNING_RATE, weight_decay=workloads.WEIGHT_DECAY),
)


def _shape(settings: Settings) -> planner_models.Shape:
    return planner_models.Shape(*(getattr(settings, n) for n in planner_models.Shape._fields))


def init(settings: Settings, _: jax.Array | None = None) -> dict[str, Any]:
    """It has its own key, so that all contenders draw the same weights."""
    one = planner_models.block_shapes(_shape(settings))
    shapes, tree = jax.tree.flatten(one, is_leaf=lambda node: isinstance(node, tuple))
    first, *keys = jax.random.split(jax.random.key(0), 1 + len(shapes))
    blocks = [
        0.02 * jax.random.normal(key, (settings.blocks, *shape))
        for key, shape in zip(keys, shapes, strict=True)
    ]
    table = 0.02 * jax.random.normal(first, (settings.vocabulary, settings.width))
    return {"table": table, "blocks": tree.unflatten(blocks)}


def embed(settings: Settings, table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids].astype(settings.dtype)


def blocks(settings: Settings, stacked: Any, x: jax.Array, gather: Any = lambda w: w) -> jax.Array:
    """`gather` makes a block's weights whole, where they are sharded."""

    def block(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        w = gather(jax.tree.map(lambda leaf: leaf.astype(settings.dtype), w))
        return planner_models.block(_shape(settings), w, x), None

    return jax.lax.scan(jax.checkpoint(block) if settings.remat else block, x, stacked)[0]


def head(table: jax.Array, x: jax.Array) -> jax.Array:
    return (planner_models.norm(x) @ table.astype(x.dtype).T).astype(jnp.float32)


def predict(settings: Settings, params: Any, ids: jax.Array) -> jax.Array:
    x = embed(settings, params["table"], ids)
    return head(params["table"], blocks(settings, params["blocks"], x))


def masked_sum(logits: jax.Array, targets: Any) -> jax.Array:
    tokens, mask = targets
    return (optax.softmax_cross_entropy_with_integer_labels(logits, tokens) * mask).sum()


def loss(logits: jax.Array, targets: Any) -> jax.Array:
    return masked_sum(logits, targets) / targets[1].sum()


def train_step(summed_loss: Any) -> Any:
    """A step from `summed_loss(params, ids, targets)`. It sums over the batch's first axis."""

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, ids: jax.Array, targets: Any) -> tuple[Any, Any, jax.Array]:
        share = jax.value_and_grad(lambda *args: summed_loss(*args) / targets[1].sum())

        def add(total: Any, part: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, share(params, *part)), None

        if len(ids) == 1:
            loss, grads = share(params, *jax.tree.map(lambda a: a[0], (ids, targets)))
        else:
            zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
            (loss, grads), _ = jax.lax.scan(add, zeros, (ids, targets))
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def in_parts(settings: Settings) -> Any:
    """The batch as `train_step` takes it."""
    shape = settings.accumulate, -1, settings.tokens
    return jax.tree.map(lambda a: a.reshape(shape), workloads.masked_batch(settings))


if __name__ == "__main__":
    made = jax.jit(partial(init, Settings(**json.loads(sys.argv[1]))))()
    np.savez(sys.argv[2], **{path[-1].key: leaf for path, leaf in jax.tree.leaves_with_path(made)})
