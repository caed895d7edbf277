"""The training step on SpectraX."""

import jax
from spectrax.runtime import sxstage_iter

from benchmarks.jax_model import Weights, forward, squared_error
from benchmarks.measure import Result, Settings, main
from benchmarks.spectrax_pipeline import train
from benchmarks.workloads import LEARNING_RATE, batch, block_weights, chunk_blocks


def loss(chunks: list[list[Weights]], x: jax.Array, targets: jax.Array) -> jax.Array:
    for blocks in chunks[:-1]:
        x = sxstage_iter(forward(blocks, x))
    return squared_error(forward(chunks[-1], x), targets)


def sgd(blocks: list[Weights], state: None, grads: list[Weights]) -> tuple[list[Weights], None]:
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, blocks, grads), state


def run(settings: Settings) -> Result:
    chunks = [[block_weights(i, settings.width) for i in each] for each in chunk_blocks(settings)]
    return train(settings, loss, chunks, lambda _: None, sgd, batch(settings))


if __name__ == "__main__":
    main(run)
