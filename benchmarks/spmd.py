"""The parts of the usual JAX pipeline, which runs in `shard_map` over the axis "stages"."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.workloads import STAGES


def stage_mesh() -> Mesh:
    jax.config.update("jax_num_cpu_devices", STAGES)
    return Mesh(np.array(jax.devices()[:STAGES]), ("stages",))


def shard_blocks(blocks: list[Any], mesh: Mesh) -> list[Any]:
    """Join the stages' blocks along the rows, so that each device's shard is exactly its own."""
    depth = len(blocks) // STAGES
    joined = [jax.tree.map(lambda *w: np.concatenate(w), *blocks[i::depth]) for i in range(depth)]
    return jax.device_put(joined, NamedSharding(mesh, P("stages")))


def pipeline(forward: Callable[[jax.Array], jax.Array], xs: jax.Array, unroll: bool) -> jax.Array:
    """The outputs, on the last stage. At each tick a device computes and passes the result on."""
    stage = jax.lax.axis_index("stages")

    def tick(received: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = forward(jnp.where(stage == 0, x, received))
        return jax.lax.ppermute(y, "stages", [(i, i + 1) for i in range(STAGES - 1)]), y

    drain = jnp.zeros((STAGES - 1, *xs.shape[1:]), xs.dtype)
    _, ys = jax.lax.scan(tick, drain[0], jnp.concatenate([xs, drain]), unroll=unroll)
    return ys[STAGES - 1 :]
