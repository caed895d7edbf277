"""Draw one real training step: `python -m benchmarks.timeline FILE.svg`."""

import asyncio
import sys

import optax

import pipeactor as pa
from benchmarks.jax_model import squared_error
from benchmarks.measure import Settings
from benchmarks.pipeactor_model import residual_layers
from benchmarks.workloads import LEARNING_RATE, STAGES, batch

WORKLOAD = Settings(blocks=8, width=512, rows=128, microbatches=8)


async def draw(path: str) -> None:
    x, targets = batch(WORKLOAD)
    trainer = pa.Trainer(
        residual_layers(WORKLOAD),
        squared_error,
        optax.sgd(LEARNING_RATE),
        stages=STAGES,
        microbatches=WORKLOAD.microbatches,
    )
    async with trainer:
        for _ in range(3):
            await trainer.step(x, targets)
        async with trainer.trace(path):
            await trainer.step(x, targets)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(draw(sys.argv[1]))
