import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from tests.scale import network
from tests.support import assert_close, script

WIDTH = 40_000


def split(w, x):
    return jnp.tanh(x * w)


def replicated(w, x):
    return jax.lax.with_sharding_constraint(jnp.tanh(x * w), P())


def loss(y, _):
    return (y**2).sum(-1).mean()


async def pulled(trainer):
    return np.array([stats.bytes_pulled for stats in await trainer.stats()])


@pytest.mark.full
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.full)])
async def test_two_shards_pull_an_activation_once_whatever_their_process_index(tmp_path, devices):
    """On a TPU slice, `jax.process_index()` is the host's place. Here stage 1 has them reversed."""

    def first(w, x):
        return split(w, x), replicated(w[::-1], x)

    def second(w, pair):
        return split(w, pair[0]) + pair[1]

    def model(w, x):
        return jnp.tanh(jnp.tanh(x * w[0]) * w[1]) + jnp.tanh(x * w[0][::-1])

    reverse = """
        import jax.distributed
        from pipeactor.stage.world import World

        def start(self, setup, topology, *more, start=World.start):
            initialize = jax.distributed.initialize

            def reordered(*args, process_id, **options):
                initialize(*args, process_id=process_id ^ topology.coords(self._rank)[0], **options)

            jax.distributed.initialize = reordered
            start(self, setup, topology, *more)
            open(f"{__file__}.{self._rank}-is-{jax.process_index()}", "w").close()

        World.start = start
    """
    script(tmp_path, reverse, "sitecustomize.py")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    w, x = np.random.default_rng(0).normal(size=(2, 2, WIDTH)).astype(np.float32)
    layers = [pa.Layer(fn, w[i], specs=P("model")) for i, fn in enumerate((first, second))]
    options = {"stages": 2, "shards": 2, "devices": devices, "microbatches": 1, "example": x}
    trainer = pa.Trainer(layers, loss, optax.sgd(0.1), launcher=pa.Local(env=env), **options)
    async with trainer:
        assert (tmp_path / "sitecustomize.py.2-is-1").exists()
        await trainer.step(x, None)
        w -= 0.1 * jax.grad(lambda w: loss(model(w, x), None))(w)
        assert list(await pulled(trainer)) == [x.nbytes] * 4  # half of each of two arrays
        assert_close(await trainer(x), model(w, x), 1e-4, 1e-5)
        assert list(await pulled(trainer)) == [x.nbytes] * 2 + [2 * x.nbytes] * 2
        await trainer.save(tmp_path / "saved")
    async with pa.Pipeline(layers, stages=1, launcher=pa.InProcess()) as pipe:
        await pipe.restore(tmp_path / "saved")
        assert_close(await pipe.params(), list(w), 1e-4, 1e-5)


async def test_a_stage_gets_the_layout_that_the_one_before_chose_and_compiles_it_ahead():
    seen, compiled = [], []

    def rows(w, x):
        return jax.lax.with_sharding_constraint(x * w, P("model"))

    def look(w, x):
        jax.debug.inspect_array_sharding(x, callback=lambda s: seen.append(s.shard_shape(x.shape)))
        return x + w

    def count(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    layers = [pa.Layer(fn, np.float32(2)) for fn in (rows, look)]
    layers.insert(2, pa.Layer(lambda _, x: x))
    options = {"stages": [1, 1, 1], "devices": 2, "microbatches": 1, "launcher": pa.InProcess()}
    async with pa.Trainer(layers, loss, optax.sgd(0.1), example=x, **options) as trainer:
        jax.monitoring.register_event_duration_secs_listener(count)
        try:
            result = await trainer.step(x, None)
        finally:
            jax.monitoring.unregister_event_duration_listener(count)
    assert_close(result.loss, loss(2 * x + 2, None))
    assert set(seen) == {(2, 6)}
    assert not compiled


@pytest.mark.full
@pytest.mark.parametrize("shard_optimizer", [False, True])
async def test_shards_and_replicas_on_the_accelerators_path(shard_optimizer, tmp_path):
    reference, launcher = network.OneProcess(), pa.Local(env={"PIPEACTOR_STAY_ON_DEVICE": "1"})
    options = {"shards": 2, "replicas": 2, "shard_optimizer": shard_optimizer}
    async with network.trainer(launcher=launcher, **options) as trainer:
        await network.step_both(trainer, reference, network.batch(1), batch := network.batch(8))
        assert_close(await trainer.value_and_grad(*batch), reference.value_and_grad(*batch), 1e-4)
        await trainer.save(tmp_path)
        await trainer.step(*batch)
        await trainer.restore(tmp_path)
        await network.step_both(trainer, reference, batch)


async def test_a_plain_layer_gets_a_split_activation_whole():
    w, x = np.random.default_rng(0).normal(size=(2, 1, 6)).astype(np.float32)
    layers = [
        pa.Layer(split, w[0], specs=P("model")),
        pa.Layer(lambda _, x: (len(x.devices()), x), jit=False),
    ]
    async with pa.Pipeline(layers, stages=2, devices=2, launcher=pa.InProcess()) as pipe:
        assert_close(await pipe(x), (1, np.tanh(x * w)))
