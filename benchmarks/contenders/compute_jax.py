"""Compute-bound inference in one JAX process."""

import time

import jax
import numpy as np

from benchmarks.jax_model import forward
from benchmarks.measure import Result, Settings, main, stream_metrics
from benchmarks.workloads import block_weights, fingerprint, request


def run(settings: Settings) -> Result:
    blocks = jax.device_put([block_weights(i, settings.width) for i in range(settings.blocks)])
    x = request(settings)
    call = jax.jit(forward)
    answer = fingerprint(np.asarray(call(blocks, x)))
    started, ends = time.perf_counter(), []
    coming = call(blocks, x)
    for left in reversed(range(settings.count)):
        # The next call is dispatched before this one is awaited, so the device never idles.
        y, coming = coming, call(blocks, x) if left else None
        np.asarray(y)
        ends.append(time.perf_counter())
    return Result(stream_metrics(started, ends), answer)


if __name__ == "__main__":
    main(run)
