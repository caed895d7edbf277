"""Every schedule computes what one process computes."""

import functools
import itertools
import random

import jax
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests import oracle
from tests.oracle import dense, squared_error
from tests.support import assert_close

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zb-h1", "zb-h2", "zb-v", "dualpipe-v", "v-half")
OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "adamw": optax.chain(optax.clip_by_global_norm(0.05), optax.adamw(0.01)),
}
PARAMS, BATCH = oracle.dense_params(8), oracle.batch(37)


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        grid = list(itertools.product(SCHEDULES, (1, 2, 3, 4), (1, 2, 3, 7, 16), OPTIMIZERS))
        if not metafunc.config.getoption("--full"):
            random.Random(0).shuffle(grid)
            grid = grid[:1] + [(schedule, 3, 2, "sgd") for schedule in SCHEDULES[::3]]
        metafunc.parametrize("case", sorted(set(grid)), ids=lambda c: "-".join(map(str, c)))


@functools.cache
def expected(optimizer):
    def gradient(params):
        return oracle.value_and_grad([dense] * 8, params, squared_error, *BATCH)

    return gradient(PARAMS)[1], *oracle.train(gradient, PARAMS, OPTIMIZERS[optimizer], 3)


async def check(schedule, stages, microbatches, optimizer, launcher):
    grads, losses, norms, params = expected(optimizer)
    async with pa.Trainer(
        [pa.Layer(dense, p) for p in PARAMS],
        squared_error,
        OPTIMIZERS[optimizer],
        schedule=schedule,
        stages=stages,
        microbatches=microbatches,
        launcher=launcher,
    ) as trainer:
        assert_close(await trainer.value_and_grad(*BATCH), (losses[0], grads))
        results = [await trainer.step(*BATCH) for _ in range(3)]
        assert_close(
            [(r.loss, r.grad_norm) for r in results], list(zip(losses, norms, strict=True))
        )
        assert [(r.step, r.skipped, r.aux) for r in results] == [
            (n, False, None) for n in (1, 2, 3)
        ]
        assert_close(await trainer.params(), params, atol=1e-5)
        y = functools.reduce(lambda x, p: dense(p, x), params, BATCH[0])
        assert_close(await trainer(BATCH[0]), y, atol=1e-5)


async def test_the_grid_in_process(case):
    await check(*case, pa.InProcess())


@pytest.mark.parametrize(
    "schedule",
    [
        "1f1b",
        pytest.param("zb-v", marks=pytest.mark.quick),
        # A process only interprets its plan, and those two have every kind of instruction.
        *(pytest.param(s, marks=pytest.mark.full) for s in SCHEDULES if s not in ("1f1b", "zb-v")),
    ],
)
@pytest.mark.sample("zb-v")
async def test_each_schedule_on_real_processes(schedule):
    await check(schedule, 2, 7, "adamw", pa.Local())


def embed(p, tokens):
    return p["table"][tokens]


def unembed(p, x):
    return x @ p["table"].T


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@pytest.mark.full
@pytest.mark.parametrize(
    ("stages", "counts", "stack"),
    [(3, (1, 2, 7), 1), pytest.param(2, (2, 6, 10), 2, marks=pytest.mark.full)],
)
async def test_a_tied_embedding_under_dualpipe_v(stages, counts, stack):
    """Stage 0 holds both places, and adds whole and split passes into one gradient."""
    random = np.random.default_rng(2)
    table = random.normal(size=(5, 4)).astype(np.float32)
    middle, tied = PARAMS[: 2 * stages - 2], {"table": pa.Shared("table", table)}
    layers = [pa.Layer(embed, tied), *(pa.Layer(dense, p) for p in middle), pa.Layer(unembed, tied)]

    @jax.jit
    @jax.value_and_grad
    def reference(params, tokens, labels):
        ends, middle = params
        x = functools.reduce(lambda x, p: dense(p, x), middle, embed(ends, tokens))
        return cross_entropy(unembed(ends, x), labels)

    options = {"stages": stages, "stack": stack, "launcher": pa.InProcess()}
    params = {"table": table}, middle
    async with pa.Trainer(
        layers, cross_entropy, optax.sgd(0.5), schedule="dualpipe-v", **options
    ) as trainer:
        for count in counts:
            batch = random.integers(5, size=(2, count, 3), dtype=np.int32)
            loss, grads = reference(params, *batch.reshape(2, -1))
            result = await trainer.step(*(pa.Microbatches(list(part)) for part in batch))
            params = jax.tree.map(lambda p, g: np.asarray(p) - 0.5 * np.asarray(g), params, grads)
            assert_close(result.loss, loss)
            assert_close(await trainer.params(), [params[0], *params[1], params[0]], atol=1e-5)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
@pytest.mark.sample("zb-v")
async def test_nothing_compiles_after_the_first_step(schedule):
    def noisy(p, x, *, key, state):
        return dense(p, x) + 0.01 * jax.random.normal(key, x.shape), state + x.mean()

    layers = [
        pa.Layer(noisy, {**p, "b": pa.Shared("b", p["b"])}, state=np.float32(0)) for p in PARAMS[:4]
    ]
    events = []

    def listener(event, *_, **__):
        if "compile" in event:
            events.append(event)

    options = {"stages": 2, "microbatches": 1, "schedule": schedule, "launcher": pa.InProcess()}
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        async with pa.Trainer(layers, squared_error, OPTIMIZERS["adamw"], **options) as trainer:
            await trainer.step(*BATCH)
            await trainer.params()
            first = len(events)
            for seed in range(3):
                await trainer.step(*oracle.batch(37, seed=seed))
            await trainer.params()
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert first > 0
    assert events[first:] == []


@pytest.mark.full
@pytest.mark.parametrize("frozen_first", [False, True])
async def test_under_1f1b_memory_does_not_grow_with_the_microbatches(frozen_first):
    def peak(pid):
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    wide = np.full((1, 1 << 20), 0.1, np.float32)  # 4 MiB of activations for 4 bytes of input
    layers = [
        pa.Layer(lambda w, x: (x @ w) ** 2, wide, trainable=not frozen_first),
        pa.Layer(lambda w, x: (((x * w) ** 2) ** 2).mean(1, keepdims=True), wide),
    ]
    options = {"stages": 2, "schedule": "1f1b", "stack": 1}
    async with pa.Trainer(layers, squared_error, optax.sgd(0.1), **options) as trainer:
        peaks = []
        for count in (8, 8, 8, 80):
            pieces = pa.Microbatches([np.ones((1, 1), np.float32)] * count)
            await trainer.step(pieces, pieces)
            peaks.append([peak(worker.pid) for worker in trainer.workers])
    # Holding on to the 72 further microbatches would take 288 MiB at the least.
    assert (np.subtract(peaks[-1], peaks[-2]) < 48 << 20).all(), peaks
