"""The peak memory of pipeactor's stages and caller, training with AdamW."""

import asyncio
import os

import optax

import pipeactor as pa
from benchmarks.jax_model import drawn_blocks, forward, squared_error
from benchmarks.machine import peak_mib
from benchmarks.measure import Result, Settings, main
from benchmarks.pipeactor_model import residual_layers
from benchmarks.workloads import ADAMW_LEARNING_RATE, batch


async def run(settings: Settings) -> Result:
    x, targets = batch(settings)
    count, width, scanned = settings.blocks, settings.width, settings.form == "scanned"
    if settings.form == "layers":
        model, options = residual_layers(settings), {}
    else:
        model = pa.Model(forward, init=lambda _key: drawn_blocks(count, width, scanned))
        options = {"example": x[: settings.rows]}
    async with pa.Trainer(
        model,
        squared_error,
        optax.adamw(ADAMW_LEARNING_RATE),
        stages=settings.stages,
        microbatches=settings.microbatches,
        **options,
    ) as trainer:
        losses = [float((await trainer.step(x, targets)).loss) for _ in range(settings.steps)]
        stages = [peak_mib(worker.pid) for worker in trainer.workers]
    caller = peak_mib(os.getpid())
    return Result({"largest process": max(*stages, caller), "caller": caller}, losses)


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
