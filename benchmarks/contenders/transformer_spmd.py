"""The transformer's step on the usual JAX pipeline.

Every stage must run the same program, so only the blocks are pipelined. The head and the loss
follow, with the microbatches shared equally between the devices, which leaves none of them idle.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import jax_transformer as model
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.spmd import pipeline, shard_blocks, stage_mesh
from benchmarks.workloads import STAGES, token_batch


def stage_loss(blocks: Any, rest: Any, ids: jax.Array, targets: jax.Array) -> jax.Array:
    """One device's share of the loss. `targets` are those of its own microbatches."""
    hs = pipeline(partial(model.blocks, blocks), model.embed(rest, ids), unroll=False)
    hs = jnp.where(jax.lax.axis_index("stages") == STAGES - 1, hs, 0.0)
    mine = jax.lax.psum_scatter(hs, "stages", tiled=True)
    return model.cross_entropy(model.head(rest, mine), targets) / STAGES


def stage_grads(params: Any, ids: jax.Array, targets: jax.Array) -> tuple[jax.Array, Any]:
    loss, (blocks, rest) = jax.value_and_grad(stage_loss, (0, 1))(*params, ids, targets)
    loss, rest = jax.lax.psum((loss, rest), "stages")
    return loss, (blocks, rest)


def run(settings: Settings) -> Result:
    mesh = stage_mesh()
    everywhere = NamedSharding(mesh, P())
    rest = model.initial_params(settings)
    params = (shard_blocks(rest.pop("blocks"), mesh), jax.device_put(rest, everywhere))
    state = jax.tree.map(
        lambda leaf: leaf if leaf.ndim else jax.device_put(leaf, everywhere),  # the step count
        model.OPTIMIZER.init(params),
    )
    ids, targets = jax.device_put(
        [a.reshape(settings.microbatches, -1, settings.tokens) for a in token_batch(settings)],
        [everywhere, NamedSharding(mesh, P("stages"))],
    )
    specs = (P("stages"), P())
    loss_and_grads = jax.shard_map(
        stage_grads,
        mesh=mesh,
        in_specs=(specs, P(), P("stages")),
        out_specs=(P(), specs),
        check_vma=False,
    )

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, ids: jax.Array, targets: jax.Array) -> tuple[Any, Any, Any]:
        loss, grads = loss_and_grads(params, ids, targets)
        return *model.update(params, state, grads), loss

    for _ in (log := TrainingLog(settings)):
        params, state, loss = jax.block_until_ready(step(params, state, ids, targets))
        log.record(float(loss))
    return log.result()


if __name__ == "__main__":
    main(run)
