"""The usual JAX pipeline: one program on all devices, with `shard_map` and `ppermute`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.jax_model import Weights, forward, squared_error
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.spmd import pipeline, shard_blocks, stage_mesh
from benchmarks.workloads import LEARNING_RATE, STAGES, batch, block_weights


def stage_loss(blocks: list[Weights], xs: jax.Array, targets: jax.Array, unroll: bool) -> jax.Array:
    """One device's share of the loss."""
    ys = pipeline(partial(forward, blocks), xs, unroll)
    return jnp.where(jax.lax.axis_index("stages") == STAGES - 1, squared_error(ys, targets), 0.0)


def stage_step(
    blocks: list[Weights], xs: jax.Array, targets: jax.Array, unroll: bool
) -> tuple[list[Weights], jax.Array]:
    loss, grads = jax.value_and_grad(stage_loss)(blocks, xs, targets, unroll)
    blocks = jax.tree.map(lambda w, g: w - LEARNING_RATE * g, blocks, grads)
    return blocks, jax.lax.psum(loss, "stages")


def run(settings: Settings) -> Result:
    mesh = stage_mesh()
    blocks = shard_blocks([block_weights(i, settings.width) for i in range(settings.blocks)], mesh)
    xs, targets = jax.device_put(
        [a.reshape(settings.microbatches, -1, settings.width) for a in batch(settings)],
        NamedSharding(mesh, P()),
    )
    sharded = jax.shard_map(
        partial(stage_step, unroll=settings.unroll),
        mesh=mesh,
        in_specs=(P("stages"), P(), P()),
        out_specs=(P("stages"), P()),
        check_vma=False,
    )
    step = jax.jit(sharded, donate_argnums=0)
    for _ in (log := TrainingLog(settings)):
        blocks, loss = jax.block_until_ready(step(blocks, xs, targets))
        log.record(float(loss))
    return log.result()


if __name__ == "__main__":
    main(run)
