"""The real step as one compiled program in one JAX process."""

import os
from functools import partial
from typing import Any

import jax

from benchmarks import jax_llama as model
from benchmarks.machine import peak_mib
from benchmarks.measure import Result, Settings, TrainingLog, main


def run(settings: Settings) -> Result:
    def summed_loss(params: Any, ids: jax.Array, targets: Any) -> jax.Array:
        return model.masked_sum(model.predict(settings, params, ids), targets)

    params = jax.jit(partial(model.init, settings))()
    state, step = jax.jit(model.OPTIMIZER.init)(params), model.train_step(summed_loss)
    batch = model.in_parts(settings)
    for _ in (log := TrainingLog(settings)):
        params, state, loss = jax.block_until_ready(step(params, state, *batch))
        log.record(float(loss))
    return log.result(peak_mib(os.getpid()))


if __name__ == "__main__":
    main(run)
