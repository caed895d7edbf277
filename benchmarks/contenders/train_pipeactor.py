"""The training step on pipeactor."""

import asyncio
from contextlib import nullcontext

import optax

import pipeactor as pa
from benchmarks.jax_model import squared_error
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.pipeactor_model import residual_layers
from benchmarks.workloads import LEARNING_RATE, STAGES, batch


async def run(settings: Settings) -> Result:
    x, targets = batch(settings)
    trainer = pa.Trainer(
        residual_layers(settings),
        squared_error,
        optax.sgd(LEARNING_RATE),
        stages=STAGES,
        schedule=settings.schedule,
        microbatches=settings.microbatches,
        restarts=settings.restarts,
        snapshot_every=settings.snapshot_every,
    )
    async with (
        trainer,
        trainer.trace(f"{settings.scratch}/trace.json") if settings.trace else nullcontext(),
    ):
        for _ in (log := TrainingLog(settings)):
            log.record(float((await trainer.step(x, targets)).loss))
    return log.result()


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
