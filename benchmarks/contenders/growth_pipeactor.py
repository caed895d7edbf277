"""How pipeactor's time grows with ten times the microbatches, layers or leaves."""

import asyncio

import numpy as np

import pipeactor as pa
from benchmarks.contenders import train_pipeactor
from benchmarks.measure import Laps, Result, Settings, main
from benchmarks.pipeactor_model import increment_layers
from benchmarks.workloads import STAGES, payload


async def step_ms(settings: Settings, **changes: int) -> float:
    return (await train_pipeactor.run(Settings(**vars(settings) | changes))).metrics["step"]


async def call_ms(pipe: pa.Pipeline, leaves: int, settings: Settings) -> float:
    tree = {f"leaf {index}": payload(64) + index for index in range(leaves)}
    for _ in (laps := Laps(settings.count, settings.warmup)):
        returned = await pipe(tree)
    for name, leaf in tree.items():
        np.testing.assert_allclose(returned[name], leaf + STAGES, atol=1e-3)
    return laps.median_ms


async def run(settings: Settings) -> Result:
    base = await step_ms(settings)
    metrics = {
        "microbatches": await step_ms(settings, microbatches=10 * settings.microbatches) / base,
        "layers": await step_ms(settings, blocks=10 * settings.blocks) / base,
    }
    async with pa.Pipeline(increment_layers(), stages=STAGES) as pipe:
        few = await call_ms(pipe, settings.leaves, settings)
        metrics["leaves"] = await call_ms(pipe, 10 * settings.leaves, settings) / few
    return Result(metrics)


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
