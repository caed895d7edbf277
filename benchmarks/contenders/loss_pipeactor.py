"""A training step with a plain mean, or with a masked one, on a list of layers or on a `Model`."""

import asyncio
from typing import Any

import jax
import numpy as np
import optax

import pipeactor as pa
from benchmarks import jax_model, jax_transformer, workloads
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.pipeactor_model import residual_layers, transformer_layers


def transformer(params: dict[str, Any], ids: jax.Array) -> jax.Array:
    h = jax_transformer.blocks(params["blocks"], jax_transformer.embed(params, ids))
    return jax_transformer.head(params, h)


def make_model(settings: Settings) -> pa.Model | list[pa.Layer]:
    is_transformer = workloads.is_transformer(settings)
    if settings.form == "layers":
        return (transformer_layers if is_transformer else residual_layers)(settings)
    if is_transformer:
        return pa.Model(transformer, jax_transformer.initial_params(settings))
    blocks = [workloads.block_weights(i, settings.width) for i in range(settings.blocks)]
    return pa.Model(jax_model.forward, blocks)


async def run(settings: Settings) -> Result:
    if is_transformer := workloads.is_transformer(settings):
        x, labels = workloads.token_batch(settings)
        errors, optimizer = (
            optax.softmax_cross_entropy_with_integer_labels,
            jax_transformer.OPTIMIZER,
        )
    else:
        x, labels = workloads.batch(settings)
        errors, optimizer = optax.squared_error, optax.sgd(workloads.LEARNING_RATE)
    # The mask hides nothing, so that all contenders agree. It is data, so it saves no work.
    targets = (labels, np.ones(labels.shape, bool)) if settings.masked else (labels,)

    def loss(y: jax.Array, targets: tuple[jax.Array, ...]) -> jax.Array:
        each = errors(y, targets[0])
        return (each * targets[1]).sum() / targets[1].sum() if settings.masked else each.mean()

    has_example = is_transformer or settings.form == "model"
    async with pa.Trainer(
        make_model(settings),
        loss,
        optimizer,
        stages=workloads.STAGES,
        microbatches=settings.microbatches,
        **({"example": x, "example_targets": targets} if has_example else {}),
    ) as trainer:
        for _ in (log := TrainingLog(settings)):
            log.record(float((await trainer.step(x, targets)).loss))
    return log.result()


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
