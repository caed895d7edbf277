"""The peak memory of one JAX process that trains the whole model with AdamW."""

import os
from functools import partial

import jax
import optax

from benchmarks.jax_model import Weights, drawn_blocks, mean_loss_and_grads
from benchmarks.machine import peak_mib
from benchmarks.measure import Result, Settings, main
from benchmarks.workloads import ADAMW_LEARNING_RATE, batch, block_weights

OPTIMIZER = optax.adamw(ADAMW_LEARNING_RATE)


@partial(jax.jit, donate_argnums=(0, 1))
def step(blocks: list[Weights], state: optax.OptState, x: jax.Array, targets: jax.Array) -> tuple:
    loss, grads = mean_loss_and_grads(blocks, x, targets)
    updates, state = OPTIMIZER.update(grads, state, blocks)
    return optax.apply_updates(blocks, updates), state, loss


def run(settings: Settings) -> Result:
    if settings.form == "layers":
        blocks = [
            jax.tree.map(jax.numpy.array, block_weights(index, settings.width))
            for index in range(settings.blocks)
        ]
    else:
        blocks = drawn_blocks(settings.blocks, settings.width, settings.form == "scanned")
    state = OPTIMIZER.init(blocks)
    x, targets = (a.reshape(settings.microbatches, -1, settings.width) for a in batch(settings))
    losses = []
    for _ in range(settings.steps):
        blocks, state, loss = step(blocks, state, x, targets)
        losses.append(float(loss))
    return Result({"largest process": peak_mib(os.getpid())}, losses)


if __name__ == "__main__":
    main(run)
