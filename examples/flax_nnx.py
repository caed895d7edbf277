"""Train a Flax NNX model, with batch normalisation and dropout, on two stages.

    python examples/flax_nnx.py

An NNX module changes itself when it is called, and a layer must not. So each module is split:
its weights become the layer's `params`, and its batch statistics the layer's `state`.
`pa.Model(module)` does this for you, if you do not want to choose the layers yourself.
"""

import asyncio

import jax
import numpy as np
import optax
from flax import nnx

import pipeactor as pa


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(inputs, outputs, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)

    def __call__(self, x: jax.Array, key: jax.Array, train: bool) -> jax.Array:
        x = nnx.relu(self.norm(self.linear(x), use_running_average=not train))
        return self.dropout(x, deterministic=not train, rngs=nnx.Rngs(dropout=key))


def block_layer(block: Block) -> pa.Layer:
    graph, weights, statistics = nnx.split(block, nnx.Param, nnx.BatchStat)

    def fn(
        params: nnx.State, x: jax.Array, *, state: nnx.State, key: jax.Array, train: bool
    ) -> tuple[jax.Array, nnx.State]:
        module = nnx.merge(graph, params, state, copy=True)
        return module(x, key, train), nnx.state(module, nnx.BatchStat)

    return pa.Layer(fn, weights, state=statistics)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def points(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points in the plane, labelled by whether they lie outside a circle."""
    x = rng.standard_normal((count, 2), np.float32)
    return x, (np.linalg.norm(x, axis=1) > 1.2).astype(np.int32)


async def main() -> None:
    rngs, rng = nnx.Rngs(0), np.random.default_rng(0)
    layers = [
        block_layer(Block(2, 32, rngs)),
        block_layer(Block(32, 32, rngs)),
        # A module that never changes itself needs no splitting.
        pa.Layer(lambda linear, x: linear(x), nnx.Linear(32, 2, rngs=rngs)),
    ]
    optimizer = optax.adam(1e-2)
    # Each microbatch is normalised by itself, since the whole batch could not be pipelined.
    options = {"stages": 2, "microbatches": 4, "per_microbatch": True}
    async with pa.Trainer(layers, cross_entropy, optimizer, **options) as trainer:
        for _ in range(100):
            result = await trainer.step(*points(256, rng))
            if result.step % 20 == 1:
                print(f"step {result.step}: loss {result.loss:.4f}")
        x, labels = points(1000, rng)
        logits = await trainer(x)  # inference: running statistics, and no dropout
    print(f"accuracy on new points: {np.mean(logits.argmax(axis=1) == labels):.3f}")


if __name__ == "__main__":
    asyncio.run(main())
