"""Train an Equinox model on two stages. A module is valid `params` just as it is.

python examples/equinox_mlp.py
"""

import asyncio

import equinox as eqx
import jax
import numpy as np
import optax

import pipeactor as pa


def apply(module: eqx.Module, x: jax.Array) -> jax.Array:
    return jax.vmap(module)(x)


def squared_error(y: jax.Array, targets: jax.Array) -> jax.Array:
    return ((y - targets) ** 2).mean()


async def main() -> None:
    first, second = jax.random.split(jax.random.key(0))
    model = eqx.nn.Sequential(
        [
            eqx.nn.MLP(1, 32, 32, depth=1, final_activation=jax.nn.tanh, key=first),
            eqx.nn.MLP(32, 1, 32, depth=1, key=second),
        ]
    )
    x = np.linspace(-3, 3, 128, dtype=np.float32)[:, None]
    targets = np.sin(x)

    layers = [pa.Layer(apply, module) for module in model.layers]
    async with pa.Trainer(layers, squared_error, optax.adam(1e-2), stages=2) as trainer:
        for _ in range(100):
            result = await trainer.step(x, targets)
            if result.step % 20 == 1:
                print(f"step {result.step}: loss {result.loss:.5f}")
        trained = eqx.nn.Sequential(await trainer.params())  # an ordinary Equinox model again
    print(f"loss in this process: {squared_error(apply(trained, x), targets):.5f}")


if __name__ == "__main__":
    asyncio.run(main())
