"""The transformer as an encoder, with a mean loss in one pass or a contrastive loss in two phases.

The contenders' losses differ, so each answers with its first two divided by those of plain JAX.
"""

import asyncio
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pipeactor as pa
from benchmarks import jax_transformer as model
from benchmarks import workloads
from benchmarks.jax_model import squared_error
from benchmarks.machine import peak_mib, reset_peak
from benchmarks.measure import Result, Settings, TrainingLog, main

PAGE_MIB = 1 / 256  # the least that can be measured


def encode(params: dict[str, Any], ids: jax.Array) -> jax.Array:
    return jax.nn.standardize(model.blocks(params["blocks"], model.embed(params, ids)).mean(1))


def contrastive(y: jax.Array, _targets: jax.Array) -> jax.Array:
    """Each row of the batch's first half is to pick its partner from the second."""
    queries, keys = jnp.split(y, 2)
    return model.cross_entropy(queries @ keys.T / y.shape[1] ** 0.5, jnp.arange(len(keys)))


def plain_losses(loss: Any, params: Any, ids: np.ndarray, targets: np.ndarray) -> list[float]:
    """Before and after one step on the whole batch."""

    @jax.jit
    def step(params: Any) -> tuple[jax.Array, Any]:
        value, grads = jax.value_and_grad(lambda p: loss(encode(p, ids), targets))(params)
        return value, jax.tree.map(
            lambda p, g: p - workloads.ENCODER_LEARNING_RATE * g, params, grads
        )

    before, params = step(params)
    return [float(before), float(step(params)[0])]


async def run(settings: Settings) -> Result:
    ids, targets = workloads.token_batch(settings)[0], workloads.batch(settings)[1]
    params, loss = model.initial_params(settings), contrastive if settings.mixes else squared_error
    async with pa.Trainer(
        pa.Model(encode, params),
        loss,
        optax.sgd(workloads.ENCODER_LEARNING_RATE),
        stages=workloads.STAGES,
        schedule=settings.schedule,
        microbatches=settings.microbatches,
        example=ids,
        example_targets=targets,
    ) as trainer:
        for _ in (log := TrainingLog(settings)):
            log.record(float((await trainer.step(ids, targets)).loss))
        await trainer.params()  # waits for the update
        at_rest = {worker.pid: reset_peak(worker.pid) for worker in trainer.workers}
        await trainer.step(ids, targets)
        rises = {
            f"stage {stage}": max(peak_mib(pid) - before, PAGE_MIB)
            for stage, (pid, before) in enumerate(at_rest.items())
        }
    found = pa.explain(pa.Model(encode, params), ids, 1, loss=loss, example_targets=targets)
    if (found.step == "two phases") != settings.mixes:
        raise RuntimeError(f"this is not the step that was to be measured: {found.reason}")
    expected = plain_losses(loss, params, ids, targets)
    return Result(log.result().metrics | rises, np.divide(log.losses[:2], expected).tolist())


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
