"""Compute-bound inference in one JAX process."""

import jax
import numpy as np

from benchmarks.jax_model import forward
from benchmarks.measure import Laps, Result, Settings, main
from benchmarks.workloads import block_weights, fingerprint, request


def run(settings: Settings) -> Result:
    blocks = jax.device_put([block_weights(i, settings.width) for i in range(settings.blocks)])
    x = request(settings)
    call = jax.jit(forward)
    answer = fingerprint(np.asarray(call(blocks, x)))
    for _ in (stream := Laps(1)):
        # Every call is dispatched before any is awaited, so the device never idles.
        jax.device_get([call(blocks, x) for _ in range(settings.count)])
    return Result({"throughput": settings.count / stream.seconds[0]}, answer)


if __name__ == "__main__":
    main(run)
