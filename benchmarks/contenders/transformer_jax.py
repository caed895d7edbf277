"""The transformer's step as one compiled program in one JAX process."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import jax_transformer as model
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.workloads import token_batch


@partial(jax.jit, donate_argnums=(0, 1))
def step(params: Any, state: Any, ids: jax.Array, targets: jax.Array) -> tuple[Any, Any, jax.Array]:
    """The microbatches lie along the first axis."""

    @jax.value_and_grad
    def share(params: Any, x: jax.Array, target: jax.Array) -> jax.Array:
        h = model.blocks(params["blocks"], model.embed(params, x))
        return model.cross_entropy(model.head(params, h), target) / len(ids)

    def add(total: Any, pair: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, share(params, *pair)), None

    if len(ids) == 1:
        loss, grads = share(params, ids[0], targets[0])
    else:
        zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params))
        (loss, grads), _ = jax.lax.scan(add, zeros, (ids, targets))
    return *model.update(params, state, grads), loss


def run(settings: Settings) -> Result:
    params = jax.device_put(model.initial_params(settings))
    state = model.OPTIMIZER.init(params)
    shape = (1 if settings.whole_batch else settings.microbatches, -1, settings.tokens)
    ids, targets = (jax.device_put(a.reshape(shape)) for a in token_batch(settings))
    for _ in (log := TrainingLog(settings)):
        params, state, loss = step(params, state, ids, targets)
        log.record(float(loss))
    return log.result()


if __name__ == "__main__":
    main(run)
