"""Steps that are not finite: the optimizer gets them, or they are skipped aloud."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests import oracle
from tests.support import assert_close, assert_same_bits

PARAMS = [oracle.dense_params(1)[0], {"a": np.ones(4, "f4"), "b": np.ones(4, "f4")}]
X, TARGETS = oracle.batch(8)


@jax.custom_vjp
def spoil(b, added):
    """The identity, but for adding to the gradient of `b`."""
    return b


spoil.defvjp(lambda b, added: (b, added), lambda added, g: (g + added, None))


def first(p, x):
    return oracle.dense(p, x[0]), x[1]


def second(p, x):
    return x[0] * p["a"] + spoil(p["b"], x[1][0])


def batch(added):
    """`added` goes into one entry of the gradient of the last leaf."""
    return (X, np.tile(np.float32([0, added, 0, 0]), (8, 1))), TARGETS


def trainer_of(optimizer, **options):
    layers = [pa.Layer(first, PARAMS[0]), pa.Layer(second, PARAMS[1])]
    options = {"stages": 2, "microbatches": 2, "launcher": pa.InProcess(), **options}
    return pa.Trainer(layers, oracle.squared_error, optimizer, **options)


@pytest.mark.parametrize(
    ("optimizer", "bad", "options"),
    [
        (optax.chain(optax.zero_nans(), optax.adam(0.1)), np.nan, {}),
        (optax.apply_if_finite(optax.adam(0.1), 2), np.inf, {}),
        (
            optax.chain(optax.clip(1.0), optax.sgd(0.1)),
            np.inf,
            {"replicas": 2, "shard_optimizer": True},
        ),
    ],
    ids=["zero_nans", "apply_if_finite", "clip"],
)
@pytest.mark.sample("apply_if_finite")
async def test_an_optimizer_that_handles_them_gets_gradients_that_are_not_finite(
    optimizer, bad, options, caplog
):
    params, state, update = PARAMS, optimizer.init(PARAMS), jax.jit(optimizer.update)
    async with trainer_of(optimizer, **options) as trainer:
        for added in (0, bad, bad, 0):
            data = batch(added)
            _, grads = oracle.value_and_grad([first, second], params, oracle.squared_error, *data)
            updates, state = update(grads, state, params)
            params = optax.apply_updates(params, updates)
            assert not (await trainer.step(*data)).skipped
            assert_close(await trainer.optimizer_state(), state)
        assert_close(await trainer.params(), params)
    assert "skipped" not in caplog.text


@pytest.mark.parametrize(
    ("optimizer", "bad", "options"),
    [
        (optax.chain(optax.zero_nans(), optax.adam(0.1)), np.inf, {}),
        # Only its state would be spoilt.
        (optax.MultiSteps(optax.sgd(0.1), 9), np.nan, {"replicas": 2, "shard_optimizer": True}),
    ],
    ids=["zero_nans", "MultiSteps"],
)
@pytest.mark.sample("zero_nans")
async def test_other_steps_are_skipped_with_a_warning_and_not_for_ever(
    optimizer, bad, options, caplog
):
    cause = r"the gradient of params[1]['b'] on stage 1 is not finite"
    async with trainer_of(optimizer, max_skipped=2, **options) as trainer:
        skips = [(await trainer.step(*batch(added))).skipped for added in (bad, bad, 0)]
        before = await trainer.params(), await trainer.optimizer_state()
        skips += [(await trainer.step(*batch(bad))).skipped for _ in range(2)]
        assert skips == [True, True, False, True, True]
        assert caplog.messages == [f"step {n} is skipped, because {cause}" for n in (1, 1, 2, 2)]
        with pytest.raises(FloatingPointError, match=r"\['b'\] on stage 1.*3 in a row"):
            await trainer.step(*batch(bad))
        assert_same_bits((await trainer.params(), await trainer.optimizer_state()), before)
        assert (await trainer.step(*batch(0))).step == 2


@pytest.mark.parametrize("options", [{}, {"max_skipped": None}])
def test_a_hundred_skipped_steps_are_allowed_by_default(options):
    layers = [pa.Layer(lambda p, x: jnp.log(p * x), np.float32(1))]
    options = {"microbatches": 1, "launcher": pa.InProcess(), **options}
    with pa.blocking.Trainer(layers, lambda y, _: y.mean(), optax.sgd(1), **options) as trainer:
        assert all(trainer.step(-np.ones(1), None).skipped for _ in range(100))
        if "max_skipped" in options:
            assert trainer.step(-np.ones(1), None).skipped
        else:
            with pytest.raises(FloatingPointError, match="the loss is nan"):
                trainer.step(-np.ones(1), None)
    with pytest.raises(ValueError, match="max_skipped"):
        trainer_of(optax.sgd(1), max_skipped=-1)
