"""The real step under JAX's FSDP or its SPMD pipeline. The runner starts one process per rank."""

import os
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import jax_llama as model
from benchmarks.machine import peak_mib, visible_gpus
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.spmd import pipeline
from benchmarks.workloads import STAGES

AXIS = "stages"


def gather(weights: Any) -> Any:
    return jax.tree.map(lambda w: jax.lax.all_gather(w, AXIS, tiled=True), weights)


def fsdp_loss(settings: Settings, params: Any, ids: jax.Array, targets: Any) -> jax.Array:
    """A device has its rows of the batch, and gathers each block's weights when it needs them."""
    table = gather(params["table"].astype(settings.dtype))
    x = model.blocks(settings, params["blocks"], model.embed(settings, table, ids), gather)
    return jax.lax.psum(model.masked_sum(model.head(table, x), targets), AXIS)


def pipeline_loss(settings: Settings, params: Any, ids: jax.Array, targets: Any) -> jax.Array:
    """A device has its blocks, and then runs the head on its share of the rows."""
    xs = model.embed(settings, params["table"], gather(ids))[:, None]
    ys = pipeline(partial(model.blocks, settings, params["blocks"]), xs, unroll=False)[:, 0]
    ys = jnp.where(jax.lax.axis_index(AXIS) == STAGES - 1, ys, 0)
    logits = model.head(params["table"], jax.lax.psum_scatter(ys, AXIS, tiled=True))
    return jax.lax.psum(model.masked_sum(logits, targets), AXIS)


FORMS = {
    "fsdp": (fsdp_loss, {"table": P(AXIS), "blocks": P(None, AXIS)}),
    "pipeline": (pipeline_loss, {"table": P(), "blocks": P(AXIS)}),
}


def run(settings: Settings) -> Result:
    address, own = f"127.0.0.1:{settings.port}", [settings.rank] if visible_gpus() else None
    jax.distributed.initialize(
        address, STAGES, settings.rank, own, coordinator_bind_address=address
    )
    mesh, (device_loss, specs) = Mesh(np.array(jax.devices()), (AXIS,)), FORMS[settings.form]
    summed_loss = jax.shard_map(
        partial(device_loss, settings),
        mesh=mesh,
        in_specs=(specs, P(AXIS), P(AXIS)),
        out_specs=P(),
        check_vma=False,
    )
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    everywhere = NamedSharding(mesh, P())  # for the step count
    params = jax.jit(partial(model.init, settings), out_shardings=shardings)()
    state = jax.tree.map(
        lambda leaf: leaf if leaf.ndim else jax.device_put(np.asarray(leaf), everywhere),
        model.OPTIMIZER.init(params),
    )
    batch = jax.device_put(model.in_parts(settings), NamedSharding(mesh, P(None, AXIS)))
    step = model.train_step(summed_loss)
    for _ in (log := TrainingLog(settings)):
        params, state, loss = jax.block_until_ready(step(params, state, *batch))
        log.record(float(loss))
    return log.result(float(multihost_utils.process_allgather(peak_mib(os.getpid())).max()))


if __name__ == "__main__":
    main(run)
