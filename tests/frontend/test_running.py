"""A `Model` in a `Pipeline` or a `Trainer`, with each of the ways in which those can run."""

import asyncio
import os
import signal

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from tests import oracle
from tests.frontend.architectures import stack
from tests.frontend.composition import assert_close
from tests.oracle import batch, dense, dense_params, squared_error
from tests.support import assert_same_bits

HERE = pa.InProcess()
OPTIMIZER = optax.adam(0.01, eps=1e-3)
PARAMS = {"tied": dense_params(1, seed=3)[0], "blocks": stack(dense_params(4))}
ROWS, TARGETS = batch(8)
X = {"early": ROWS, "late": ROWS[::-1]}
FULL = pytest.mark.full


def network(params, x):
    """It has a tied layer, a scan, a long skip, and an input that only its end reads."""
    first = dense(params["tied"], x["early"])
    h, _ = jax.lax.scan(lambda h, p: (dense(p, h), None), first, params["blocks"])
    return dense(params["tied"], h + first * x["late"])


@jax.jit
def gradient(params):
    return jax.value_and_grad(lambda params: squared_error(network(params, X), TARGETS))(params)


def trainer_of(model, **options):
    options = {"launcher": HERE, "microbatches": 4, "example": X} | options
    return pa.Trainer(model, squared_error, OPTIMIZER, **options)


async def assert_trains(trainer, params=PARAMS):
    losses, norms, params = oracle.train(gradient, params, OPTIMIZER, 2)
    results = [await trainer.step(X, TARGETS) for _ in losses]
    assert_close([[r.loss for r in results], [r.grad_norm for r in results]], [losses, norms])
    assert_close(await trainer.params(), params)
    assert_close(await trainer(X), network(params, X))
    assert_close(await trainer.evaluate(X, TARGETS), gradient(params)[0])


@pytest.mark.parametrize(
    ("schedule", "stages", "replicas"),
    [
        ("zb-v", 2, 2),
        ("1f1b", 3, 1),
        pytest.param("gpipe", 4, 1, marks=FULL),
        pytest.param("1f1b", 1, 1, marks=FULL),
        pytest.param("1f1b", 2, 2, marks=FULL),
        pytest.param("zb-h1", 3, 1, marks=FULL),
        pytest.param("interleaved", 2, 1, marks=FULL),
        pytest.param("interleaved", 3, 1, marks=FULL),
        pytest.param("zb-v", 3, 1, marks=FULL),
    ],
)
@pytest.mark.full
async def test_schedules_and_replicas(schedule, stages, replicas):
    options = {"schedule": schedule, "stages": stages, "replicas": replicas}
    async with trainer_of(pa.Model(network, PARAMS), **options) as trainer:
        await assert_trains(trainer)


@pytest.mark.parametrize(
    "options",
    [{"devices": 2}, pytest.param({"shards": 2, "launcher": pa.Local()}, marks=FULL)],
    ids=["devices", "shards"],
)
@pytest.mark.full
async def test_sharded_weights_from_init(options):
    def init(key):
        return jax.tree.map(lambda a: a + jnp.zeros_like(a), PARAMS)

    def constrained(params, x):
        return jax.lax.with_sharding_constraint(network(params, x), P(None, "model"))

    specs = {"tied": P("model"), "blocks": {"w": P(None, None, "model"), "b": None}}
    model = pa.Model(constrained, init=init, specs=specs, remat=True)
    async with trainer_of(model, stages=2, **options) as trainer:
        await assert_trains(trainer)


@pytest.mark.full
async def test_init_dropout_and_frozen_leaves_are_those_of_one_layer():
    closed_over = dense_params(1, seed=5)[0]

    def init(key):
        return list(jax.random.normal(key, (3, 4, 4)))

    def fn(params, x, *, key, train):
        for w, key in zip(params, jax.random.split(key, 3), strict=True):  # noqa: B020
            x = jnp.tanh(x @ w) * (jax.random.bernoulli(key, 0.5, x.shape) if train else 0.5)
        return dense(closed_over, x + jax.random.normal(key, x.shape))

    async def results(model, stages):
        async with trainer_of(model, stages=stages, example=ROWS, seed=7) as trainer:
            losses = [(await trainer.step(ROWS, TARGETS)).loss for _ in range(2)]
            _, gradients = await trainer.value_and_grad(ROWS, TARGETS)
            y = await trainer(ROWS, key=jax.random.key(1))
            return losses, y, await trainer.params(), gradients

    options = {"init": init, "trainable": [True, False, True]}
    losses, y, (params,), (gradients,) = await results([pa.Layer(fn, **options)], 1)
    assert_close(await results(pa.Model(fn, **options), 3), (losses, y, params, gradients))


