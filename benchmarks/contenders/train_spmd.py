"""The usual JAX pipeline: one program on all devices, with `shard_map` and `ppermute`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.jax_model import Weights, forward, squared_error
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.workloads import LEARNING_RATE, STAGES, batch, block_weights


def stage_loss(blocks: list[Weights], xs: jax.Array, targets: jax.Array, unroll: bool) -> jax.Array:
    """One device's share of the loss. At each tick it computes and passes the result on."""
    stage = jax.lax.axis_index("stages")

    def tick(received: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = forward(blocks, jnp.where(stage == 0, x, received))
        return jax.lax.ppermute(y, "stages", [(i, i + 1) for i in range(STAGES - 1)]), y

    drain = jnp.zeros((STAGES - 1, *xs.shape[1:]))
    _, ys = jax.lax.scan(tick, drain[0], jnp.concatenate([xs, drain]), unroll=unroll)
    return jnp.where(stage == STAGES - 1, squared_error(ys[STAGES - 1 :], targets), 0.0)


def stage_step(
    blocks: list[Weights], xs: jax.Array, targets: jax.Array, unroll: bool
) -> tuple[list[Weights], jax.Array]:
    loss, grads = jax.value_and_grad(stage_loss)(blocks, xs, targets, unroll)
    blocks = jax.tree.map(lambda w, g: w - LEARNING_RATE * g, blocks, grads)
    return blocks, jax.lax.psum(loss, "stages")


def run(settings: Settings) -> Result:
    jax.config.update("jax_num_cpu_devices", STAGES)
    mesh = Mesh(np.array(jax.devices()[:STAGES]), ("stages",))
    weights = [block_weights(index, settings.width) for index in range(settings.blocks)]
    depth = settings.blocks // STAGES
    # Joined along the rows, so that each device's shard is exactly its own block's matrix.
    joined = [jax.tree.map(lambda *w: np.concatenate(w), *weights[i::depth]) for i in range(depth)]
    blocks = jax.device_put(joined, NamedSharding(mesh, P("stages")))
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
