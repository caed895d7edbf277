"""`all_reduce` between two ranks of `pipeactor.spawn`."""

import asyncio
from functools import partial

import jax
import numpy as np

import pipeactor as pa
from benchmarks.measure import Laps, Result, Settings, main
from benchmarks.workloads import STAGES, fingerprint, payload, size_label


async def rank_program(settings: Settings, group: pa.Group) -> tuple[dict, list]:
    result = Result()
    for size, count in settings.sizes:
        mine = jax.device_put(payload(size) + group.rank)
        result.answer += fingerprint(np.asarray(await group.all_reduce(mine, "sum")))
        for _ in (laps := Laps(count, warmup=2)):
            jax.block_until_ready(await group.all_reduce(mine, "sum"))
        result.metrics[size_label(size)] = laps.median_ms
    return result.metrics, result.answer


async def run(settings: Settings) -> Result:
    by_rank = await pa.spawn(partial(rank_program, settings), pa.Topology(stages=STAGES))
    return Result(*by_rank[0])


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
