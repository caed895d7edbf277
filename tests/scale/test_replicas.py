import asyncio
import itertools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.compute.compiler import Tuning
from pipeactor.compute.placement import Placement
from tests.scale import network
from tests.support import assert_close, assert_same_bits, eventually

HERE = pa.InProcess()
DUALPIPE = pytest.param("dualpipe-v", marks=pytest.mark.full)


def squared_error(y, targets):
    return ((y - targets) ** 2).mean()


def scale(w, x):
    return w * x


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v", DUALPIPE])
@pytest.mark.sample("zb-v")
async def test_every_schedule_with_replicas_of_two_devices(schedule):
    options = {"replicas": 2, "devices": 2, "schedule": schedule, "launcher": HERE}
    reference = network.OneProcess()
    async with network.trainer(**options) as trainer:
        await network.step_both(trainer, reference, network.batch(3), network.batch(1))


async def test_unequal_and_empty_shares_are_weighted_by_the_loss():
    def masked(y, mask):
        return (y**2 * mask).sum(), mask.sum()

    def loss(y, mask):
        return masked(y, mask), {"mean": (y * mask).sum() / mask.sum()}

    layers = [pa.Layer(scale, np.float32(2.0))]
    options = {"replicas": 3, "microbatches": 1, "has_aux": True, "launcher": HERE}
    async with pa.Trainer(layers, loss, optax.sgd(0.1), **options) as trainer:
        w = 2.0
        for mask in ([1, 0, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1], [1, 1]):
            mask = np.float32(mask)
            x = np.arange(1, len(mask) + 1, dtype=np.float32) / 4
            result = await trainer.step(x, mask)
            kept = x[mask > 0]
            assert_close(result.loss, np.mean((w * kept) ** 2))
            assert_close(result.aux, {"mean": np.mean(w * kept)})
            w -= 0.1 * np.mean(2 * w * kept**2)
            assert_close(await trainer.params(), [w])
        assert (await trainer.step(x, 0 * mask)).skipped
        assert_close(await trainer.evaluate(x, mask), np.mean((w * x) ** 2))


async def test_gradients_too_large_to_ride_in_a_message_are_summed():
    w = np.random.default_rng(0).normal(size=(8, 20_001)).astype(np.float32)
    x, targets = np.random.default_rng(1).normal(size=(2, 5, 8)).astype(np.float32)
    layers = [pa.Layer(lambda w, x: (x @ w) @ w.T / 20_000, w)]
    expected = jax.value_and_grad(lambda w: squared_error((x @ w) @ w.T / 20_000, targets))(w)
    options = {"replicas": 3, "microbatches": 1, "launcher": HERE}
    async with pa.Trainer(layers, squared_error, optax.sgd(0.1), **options) as trainer:
        loss, (grad,) = await trainer.value_and_grad(x, targets)
    assert_close((loss, grad), expected, 1e-4, 1e-8)


async def test_dropout_depends_on_the_microbatch_and_not_on_the_replica():
    def dropout(w, x, *, key):
        return w * x * jax.random.bernoulli(key, 0.5, x.shape)

    async def gradient(**options):
        layers = [pa.Layer(dropout, np.ones(64, np.float32), specs=jax.P("model"))]
        async with pa.Trainer(layers, lambda y, _: y.sum(), optax.sgd(0.1), **options) as trainer:
            # Row i is 2**i, so the gradient spells out every row's mask.
            x = np.float32(2 ** np.arange(4))[:, None] * np.ones(64, np.float32)
            return (await trainer.value_and_grad(x, None))[1][0] * 4

    alone = await gradient(microbatches=4, launcher=HERE)
    assert len(set(alone.tolist())) > 8
    assert_same_bits(await gradient(microbatches=2, replicas=2, devices=2, launcher=HERE), alone)


@pytest.mark.parametrize(
    ("per_microbatch", "expected"),
    [
        (False, {"mean": 32 / 5 / 2, "rows": 5}),
        (True, {"mean": ((2 / 4 + 4 / 2) + (8 / 4 + 16 / 2)) / 2, "rows": 3}),
    ],
)
async def test_state_is_the_whole_batchs_or_else_averaged_or_the_first_replicas(
    per_microbatch, expected
):
    def track(w, x, *, state):
        if x is None:
            return state, state
        mean = 0.5 * state["mean"] + 0.5 * x.mean()
        return w * x, {"mean": mean, "rows": state["rows"] + len(x)}

    state = {"mean": np.float32(0), "rows": np.int32(0)}
    layers = [pa.Layer(track, np.float32(1), state=state)]
    options = {"replicas": 2, "devices": 2, "microbatches": 2, "launcher": HERE}
    options["per_microbatch"] = per_microbatch
    async with pa.Trainer(layers, squared_error, optax.sgd(0.01), **options) as trainer:
        x = np.float32([1, 3, 4, 8, 16])
        await trainer.step(x, x)
        for _ in range(2):
            assert_close(await trainer(None), expected)


