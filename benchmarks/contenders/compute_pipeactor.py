"""Compute-bound inference on pipeactor."""

import asyncio

import pipeactor as pa
from benchmarks.measure import Laps, Result, Settings, main
from benchmarks.pipeactor_model import residual_layers
from benchmarks.workloads import STAGES, fingerprint, request


async def run(settings: Settings) -> Result:
    x = request(settings)
    async with pa.Pipeline(residual_layers(settings), stages=STAGES) as pipe:
        await pipe(x)
        for _ in (stream := Laps(1)):
            ys = [y async for y in pipe.map([x] * settings.count)]
    return Result({"throughput": len(ys) / stream.seconds[0]}, fingerprint(ys[-1]))


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
