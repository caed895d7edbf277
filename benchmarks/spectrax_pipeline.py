"""Training on SpectraX, which runs one program per stage from one process."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from spectrax import runtime
from spectrax.runtime.types import MpMdMesh

from benchmarks.measure import Result, Settings, TrainingLog
from benchmarks.spmd import stage_mesh
from benchmarks.workloads import CHUNK_STAGES

SCHEDULES = {
    "gpipe": runtime.GPipe,
    "1f1b": runtime.Std1F1B,
    "interleaved": partial(runtime.InterleavedH1, stage_layout="interleaved"),
    "zb-h1": runtime.ZeroBubbleH1,
    "zb-v": runtime.DualPipeV,
}


def train(
    settings: Settings,
    loss: Callable[[list[Any], jax.Array, jax.Array], jax.Array],
    chunks: list[Any],
    init: Callable[[Any], Any],
    update: Callable[[Any, Any, Any], tuple[Any, Any]],
    batch: tuple[Any, Any],
) -> Result:
    """`loss(chunks, x, targets)` marks its cuts. The optimizer runs on each chunk's own device."""
    mesh = MpMdMesh(stage_mesh(), "stages")
    homes = [mesh.sub_sharding(stage) for stage in CHUNK_STAGES[settings.schedule]]
    chunks = jax.device_put(chunks, homes)
    states = jax.device_put([init(chunk) for chunk in chunks], homes)
    x, targets = jax.device_put(batch, (homes[0], homes[-1]))
    schedule = SCHEDULES[settings.schedule](settings.microbatches)
    loss_and_grads = runtime.sxvalue_and_grad(
        runtime.sxjit(loss, mesh=mesh, schedule=schedule, batch_argnums=(1, 2))
    )
    update = jax.jit(update, donate_argnums=(0, 1))
    for _ in (log := TrainingLog(settings)):
        value, (grads,) = loss_and_grads(chunks, x, targets)
        updated = jax.block_until_ready(list(map(update, chunks, states, grads)))
        chunks, states = map(list, zip(*updated, strict=True))
        log.record(float(value))
    return log.result()
