"""The training step as one compiled program in one JAX process."""

from functools import partial

import jax

from benchmarks.jax_model import Weights, mean_loss_and_grads
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.workloads import LEARNING_RATE, batch, block_weights


@partial(jax.jit, donate_argnums=0)
def step(blocks: list[Weights], x: jax.Array, targets: jax.Array) -> tuple[list, jax.Array]:
    loss, grads = mean_loss_and_grads(blocks, x, targets)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, blocks, grads), loss


def run(settings: Settings) -> Result:
    blocks = jax.device_put([block_weights(i, settings.width) for i in range(settings.blocks)])
    pieces = 1 if settings.whole_batch else settings.microbatches
    x, targets = (jax.device_put(a.reshape(pieces, -1, settings.width)) for a in batch(settings))
    for _ in (log := TrainingLog(settings)):
        blocks, loss = step(blocks, x, targets)
        log.record(float(loss))
    return log.result()


if __name__ == "__main__":
    main(run)