async def test_a_failure_or_an_infinity_in_one_replica_changes_no_replica():
    def picky(_, x):
        if not isinstance(x, list) and (x < 0).any():
            raise ValueError("negative")
        return x

    layers = [pa.Layer(picky, jit=False), pa.Layer(network.showing(scale), np.float32(2))]
    options = {"stages": 2, "replicas": 2, "microbatches": 1, "launcher": HERE}
    async with pa.Trainer(layers, squared_error, optax.sgd(0.1), **options) as trainer:
        zeros = np.zeros(2, np.float32)
        with pytest.raises(pa.StageError, match=r"replica 1\) raised ValueError: negative"):
            await trainer.step(np.float32([1, -1]), zeros)
        assert (await trainer.step(np.float32([1, np.inf]), zeros)).skipped
        assert (await trainer.step(np.float32([1, 2]), zeros)).step == 1
        for _ in range(2):
            assert_close(await trainer([]), [2 - 0.1 * 2 * 2 * 2.5])


@pytest.mark.parametrize(
    "loss", [squared_error, lambda y, _: jnp.std(y[:, None] * y)], ids=["one pass", "two phases"]
)
async def test_a_replica_that_fails_in_its_passes_does_not_leave_the_other_waiting(loss):
    def refuse(x):
        if (x < 0).any():
            raise ValueError("negative")

    def picky(w, x):
        jax.debug.callback(refuse, x)
        return w * x

    layers, x = [pa.Layer(picky, np.float32(1))] * 2, np.float32([1, 2, 3, 4])
    options = {"stages": 2, "replicas": 2, "microbatches": 2, "launcher": HERE}
    async with pa.Trainer(layers, loss, optax.sgd(0.1), **options) as trainer:
        with pytest.raises(pa.StageError, match=r"(?s)replica 1\).*negative"):
            await trainer.step(np.float32([1, 2, 3, -4]), 2 * x)
        expected = jax.value_and_grad(lambda w: loss(w[1] * w[0] * x, 2 * x))([1.0, 1.0])
        assert_close(await trainer.value_and_grad(x, 2 * x), expected)


async def test_requests_go_to_the_least_loaded_replica():
    entered, release = threading.Event(), threading.Event()

    def who(_, hold):
        if hold:
            entered.set()
            release.wait(60)
        return threading.get_ident()

    async with pa.Pipeline([pa.Layer(who, jit=False)], replicas=3, launcher=HERE) as pipe:
        held = asyncio.create_task(pipe(True))
        await eventually(entered.is_set)
        others = {await pipe(False) for _ in range(6)}
        release.set()
        assert len(others) == 2
        assert await held not in others


async def test_a_sequence_stays_on_its_replica():
    def total(_, x, *, state):
        return state + x, state + x

    layers = [pa.Layer(total, state=lambda: jnp.zeros(()))] * 2

    async def run(pipe, x):
        async with pipe.sequence() as sequence:
            return [float(await sequence(np.float32(x))) for _ in range(3)]

    async with pa.Pipeline(layers, stages=2, replicas=2, launcher=HERE) as pipe:
        results = await asyncio.gather(*(run(pipe, x) for x in range(5)))
    assert results == [[x, 3 * x, 6 * x] for x in range(5)]


@pytest.mark.parametrize("devices", [1, 2])
async def test_replicas_whose_inits_round_otherwise_start_with_the_same_bits(devices):
    exact, made = np.random.default_rng(0).standard_normal(20_000, np.float32), []

    def init(key):  # as kernels that were tuned in each process would
        if np.asarray(jax.random.key_data(key)).size:  # this keeps it from being traced
            made.append(np.nextafter(exact, 9 if next(order) else -9))
        return made[-1]

    order = itertools.count()
    layers = [pa.Layer(network.showing(scale), init=init)]
    options = {"replicas": 2, "devices": devices, "microbatches": 1, "launcher": HERE}
    async with pa.Trainer(layers, squared_error, optax.sgd(0.1), **options) as trainer:
        assert not np.array_equal(*made)
        first, second = await asyncio.gather(trainer([]), trainer([]))  # one call to each replica
        assert [rank.calls for rank in await trainer.stats()] == [1, 1]
        assert_same_bits(first, second)
        assert_close(first, [exact])


def test_a_gpu_compiles_the_update_without_tuning_it(monkeypatch):
    placement, asked = Placement(jax.devices()[:1]), []
    begin = placement.compiler.begin

    def begin_on_the_cpu(traced, wishes):
        asked.append(wishes)
        traced.lower().compile(wishes)  # XLA knows these options
        return begin(traced, {})

    monkeypatch.setattr(placement.compiler, "begin", begin_on_the_cpu)
    monkeypatch.setattr(placement, "device", types.SimpleNamespace(platform="gpu"))
    placement.compile(lambda x: [x @ x], [np.eye(2, dtype="f4")], tuning=Tuning.REPRODUCIBLE)
    assert asked == [{"xla_gpu_autotune_level": 0, "xla_gpu_exclude_nondeterministic_ops": True}]


async def test_an_init_that_differs_between_replicas_is_refused():
    layers = [pa.Layer(scale, init=lambda _: np.random.default_rng().normal(size=3), name="noisy")]
    with pytest.raises(ValueError, match=r"noisy.*different parameters"):
        await pa.Pipeline(layers, replicas=2, launcher=HERE).start()
