"""An array that goes back and forth between two ranks of `pipeactor.spawn`."""

import asyncio
import resource
from functools import partial

import jax
import numpy as np

import pipeactor as pa
from benchmarks.measure import Laps, Result, Settings, main
from benchmarks.workloads import STAGES, fingerprint, payload, size_label


async def rank_program(settings: Settings, group: pa.Group) -> tuple[dict, list]:
    result, peer = Result(), 1 - group.rank
    for size, count in settings.sizes:
        array = jax.device_put(payload(size))
        for _ in (laps := Laps(count, warmup=2)):
            if group.is_first:
                await group.send(array, peer)
            array = await group.recv(peer)
            if not group.is_first:
                await group.send(array, peer)
        result.answer += fingerprint(np.asarray(array))
        result.metrics[size_label(size)] = 2 * size / 2**20 / (laps.median_ms / 1000)
    return result.metrics, result.answer


async def run(settings: Settings) -> Result:
    if settings.memlock is not None:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (settings.memlock, settings.memlock))
    by_rank = await pa.spawn(partial(rank_program, settings), pa.Topology(stages=STAGES))
    return Result(*by_rank[0])


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
