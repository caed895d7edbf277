"""The keys that `evaluate` gives to the layers."""

import jax
import numpy as np
import optax
import pytest

import pipeactor as pa

X = np.zeros(4, np.float32)


def noisy(p, x, *, key):
    return x + p + jax.random.uniform(key, x.shape)


def trainer_of(stages):
    layers = [pa.Layer(noisy, np.float32(0))] * 2
    options = {"stages": stages, "microbatches": 2, "launcher": pa.InProcess()}
    return pa.blocking.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.0), **options)


@pytest.mark.full
def test_each_evaluation_draws_a_new_key_unless_it_is_given_one():
    key = jax.random.key(3)
    keys = [jax.random.fold_in(jax.random.fold_in(key, i), j) for i in (0, 1) for j in (0, 1)]
    pinned = sum(jax.random.uniform(each, (2,)).sum() for each in keys) / 4
    with trainer_of(2) as trainer, trainer_of(1) as other:
        trained = [other.step(X, None).loss for _ in range(2)]
        losses = [trainer.evaluate(X, None) for _ in range(25)]
        assert len({*losses, *trained}) == 27
        for loss in trained:
            assert trainer.evaluate(X, None, key=key) == pytest.approx(pinned)
            assert trainer.step(X, None).loss == pytest.approx(loss)
        assert other.evaluate(X, None, key=jax.random.PRNGKey(3)) == pytest.approx(pinned)
        with pytest.raises(TypeError, match="key must be one PRNG key"):
            trainer.evaluate(X, None, key=3)
