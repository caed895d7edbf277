"""`optimizer_args` and `evaluate(aux=True)`, against plain JAX and Optax in one process."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests import oracle
from tests.support import Losable, assert_close, assert_same_bits

X, TARGETS = oracle.batch(8)
PARAMS = oracle.dense_params(2)
full = functools.partial(pytest.param, marks=pytest.mark.full)


def trainer_of(optimizer, params=PARAMS, loss=oracle.squared_error, **options):
    options = {"stages": 2, "microbatches": 1, "launcher": pa.InProcess(), **options}
    return pa.Trainer([pa.Layer(oracle.dense, p) for p in params], loss, optimizer, **options)


@jax.jit
@jax.value_and_grad
def loss_and_grads(params):
    return oracle.squared_error(oracle.dense(params[1], oracle.dense(params[0], X)), TARGETS)


def one_process(optimizer, all_args, *, loss_as_value=True):
    params, state, update = PARAMS, optimizer.init(PARAMS), jax.jit(optimizer.update)
    for args in all_args:
        loss, grads = loss_and_grads(params)
        args = {"value": loss, **args} if loss_as_value else args
        updates, state = update(grads, state, params, **args)
        params = optax.apply_updates(params, updates)
    return params, state


async def assert_follows(trainer, optimizer, all_args, **options):
    for args in all_args:
        await trainer.step(X, TARGETS, optimizer_args=args)
    found = await trainer.params(), await trainer.optimizer_state()
    expected = one_process(optimizer, all_args, **options)
    assert_close(found, expected, 1e-4, 1e-5)
    assert [x.dtype for x in jax.tree.leaves(found)] == [x.dtype for x in jax.tree.leaves(expected)]
    return found


@pytest.mark.parametrize(
    "options",
    [
        {},
        full({"replicas": 2, "shard_optimizer": True}),
        full({"devices": 2}),
        full({"shards": 2, "launcher": pa.Local()}),
    ],
    ids=str,
)
async def test_reduce_on_plateau_takes_a_given_value_or_else_the_loss(options):
    optimizer = optax.chain(optax.sgd(0.1, 0.5), optax.contrib.reduce_on_plateau(0.5, patience=1))
    all_args = [{}, {"value": 5}, {}, {"value": np.float32(4)}, {}]
    async with trainer_of(optimizer, **options) as trainer:
        _, (_, plateau) = await assert_follows(trainer, optimizer, all_args)
    assert plateau.scale == 0.25


@pytest.mark.parametrize(
    "optimizer",
    [full(optax.polyak_sgd()), full(optax.contrib.momo()), full(optax.contrib.momo_adam())],
)
async def test_optimizers_that_set_their_rate_from_the_loss(optimizer):
    async with trainer_of(optimizer) as trainer:
        await assert_follows(trainer, optimizer, [{}] * 3)


@pytest.mark.full
async def test_further_scalars_reach_the_slices_and_shares_of_a_model():
    def update(grads, state, params=None, *, boost=1.0, **_):
        return jax.tree.map(lambda g: g * boost, grads), state

    def model(stacked, x):
        return jax.lax.scan(lambda x, p: (oracle.dense(p, x), None), x, stacked)[0]

    def stack(params):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *params)

    boosted = optax.GradientTransformationExtraArgs(lambda _: (), update)
    optimizer = optax.chain(optax.sgd(0.1, 0.5), boosted, optax.contrib.reduce_on_plateau(0.5, 1))
    all_args = [{}, {"boost": 2.0, "value": 9.0}, {"boost": 3}, {}]
    options = {"stages": 2, "replicas": 2, "shard_optimizer": True, "launcher": pa.InProcess()}
    async with pa.Trainer(
        pa.Model(model, stack(PARAMS)), oracle.squared_error, optimizer, example=X, **options
    ) as trainer:
        for args in all_args:
            await trainer.step(X, TARGETS, optimizer_args=args)
        assert_close(await trainer.params(), stack(one_process(optimizer, all_args)[0]), 1e-4, 1e-5)


def controlled(traces):
    """It needs a float and an int, can take two more, and accepts no `value`."""

    def update(grads, seen, params=None, *, rate, tokens, frozen=False, boost=1):
        traces.append(None)
        scale = jnp.where(frozen, 0, -rate * boost)
        return jax.tree.map(lambda g: g * scale, grads), seen + tokens

    return optax.GradientTransformationExtraArgs(lambda _: jnp.zeros((), jnp.int32), update)


async def test_required_and_optional_scalars_are_traced_once_and_replayed_by_a_recovery():
    traces, tokens = [], 2**24 + 1  # which a float32 cannot count
    all_args = [{"rate": rate, "tokens": tokens} for rate in (0.1, 0.2)]
    all_args += [all_args[0] | {"frozen": n == 2, "boost": n} for n in (2, 3, 4)]
    options = {"restarts": 1, "launcher": (ranks := Losable())}
    async with trainer_of(controlled(traces), **options) as trainer:
        counts = [len(traces)]
        for args in all_args:
            await trainer.step(X, TARGETS, optimizer_args=args)
            counts.append(len(traces))
        assert list(np.diff(counts)) == [0, 0, 2, 0, 0]  # once on each stage
        before = await trainer.params()
        assert_close(before, one_process(controlled([]), all_args, loss_as_value=False)[0])

        usual = all_args[0]
        for args, message in [
            (None, r"needs rate and tokens; pass optimizer_args=\{'rate'"),
            (usual | {"rat": 0.1}, "unexpected keyword argument 'rat'"),
            (usual | {"tokens": 0.5}, "changes the type of state from int32 to float32"),
            (usual | {"tokens": 2**31}, r"\['tokens'\] is 2147483648, which does not fit int32"),
            (usual | {"rate": np.ones(2)}, r"\['rate'\] must be a real scalar"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                await trainer.step(X, TARGETS, optimizer_args=args)

        await ranks.lose(1)
        assert_same_bits(await trainer.params(), before)
        assert (await trainer.optimizer_state(), trainer.step_count) == (5 * tokens, 5)


async def test_a_scalar_that_the_optimizer_ignores_is_logged_once(caplog):
    optimizer = optax.sgd(0.1)
    async with trainer_of(optimizer) as trainer:
        await assert_follows(trainer, optimizer, [{}, {"valeu": 0.5}, {"valeu": 0.25}])
    assert caplog.messages == ["the optimizer ignores optimizer_args['valeu']"]


async def test_a_python_number_does_not_widen_the_state():
    def update(grads, total, params=None, **extra):
        total = jax.tree.map(lambda t, g: t * extra["decay"] + g, total, grads)
        return jax.tree.map(jnp.negative, total), total

    optimizer = optax.GradientTransformationExtraArgs(optax.tree.zeros_like, update)
    layers = [pa.Layer(lambda w, x: x * w, jnp.ones((), jnp.bfloat16))]
    options = {"microbatches": 1, "launcher": pa.InProcess()}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optimizer, **options) as trainer:
        for decay in (0.0, 0.5):
            await trainer.step(np.ones(2, np.float32), None, optimizer_args={"decay": decay})
        assert_same_bits(await trainer.optimizer_state(), [jnp.bfloat16(1.5)])


async def test_evaluate_gives_metrics_weighted_as_the_loss_is():
    def loss(y, targets):
        return oracle.squared_error(y, targets), {"close": (jnp.abs(y - targets) < 1).mean(0)}

    options = {"loss": loss, "has_aux": True, "microbatches": 3}
    async with trainer_of(optax.sgd(0.1), **options) as trainer:
        expected = loss(oracle.dense(PARAMS[1], oracle.dense(PARAMS[0], X)), TARGETS)
        assert_close(await trainer.evaluate(X, TARGETS, aux=True), expected)
        assert_close(await trainer.evaluate(X, TARGETS), expected[0])
        assert_same_bits(await trainer.params(), PARAMS)
    with pytest.raises(ValueError, match="has_aux=True"):
        await trainer_of(optax.sgd(0.1)).evaluate(X, TARGETS, aux=True)
