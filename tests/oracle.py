"""Training in one process with plain JAX and Optax, for tests to compare against."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def dense(p, x):
    return jnp.tanh(x @ p["w"] + p["b"])


def dense_params(count, width=4, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "w": random.normal(size=(width, width)).astype(np.float32) * 0.7,
            "b": random.normal(size=width).astype(np.float32) * 0.1,
        }
        for _ in range(count)
    ]


def batch(rows, width=4, seed=1):
    return tuple(np.random.default_rng(seed).normal(size=(2, rows, width)).astype(np.float32))


def squared_error(y, targets):
    return jnp.mean((y - targets) ** 2)


def value_and_grad(functions, params, loss, x, targets):
    def whole(params):
        y = x
        for fn, p in zip(functions, params, strict=True):
            y = fn(p, y)
        return loss(y, targets)

    return jax.jit(jax.value_and_grad(whole))(params)


def train(gradient, params, optimizer, steps):
    """The losses, the gradient norms, and the parameters afterwards."""
    state, losses, norms = optimizer.init(params), [], []
    update = jax.jit(optimizer.update)
    for _ in range(steps):
        loss, grads = gradient(params)
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        losses.append(float(loss))
        norms.append(float(np.sqrt(sum(np.sum(np.abs(g) ** 2) for g in jax.tree.leaves(grads)))))
    return losses, norms, params
