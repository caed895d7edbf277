"""`init`, the optimizer, `params()` and gradients see the user's tree of whole leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.support import assert_close, assert_same_bits

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


def init(key):
    keys = jax.random.split(key, 7)
    w = jax.vmap(lambda key: 0.4 * jax.random.normal(key, (6, 6)))(keys[:5])
    blocks = {"w": w, "b": jax.random.uniform(keys[5], (5, 6))}
    return {"blocks": blocks, "tied": jax.random.normal(keys[6], (6, 6)), "unread": jnp.ones(2)}


def forward(params, x):
    def block(x, weights):
        return x + jnp.tanh(x @ weights["w"] + weights["b"]), None

    return jax.lax.scan(block, x @ params["tied"], params["blocks"])[0] @ params["tied"].T


def loss(y, targets):
    return ((y - targets) ** 2).mean()


def labels(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "w", params)


@pytest.mark.full
async def test_training_from_init_equals_one_process():
    groups = {True: optax.lamb(0.05), False: optax.sgd(0.05)}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.partition(groups, labels))
    options = {"launcher": pa.InProcess(), "seed": 7}
    async with pa.Pipeline([pa.Layer(forward, init=init)], stages=1, **options) as pipe:
        (params,) = await pipe.params()

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda params: loss(forward(params, X), X))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, grads

    model, state = pa.Model(forward, init=init), optimizer.init(params)
    async with pa.Trainer(model, loss, optimizer, stages=2, example=X, **options) as trainer:
        assert all("['blocks']['w']" in worker.leaves for worker in trainer.workers)
        assert_same_bits(await trainer.params(), params)
        for _ in range(2):
            params, state, grads = step(params, state)
            assert_close((await trainer.value_and_grad(X, X))[1], grads, rtol=1e-3, atol=1e-3)
            result = await trainer.step(X, X)
            assert result.grad_norm == pytest.approx(float(optax.tree.norm(grads)), rel=1e-4)
        assert_close(await trainer.params(), params, atol=1e-4)


async def test_an_optimizer_that_cannot_be_split_is_refused_by_the_users_names():
    optimizer = optax.flatten(optax.sgd(0.1))
    model = pa.Model(lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"], {"a": X.T @ X, "b": X.T @ X})
    with pytest.raises(
        ValueError, match=r"params\['a'\] \(stage 0\) and params\['b'\] \(stage 1\)"
    ):
        await pa.Trainer(
            model, loss, optimizer, stages=2, example=X, launcher=pa.InProcess()
        ).start()
