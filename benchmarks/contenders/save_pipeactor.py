"""A rotating save between training steps, which goes on to step while the save is written."""

import asyncio
import statistics
import time
from collections.abc import Awaitable
from typing import Any

import optax

import pipeactor as pa
from benchmarks.jax_model import squared_error
from benchmarks.measure import Result, Settings, main
from benchmarks.pipeactor_model import residual_layers
from benchmarks.workloads import ADAMW_LEARNING_RATE, STAGES, batch


async def milliseconds(operation: Awaitable[Any]) -> float:
    started = time.perf_counter()
    await operation
    return 1000 * (time.perf_counter() - started)


async def run(settings: Settings) -> Result:
    x, targets = batch(settings)
    folder, laps = f"{settings.scratch}/run", []
    optimizer, layers = optax.adamw(ADAMW_LEARNING_RATE), residual_layers(settings)
    async with pa.Trainer(layers, squared_error, optimizer, stages=STAGES, microbatches=1) as model:
        await model.step(x, targets)
        for _ in range(settings.warmup + settings.count):
            pause = await milliseconds(model.save(folder, keep=1, wait=settings.wait))
            step = await milliseconds(model.step(x, targets))
            laps.append((pause, step, pause + step + await milliseconds(model.saved())))
        await model.restore(folder)  # both ways must have saved the same step
        answer = [model.step_count, float(await model.evaluate(x, targets))]
    medians = map(statistics.median, zip(*laps[settings.warmup :], strict=True))
    return Result(dict(zip(("pause", "next step", "both done"), medians, strict=True)), answer)


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
