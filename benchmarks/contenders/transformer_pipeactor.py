"""The transformer's step on pipeactor, which chooses its own cut."""

import asyncio

import pipeactor as pa
from benchmarks import jax_transformer as model
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.pipeactor_model import transformer_layers
from benchmarks.workloads import STAGES, token_batch


async def run(settings: Settings) -> Result:
    ids, targets = token_batch(settings)
    async with pa.Trainer(
        transformer_layers(settings),
        model.cross_entropy,
        model.OPTIMIZER,
        stages=STAGES,
        schedule=settings.schedule,
        microbatches=settings.microbatches,
        example=ids,
        example_targets=targets,
    ) as trainer:
        for _ in (log := TrainingLog(settings)):
            log.record(float((await trainer.step(ids, targets)).loss))
    return log.result()


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
