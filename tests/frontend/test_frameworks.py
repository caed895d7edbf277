"""Linen, Equinox and Keras models as they are, against the same function in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.oracle import batch
from tests.support import assert_close

IDS = np.random.default_rng(0).integers(0, 11, (4, 6))
OPTIMIZER = optax.adamw(0.01, eps=1e-4)  # so that rounding cannot turn a zero gradient into a step


def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


async def check(fn, params, state=None, *, stages, launcher=None):
    """Three steps of two microbatches, and a call with another length. It returns the workers.

    A model with state has a batch norm, so it sees the microbatches in turn.
    """
    arrays = jax.tree.map(lambda leaf: leaf if hasattr(leaf, "shape") else None, params)

    def whole(arrays):
        return jax.tree.map(lambda p, a: p if a is None else a, params, arrays)

    def call(arrays, state, x, train):
        if state is None:
            return fn(whole(arrays), x, train=train), None
        return fn(whole(arrays), x, state=state, train=train)

    @jax.jit
    def step(arrays, state, moments):
        def total(arrays):
            first, between = call(arrays, state, IDS[:2], True)
            second, after = call(arrays, between, IDS[2:], True)
            return loss(jnp.concatenate([first, second]), IDS[:, ::-1]), after

        (value, state), grads = jax.value_and_grad(total, has_aux=True)(arrays)
        updates, moments = OPTIMIZER.update(grads, moments, arrays)
        return value, grads, optax.apply_updates(arrays, updates), state, moments

    options = {"microbatches": 2, "example": IDS, "launcher": launcher or pa.InProcess()}
    options["per_microbatch"] = state is not None
    model = pa.Model(fn, params, state=state)
    async with pa.Trainer(model, loss, OPTIMIZER, stages=stages, **options) as trainer:
        moments = OPTIMIZER.init(arrays)
        _, first_grads = await trainer.value_and_grad(IDS, IDS[:, ::-1])
        for index in range(3):
            value, grads, arrays, state, moments = step(arrays, state, moments)
            assert_close((await trainer.step(IDS, IDS[:, ::-1])).loss, value, rtol=1e-4)
            if index == 0:
                assert_close(first_grads, grads, rtol=1e-3, atol=1e-5)
        expected, _ = jax.jit(call, static_argnums=3)(arrays, state, IDS[:, :3], False)
        assert_close(await trainer(IDS[:, :3]), expected, rtol=1e-3, atol=1e-4)
        return trainer.workers


@pytest.mark.full
async def test_linen_with_scan_remat_and_batch_statistics():
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        train: bool

        @nn.compact
        def __call__(self, h, _):
            normed = nn.BatchNorm(use_running_average=not self.train, momentum=0.5)(h)
            return h + nn.Dense(8)(nn.gelu(nn.Dense(32)(normed))), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids, train):
            embed = nn.Embed(11, 8)
            axes = {"params": 0, "batch_stats": 0}
            blocks = nn.scan(
                nn.remat(Block), variable_axes=axes, split_rngs={"params": True}, length=5
            )
            return embed.attend(blocks(train, name="blocks")(embed(ids), None)[0])

    def fn(params, ids, *, state, train):
        return Net().apply({"params": params, **state}, ids, train, mutable=["batch_stats"])

    state = jax.jit(lambda key: Net().init(key, IDS, False))(jax.random.key(0))
    workers = await check(fn, state.pop("params"), state, stages=3)
    assert all("['blocks']['Dense_0']['kernel']" in worker.leaves for worker in workers)


@pytest.mark.full  # by default, the example that fine-tunes an encoder stands for Equinox
async def test_equinox():
    eqx = pytest.importorskip("equinox")

    class Net(eqx.Module):
        embed: eqx.nn.Embedding
        attention: eqx.nn.MultiheadAttention
        mlp: eqx.nn.MLP

        def __call__(self, ids):
            h = jax.vmap(self.embed)(ids)
            h += self.attention(h, h, h, mask=jnp.tri(len(ids), dtype=bool))
            return jax.vmap(self.mlp)(h)

    a, b, c = jax.random.split(jax.random.key(0), 3)
    net = Net(
        eqx.nn.Embedding(11, 8, key=a),
        eqx.nn.MultiheadAttention(2, 8, key=b),
        eqx.nn.MLP(8, 11, 16, 1, key=c),
    )
    workers = await check(lambda net, ids, *, train: jax.vmap(net)(ids), net, stages=2)
    assert ".embed.weight" in workers[0].leaves
    assert ".mlp.layers[1].weight" in workers[1].leaves


@pytest.mark.full
@pytest.mark.parametrize("launcher", [pa.InProcess, pytest.param(pa.Local, marks=pytest.mark.full)])
async def test_keras_through_stateless_call(launcher, monkeypatch, tmp_path):
    """Also in real processes, since Keras pickles a model in a way of its own."""
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    net = keras.Sequential(
        [
            keras.Input([None], dtype="int32"),
            keras.layers.Embedding(11, 8),
            keras.layers.Dense(16, activation="gelu"),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(11),
        ]
    )

    def fn(params, ids, *, state, train):
        return net.stateless_call(params, state, ids, training=train)

    params = [variable.value for variable in net.trainable_variables]
    state = [variable.value for variable in net.non_trainable_variables]
    workers = await check(fn, params, state, stages=2, launcher=launcher())
    assert all(worker.leaves for worker in workers)


@pytest.mark.full
async def test_a_stage_gets_only_its_part_of_a_keras_model_that_the_loss_refers_to(
    monkeypatch, tmp_path, sent
):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    layers = [keras.layers.Dense(272, activation="tanh") for _ in range(4)]
    net = keras.Sequential([keras.Input([272]), *layers])
    net.compile(loss="huber")
    layers[0].activation = jnp.sin  # which no copy that Keras makes would have
    params = [variable.value for variable in net.trainable_variables]

    def fn(params, x):
        return net.stateless_call(params, [], x)[0]

    def own_loss(y, targets):
        return net.compute_loss(y=targets, y_pred=y)

    x, targets = batch(8, 272)
    async with pa.Trainer(pa.Model(fn, params), own_loss, OPTIMIZER, stages=4, example=x) as run:
        assert max(sent) < 0.3 * sum(param.nbytes for param in params)
        for rows in (8, 4):
            expected = jax.value_and_grad(lambda p, x, y: own_loss(fn(p, x), y))
            found = await run.value_and_grad(x[:rows], targets[:rows])
            assert_close(found, expected(params, x[:rows], targets[:rows]), atol=1e-6)
        assert sum(sent) < 1.2 * sum(param.nbytes for param in params)
