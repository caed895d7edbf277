"""The training step on replicas of one stage, and the optimizer's state that each of them holds."""

import asyncio
import functools
import os
from pathlib import Path
from typing import Any

import jax
import optax

import pipeactor as pa
from benchmarks.jax_model import squared_error
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.pipeactor_model import residual_layers
from benchmarks.workloads import ADAMW_LEARNING_RATE, LEARNING_RATE, batch, block_weights


def trainer(settings: Settings, layers: list[pa.Layer]) -> pa.Trainer:
    return pa.Trainer(
        layers,
        squared_error,
        optax.adamw(ADAMW_LEARNING_RATE) if settings.adamw else optax.sgd(LEARNING_RATE),
        stages=1,
        replicas=settings.replicas,
        microbatches=settings.microbatches // settings.replicas,
        shard_optimizer=settings.shard_optimizer,
    )


def note_live_bytes(folder: str, _: Any, x: Any) -> Any:
    Path(folder, f"live-{os.getpid()}").write_text(str(sum(a.nbytes for a in jax.live_arrays())))
    return x


async def state(settings: Settings) -> Result:
    """Before the first step, a rank holds only the weights and the optimizer's state."""
    probe = pa.Layer(functools.partial(note_live_bytes, settings.scratch), jit=False)
    x, targets = (array[: settings.replicas] for array in batch(settings))
    async with trainer(settings, [probe, *residual_layers(settings)]) as model:
        loss = await model.evaluate(x, targets)
    weights = settings.blocks * sum(w.nbytes for w in block_weights(0, settings.width))
    most = max(int(file.read_text()) for file in Path(settings.scratch).glob("live-*"))
    return Result({"largest state": (most - weights) / 2**20}, [float(loss)])


async def steps(settings: Settings) -> Result:
    x, targets = batch(settings)
    async with trainer(settings, residual_layers(settings)) as model:
        for _ in (log := TrainingLog(settings)):
            log.record(float((await model.step(x, targets)).loss))
    return log.result()


if __name__ == "__main__":
    main(lambda settings: asyncio.run((steps if settings.count else state)(settings)))