async def test_each_sequence_has_its_own_growing_cache():
    def fn(params, x, *, state):
        def layer(h, inputs):
            cache = jnp.concatenate([inputs[1], h])
            return dense(inputs[0], h + cache.mean(0) * state["count"]), cache

        y, caches = jax.lax.scan(layer, x, (params, state["caches"]))
        return y, {"caches": caches, "count": state["count"] + 1}

    def empty():
        return {"caches": jnp.zeros((4, 0, 4)), "count": 0}

    async def decode(rows):
        state = empty()
        async with pipe.sequence() as sequence:
            for x in (rows[:2], rows[2:3]):
                expected, state = fn(PARAMS["blocks"], x, state=state)
                assert_close(await sequence(x), expected)

    model = pa.Model(fn, PARAMS["blocks"], state=empty)
    async with pa.Pipeline(model, stages=2, example=ROWS[:2], launcher=HERE) as pipe:
        await asyncio.gather(decode(ROWS), decode(TARGETS))


@pytest.mark.full
async def test_a_lost_stage_is_replaced_and_training_goes_on_alike():
    model = pa.Model(network, PARAMS)
    async with trainer_of(model, stages=2, restarts=1, launcher=pa.Local()) as trainer:
        await trainer.step(X, TARGETS)
        before = await trainer.params()
        os.kill(trainer.workers[1].pid, signal.SIGKILL)
        assert_same_bits(await trainer.params(), before)
        await trainer.step(X, TARGETS)
        assert_close(await trainer.params(), oracle.train(gradient, PARAMS, OPTIMIZER, 2)[2])


async def test_workers_hold_what_explain_shows():
    params = dense_params(3)

    def fn(params, x):
        return dense(params[2], dense(params[1], dense(params[0], x)))

    for model in (pa.Model(fn, params), [pa.Layer(dense, p) for p in params]):
        expected = [[f"[{i}]['b']", f"[{i}]['w']"] for i in range(3)]
        assert [stage.leaves for stage in pa.explain(model, ROWS, 3).stages] == expected
        async with pa.Pipeline(model, stages=3, example=ROWS, launcher=HERE) as pipe:
            assert [worker.leaves for worker in pipe.workers] == expected
            assert_same_bits(await pipe.params(), params)


async def test_later_inputs_of_every_kind():
    def fn(params, x):
        h = x["rows"] * x["scale"]
        for p in params[:: x["order"]]:
            h = dense(p, h)
        return h.reshape(len(h), 2, 2), x["rows"], None, 1.5, "text"

    params, x = dense_params(3), {"rows": ROWS, "scale": 2.0, "order": 1, "unread": TARGETS}
    async with pa.Pipeline(pa.Model(fn, params), stages=3, example=x, launcher=HERE) as pipe:
        with pytest.raises(pa.StageError, match=r"(?s)the model on .*h = dense\(p, h\)"):
            await pipe(x | {"rows": ROWS.T})
        for change in ({}, {"scale": 0.5}, {"order": -1}, {"rows": ROWS[:3]}):
            *found, text = await pipe(x | change)
            assert_close(found, list(fn(params, x | change)[:-1]))
            assert text == "text"


async def test_a_callback_runs_once_for_each_microbatch():
    seen = []

    def fn(params, x):
        jax.debug.callback(lambda rows: seen.append(len(rows)), x["early"])
        return network(params, x)

    async with trainer_of(pa.Model(fn, PARAMS), stages=2, microbatches=3) as trainer:
        await trainer.step(X, TARGETS)
    assert seen == [3, 3, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 2, "example": None}, "needs example="),
        ({"stages": [1, 1]}, "stages as a count"),
        ({"stages": 7}, "at most 6 stages, not 7"),
        ({"stages": 4, "schedule": "zb-v"}, "at most 3 stages of 2 chunks each, not 4"),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(options, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(pa.Model(network, PARAMS), **options)
