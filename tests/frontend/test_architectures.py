"""Whole models on real stages, against training in one process with plain JAX and Optax."""

import itertools
import random

import jax
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.frontend.architectures import ARCHITECTURES
from tests.frontend.composition import assert_close

ROWS, MICROBATCHES = 4, 2
GRID = list(itertools.product(ARCHITECTURES, (2, 3, 4)))
SAMPLE = random.Random(4).sample(GRID, 2)


def reference(model):
    """`(params, state, x, targets) -> (loss, gradient, state)`.

    Only a model with state, which has a batch norm, sees one microbatch after another.
    """

    def loss(params, state, x, targets):
        if state is None:
            return model.loss(model.fn(params, x), targets), None
        y, state = model.fn(params, x, state=state, train=True)
        return model.loss(y, targets), state

    one = jax.jit(jax.value_and_grad(loss, has_aux=True))

    def whole(params, state, *batch):
        results = []
        for rows in np.split(np.arange(ROWS), 1 if state is None else MICROBATCHES):
            (value, state), gradient = one(params, state, *jax.tree.map(lambda a: a[rows], batch))  # noqa: B023
            results.append((value, gradient))
        return *jax.tree.map(lambda *each: np.mean(each, axis=0), *results), state

    return whole


@pytest.mark.parametrize(
    ("name", "stages"),
    [pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.full) for case in GRID],
)
@pytest.mark.sample("U-Net-2")
async def test_loss_gradients_and_three_adamw_steps_at_two_lengths(name, stages):
    model, optimizer = ARCHITECTURES[name](), optax.adamw(1e-2, eps=1e-3)
    batches = [model.batch(ROWS, length) for length in (3, 5)]
    params, state, gradient_of = model.params, model.state, reference(model)
    moments, update = optimizer.init(params), jax.jit(optimizer.update)
    async with pa.Trainer(
        pa.Model(model.fn, params, state=state),
        model.loss,
        optimizer,
        stages=stages,
        microbatches=MICROBATCHES,
        per_microbatch=state is not None,
        example=batches[0][0],
        example_targets=batches[0][1],
        launcher=pa.InProcess(),
    ) as trainer:
        assert all(worker.leaves for worker in trainer.workers)
        for batch in [*batches, batches[0]]:
            loss, gradient, state = gradient_of(params, state, *batch)
            assert_close(await trainer.value_and_grad(*batch), (loss, gradient))
            assert_close((await trainer.step(*batch)).loss, loss)
            updates, moments = update(gradient, moments, params)
            params = jax.tree.map(np.add, params, jax.device_get(updates))
        assert_close(await trainer.params(), params)
        if state is not None:  # the running statistics show in inference
            x = batches[0][0]
            expected, _ = jax.jit(lambda: model.fn(params, x, state=state, train=False))()
            assert_close(await trainer(x), expected)
