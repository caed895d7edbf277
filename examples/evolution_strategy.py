"""An evolution strategy whose step runs unchanged on one device and on several.

It learns a linear controller that brings a drifting puck to rest at the origin. Each device tries
its own share of the population, and `pipeactor.spmd` joins the results if there is an axis.

    python examples/evolution_strategy.py
    JAX_NUM_CPU_DEVICES=4 python examples/evolution_strategy.py
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from pipeactor import spmd

PAIRS = 64  # Each member of the population is tried with both signs of its noise.
NOISE_SCALE = 0.1
LEARNING_RATE = 0.3
TIME_STEP = 0.1


def cost(gains: jax.Array) -> jax.Array:
    """The mean squared state and effort over 4 seconds, from one start per state variable."""

    def advance(state: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        force = jnp.tanh(state @ gains)
        velocity = state[:, 2:] + TIME_STEP * force
        position = state[:, :2] + TIME_STEP * velocity
        state = jnp.concatenate([position, velocity], axis=1)
        return state, jnp.mean(state**2) + 0.1 * jnp.mean(force**2)

    # Under shard_map a scan's carry must vary by device from the start, as `gains` does.
    starts = jnp.eye(4) + jnp.zeros_like(gains[0, 0])
    return jax.lax.scan(advance, starts, length=40)[1].mean()


def generation(gains: jax.Array, keys: jax.Array, axis_name: str | None = None) -> jax.Array:
    """Return better gains. `keys` has one key for each pair that this device tries."""
    noise = jax.vmap(lambda key: jax.random.normal(key, gains.shape))(keys)
    costs = jax.vmap(cost)
    advantage = costs(gains - NOISE_SCALE * noise) - costs(gains + NOISE_SCALE * noise)
    spread = jnp.sqrt(spmd.pmean(jnp.mean(advantage**2), axis_name))
    direction = spmd.pmean(jnp.mean(advantage[:, None, None] * noise, axis=0), axis_name)
    return gains + LEARNING_RATE * direction / (spread + 1e-8)


def compile_generation(devices: Sequence[jax.Device]) -> Callable[..., jax.Array]:
    if len(devices) == 1:
        return jax.jit(generation)
    return jax.jit(
        jax.shard_map(
            functools.partial(generation, axis_name="population"),
            mesh=Mesh(np.array(devices), ("population",)),
            in_specs=(PartitionSpec(), PartitionSpec("population")),
            out_specs=PartitionSpec(),
        )
    )


def evolve(devices: Sequence[jax.Device], generations: int = 30) -> jax.Array:
    """Keys belong to members, not to devices, so the result does not depend on `devices`."""
    if PAIRS % len(devices):
        raise ValueError(f"{len(devices)} devices cannot share {PAIRS} pairs equally")
    step = compile_generation(devices)
    gains = jnp.zeros((4, 2))
    for key in jax.random.split(jax.random.key(0), generations):
        gains = step(gains, jax.random.split(key, PAIRS)).block_until_ready()
    return gains


def main() -> None:
    usable = max(n for n in range(1, jax.local_device_count() + 1) if PAIRS % n == 0)
    gains = evolve(jax.local_devices()[:usable])
    print(f"{usable} device(s): cost {cost(jnp.zeros_like(gains)):.3f} -> {cost(gains):.3f}")


if __name__ == "__main__":
    main()
