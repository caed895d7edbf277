"""The chain on pipeactor."""

import asyncio
from collections.abc import Iterator

import numpy as np

import pipeactor as pa
from benchmarks.measure import Laps, Result, Settings, main
from benchmarks.pipeactor_model import increment_layers
from benchmarks.workloads import IN_FLIGHT, STAGES, fingerprint, payload, size_label


async def caller(pipe: pa.Pipeline, x: np.ndarray, turns: Iterator[int]) -> None:
    for _ in turns:
        await pipe(x)


async def run(settings: Settings) -> Result:
    result = Result()
    async with pa.Pipeline(increment_layers(), stages=STAGES) as pipe:
        for size, count in settings.sizes:
            x = payload(size)
            for _ in (latency := Laps(count, warmup=IN_FLIGHT)):
                await pipe(x)
            for _ in (stream := Laps(1, warmup=1)):
                turns = iter(range(2 * count))
                await asyncio.gather(*(caller(pipe, x, turns) for _ in range(IN_FLIGHT)))
            result.metrics[f"latency, {size_label(size)}"] = latency.median_ms
            result.metrics[f"throughput, {size_label(size)}"] = 2 * count / stream.seconds[0]
            result.answer += fingerprint(await pipe(x))
    return result


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
