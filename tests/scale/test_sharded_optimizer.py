import functools
import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.train.stage.gradient_sum import ReplicaSliceExchange
from tests import oracle
from tests.scale import network
from tests.support import Losable, assert_close, assert_same_bits, eventually

HERE = pa.InProcess()
SHARDED = {"shard_optimizer": True, "microbatches": 1, "launcher": HERE}
ADAFACTOR = optax.adafactor(0.02, min_dim_size_to_factor=2, momentum=0.5)
full = functools.partial(pytest.param, marks=pytest.mark.full)


def mixed(p, x):
    return jnp.tanh(x @ p["up"]) @ p["down"] * p["gain"] + p["three"]


def mixed_params():
    shapes = {"up": (3, 40), "down": (40, 3), "gain": (), "three": (3,)}
    random = np.random.default_rng(0)
    return {name: np.float32(random.normal(size=shape) * 0.5) for name, shape in shapes.items()}


def expected(functions, params, optimizer, x, targets, steps):
    def gradient(params):
        return oracle.value_and_grad(functions, params, oracle.squared_error, x, targets)

    return oracle.train(gradient, params, optimizer, steps)


@pytest.mark.full
@pytest.mark.parametrize(
    "optimizer",
    [
        ADAFACTOR,
        full(optax.lamb(0.02)),  # the leaf of three values has it by default
        optax.contrib.muon(0.02),
        full(optax.lars(0.02)),
        full(optax.novograd(0.02)),
        full(optax.contrib.prodigy()),
        full(optax.MultiSteps(optax.adam(0.02), 2)),
        full(optax.apply_if_finite(optax.adamw(0.02), 2)),
        full(optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.02, 0, 5))),
        full(optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.sgd(0.1, 0.9))),
    ],
)
@pytest.mark.parametrize("replicas", [2, full(4)])
async def test_optimizers_that_read_whole_leaves(optimizer, replicas):
    params, (x, targets) = mixed_params(), oracle.batch(8, 3)
    losses, norms, after = expected([mixed], [params], optimizer, x, targets, 3)
    layers = [pa.Layer(mixed, params)]
    async with pa.Trainer(
        layers, oracle.squared_error, optimizer, replicas=replicas, **SHARDED
    ) as trainer:
        results = [await trainer.step(x, targets) for _ in range(3)]
        assert_close([[r.loss for r in results], [r.grad_norm for r in results]], [losses, norms])
        assert_close(await trainer.params(), after, 1e-4, 1e-5)


@pytest.mark.full
async def test_a_leaf_of_three_values_over_four_replicas(tmp_path):
    w, (x, targets), optimizer = np.float32([1, -2, 3]), oracle.batch(3, 3), optax.lamb(0.1)
    _, _, after = expected([jnp.multiply], [w], optimizer, x, targets, 3)
    layers = [pa.Layer(lambda w, x: w * x, w)]
    async with pa.Trainer(
        layers, oracle.squared_error, optimizer, replicas=4, **SHARDED
    ) as trainer:
        await trainer.step(x, targets)
        await trainer.save(tmp_path)
        await trainer.step(x, 0 * targets)
        await trainer.restore(tmp_path)
        for _ in range(2):
            await trainer.step(x, targets)
        assert_close(await trainer.params(), after)


@pytest.mark.full
async def test_ties_a_mesh_and_checkpoints_that_move_between_layouts(tmp_path):
    reference, batch = network.OneProcess(), network.batch(4)
    async with network.trainer(replicas=2, devices=2, **SHARDED) as trainer:
        await network.step_both(trainer, reference, batch, batch)
        assert_close(await trainer.value_and_grad(*batch), reference.value_and_grad(*batch), 1e-4)
        await trainer.save(tmp_path)
        async with network.trainer(stages=1, microbatches=1, launcher=HERE) as plain:
            await plain.restore(tmp_path)
            await network.step_both(plain, reference, batch)
            await plain.save(tmp_path)
        await trainer.restore(tmp_path)
        await network.step_both(trainer, reference, batch)


@pytest.mark.full
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.05),
        *map(full, (ADAFACTOR, optax.sm3(0.05), optax.lamb(0.05), optax.contrib.muon(0.02))),
    ],
)
async def test_a_scanned_model_restores_with_and_without_sharding(optimizer, tmp_path):
    def forward(w, x):
        return jax.lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0]

    w, (x, targets) = np.stack([p["w"] for p in oracle.dense_params(2)]), oracle.batch(4)
    model = functools.partial(
        pa.Trainer, pa.Model(forward, w), oracle.squared_error, optimizer, example=x
    )
    async with (
        model(stages=2, replicas=2, **SHARDED) as sharded,
        model(stages=1, microbatches=1, launcher=HERE) as plain,
    ):
        for one, other in ((sharded, plain), (plain, sharded)):
            await one.step(x, targets)
            await one.save(tmp_path)
            await other.restore(tmp_path)
        await sharded.step(x, targets)
        (after,) = expected([forward], [w], optimizer, x, targets, 3)[2]
        assert_close(await sharded.params(), after, 1e-4, 1e-5)


async def test_losing_a_replica_while_the_weights_are_exchanged_changes_no_bit(
    tmp_path, monkeypatch
):
    def stall(self, team, *args):
        if team.comm.rank == 1:
            monkeypatch.undo()
            stalled.set()
            team.comm.take(0, team.scope, "nothing")  # until the generation is over
        all_gather(self, team, *args)

    all_gather, stalled, launcher = ReplicaSliceExchange.all_gather, threading.Event(), Losable()
    one, two = (pa.Shared(name, np.float32([1, 2, 3])) for name in ("one", "two"))
    layers = [pa.Layer(lambda w, x: x * w[0] + w[1], [one, two])] * 2
    options, batch = {"stages": 2, "replicas": 2, "restarts": 1}, oracle.batch(2, 3)
    options |= SHARDED | {"launcher": launcher}
    async with pa.Trainer(layers, oracle.squared_error, optax.sgd(0.01, 0.9), **options) as trainer:
        await trainer.step(*batch)
        await trainer.save(tmp_path)
        await trainer.step(*batch)
        undisturbed = await trainer.params()
        await trainer.restore(tmp_path)
        monkeypatch.setattr(ReplicaSliceExchange, "all_gather", stall)
        await trainer.step(*batch)
        await eventually(stalled.is_set)
        await launcher.lose(1)
        assert_same_bits(await trainer.params(), undisturbed)


@pytest.mark.full
async def test_an_optimizer_that_joins_leaves_stays_whole_and_says_so(caplog):
    params, (x, targets), optimizer = (
        mixed_params(),
        oracle.batch(8, 3),
        optax.flatten(optax.adam(0.1)),
    )
    layers = [pa.Layer(mixed, params)]
    async with pa.Trainer(
        layers, oracle.squared_error, optimizer, replicas=2, **SHARDED
    ) as trainer:
        await trainer.step(x, targets)
        assert_close(
            await trainer.params(), expected([mixed], [params], optimizer, x, targets, 1)[2]
        )
    (record,) = [r for r in caplog.records if r.levelno == logging.WARNING]
    assert "shard_optimizer has no effect" in record.message
