"""Code that does not pickle, or closes over the weights, stays in the caller and still works."""

import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import pipeactor as pa
from tests.oracle import batch, train
from tests.support import assert_close

WIDTH, DEPTH = 272, 4
X, TARGETS = batch(8, WIDTH)


class Net:
    """It owns its weights, as a model of most libraries does, and each method closes over them."""

    def __init__(self, pickles):
        draws = np.random.default_rng(0).standard_normal((DEPTH, WIDTH, WIDTH), np.float32)
        self.weights, self.scale, self.seen = list(draws / 16), 0.5, []
        self.lock = None if pickles else threading.Lock()

    def init(self, key):
        noise = jax.random.normal(key, (WIDTH,)) / 10
        return {"blocks": [jnp.asarray(w) for w in self.weights], "bias": noise}

    def state(self):
        return jnp.asarray(self.scale)

    def apply(self, params, x, *, state):
        clipped = jax.custom_vjp(lambda h: h)
        clipped.defvjp(lambda h: (h, None), lambda _, g: (jnp.clip(g, -1e-4, self.scale),))
        squashed = jax.custom_jvp(jnp.tanh)
        squashed.defjvp(lambda h, t: (squashed(*h), t[0] * self.scale))
        for w in params["blocks"]:
            x = clipped(squashed(x @ w))
        jax.debug.callback(lambda x: self.seen.append(os.getpid()), x)
        return x * state + params["bias"], state

    def loss(self, y, targets):
        return jnp.mean((y - targets) ** 2) * self.scale

    def optimizer(self):
        return optax.sgd(lambda _: self.scale, momentum=0.9)

    def shift(self, x):
        if len(x) == 3:
            raise KeyError("three rows")
        return x + self.scale, jnp.int32(os.getpid())


@pytest.mark.parametrize("pickles", [True, pytest.param(False, marks=pytest.mark.full)])
async def test_init_state_rules_callback_loss_and_optimizer(pickles, sent):
    net = Net(pickles)
    model = pa.Model(net.apply, init=net.init, state=net.state)
    async with pa.Pipeline(model, stages=1, example=X, launcher=pa.InProcess()) as plain:
        params = await plain.params()  # there, init is called as it is

    def gradient(params, rows=8):
        def loss(params):
            return net.loss(net.apply(params, X[:rows], state=0.5)[0], TARGETS[:rows])

        return jax.value_and_grad(loss)(params)

    losses, _, trained = train(gradient, params, net.optimizer(), 2)
    later = gradient(trained, 6)
    jax.effects_barrier()
    sent.clear(), net.seen.clear()
    async with pa.Trainer(model, net.loss, net.optimizer(), stages=2, example=X) as trainer:
        assert_close([(await trainer.step(X, TARGETS)).loss for _ in range(2)], losses)
        assert_close(await trainer.params(), trained)
        assert sum(sent) < 1.25 * sum(w.nbytes for w in net.weights)
        assert_close(await trainer.value_and_grad(X[:6], TARGETS[:6]), later)


@pytest.mark.full
async def test_a_callback_that_stays_gives_its_results_and_its_errors():
    net = Net(pickles=False)

    def fn(params, x):
        types = jax.typeof(x), jax.ShapeDtypeStruct((), np.int32)
        x, first = jax.pure_callback(net.shift, types, x @ params[0])
        x, second = io_callback(net.shift, types, x @ params[1], ordered=True)
        return x, [first, second]

    params = net.weights[:2]
    async with pa.Pipeline(pa.Model(fn, params), stages=2, example=X) as pipe:
        with pytest.raises(pa.StageError, match="three rows"):
            await pipe(X[:3])
        y, pids = await pipe(X)
    assert_close(y, (X @ params[0] + 0.5) @ params[1] + 0.5, atol=1e-5)
    assert pids == [os.getpid()] * 2


@pytest.mark.full
async def test_a_loss_that_stays_is_the_one_of_the_start_and_is_blamed_for_its_errors():
    net, factor = Net(pickles=True), 2.0

    def loss(y, targets):
        if len(y) == 3:
            raise KeyError("three rows")
        return net.loss(y, targets) * factor

    def fn(params, x):
        return x @ params[0] @ params[1]

    expected, params = loss(fn(net.weights, X[:5]), TARGETS[:5]), net.weights[:2]
    async with pa.Trainer(pa.Model(fn, params), loss, optax.sgd(0), stages=2, example=X) as trainer:
        factor = 3.0
        with pytest.raises(pa.StageError, match=r"loss on .* raised KeyError: 'three rows'"):
            await trainer.step(X[:3], TARGETS[:3])
        assert_close((await trainer.step(X[:5], TARGETS[:5])).loss, expected)


@pytest.mark.full
async def test_an_init_that_stays_may_name_the_axes_of_the_mesh(sent):
    net, spec = Net(pickles=True), jax.P(None, "model")

    def init(key):
        return [jax.lax.with_sharding_constraint(jnp.asarray(w) * 2, spec) for w in net.weights]

    def fn(params, x):
        return jnp.linalg.multi_dot([x, *params])

    options = {"stages": 2, "example": X, "mesh": {"model": 2}}
    async with pa.Pipeline(pa.Model(fn, init=init), **options) as pipe:
        assert_close(await pipe(X), 16 * fn(net.weights, X), atol=1e-3)
    assert sum(sent) < 1.25 * sum(w.nbytes for w in net.weights)
