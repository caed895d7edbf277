"""Compute-bound inference on pipeactor."""

import asyncio
import time

import pipeactor as pa
from benchmarks.measure import Result, Settings, main, stream_metrics
from benchmarks.pipeactor_model import residual_layers
from benchmarks.workloads import STAGES, fingerprint, request


async def run(settings: Settings) -> Result:
    x = request(settings)
    async with pa.Pipeline(residual_layers(settings), stages=STAGES) as pipe:
        answer = fingerprint(await pipe(x))
        started = time.perf_counter()
        ends = [time.perf_counter() async for _ in pipe.map([x] * settings.count)]
    return Result(stream_metrics(started, ends), answer)


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
