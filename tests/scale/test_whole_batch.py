"""What needs all the rows at once, on shards, devices and replicas, and through a recovery."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from pipeactor.train.programs import buckets
from tests.oracle import dense, dense_params
from tests.support import assert_close, assert_same_bits

HERE, OPTIMIZER = pa.InProcess(), optax.sgd(0.1, momentum=0.9)
PARAMS, SPECS = dense_params(2), {"w": P(None, "model"), "b": P("model")}


def first(p, x, *, state):
    h = dense(p, x - x.mean(0) + state)
    return (h, jnp.var(h, axis=0)), 0.5 * state + h.mean(0)


def second(p, pair):
    return jax.lax.with_sharding_constraint(dense(p, pair[0]), P(None, "model")), pair[1]


def masked(y, mask):
    errors = (y[0] ** 2).sum(1)
    return (errors * mask).sum() / mask.sum(), {"rows": errors, "most": errors.max()}


def contrastive(y, mask):
    value = -(jax.nn.log_softmax(y[0] @ y[0].T).diagonal() * mask).mean()
    return value + y[1].sum(), {"variance": y[1]}


def one_process(loss, batches):
    def whole(params, state, x, mask):
        (h, variance), state = first(params[0], x, state=state)
        value, metrics = loss((dense(params[1], h), variance), mask)
        return value, (metrics, state)

    params, state, moments, results = PARAMS, np.zeros(4, "f4"), OPTIMIZER.init(PARAMS), []
    gradient = jax.jit(jax.value_and_grad(whole, has_aux=True))
    for batch in batches:
        (value, (metrics, state)), grads = gradient(params, state, *batch)
        updates, moments = OPTIMIZER.update(grads, moments)
        params = optax.apply_updates(params, updates)
        results.append((value, metrics))
    return results, params


def batch(rows, seed):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return x, np.float32(np.arange(rows) % 3 != 1)


def trainer(loss, **options):
    layers = [
        pa.Layer(first, PARAMS[0], state=np.zeros(4, np.float32), specs=SPECS),
        pa.Layer(second, PARAMS[1], specs=SPECS),
    ]
    return pa.Trainer(layers, loss, OPTIMIZER, stages=2, microbatches=2, has_aux=True, **options)


@pytest.mark.full
@pytest.mark.parametrize("loss", [pytest.param(masked, marks=pytest.mark.full), contrastive])
@pytest.mark.parametrize("on_device", [pytest.param("0", marks=pytest.mark.full), "1"])
async def test_replicas_of_two_devices(loss, on_device, monkeypatch):
    for name in ("PIPEACTOR_STAY_ON_DEVICE", "PIPEACTOR_DISPATCH_AHEAD"):
        monkeypatch.setenv(name, on_device)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    batches = [batch(7, 0), batch(7, 1), batch(7, 2)]
    expected, params = one_process(loss, batches)
    options = {"replicas": 2, "devices": 2, "shard_optimizer": on_device == "1", "launcher": HERE}
    async with trainer(loss, **options) as model:
        assert_close(await model.evaluate(*batches[0], aux=True), expected[0], 1e-4)
        results = [await model.step(*each) for each in batches]
        assert_close([(result.loss, result.aux) for result in results], expected, 1e-4)
        assert_close(await model.params(), params, 1e-4, 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("loss", [masked, contrastive])
async def test_shards_go_on_after_one_is_lost(loss):
    batches = [batch(6, seed) for seed in range(3)]
    expected, params = one_process(loss, batches)
    async with trainer(loss, shards=2, restarts=1) as model:
        results = [await model.step(*each) for each in batches[:2]]
        before = await model.params()
        os.kill(model.workers[3].pid, signal.SIGKILL)
        assert_same_bits(await model.params(), before)
        results.append(await model.step(*batches[2]))
        assert_close([(result.loss, result.aux) for result in results], expected, 1e-4)
        assert_close(await model.params(), params, 1e-4, 1e-5)
