import contextlib
import itertools
import os
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from tests.support import assert_close

WIDTH = 32
X = np.random.default_rng(0).normal(size=(8, WIDTH)).astype(np.float32)
HERE = pa.InProcess()


def weight(seed=0, shape=(WIDTH, WIDTH)):
    return np.random.default_rng(seed).normal(0, 0.2, shape).astype(np.float32)


def dense(w, x):
    return jnp.tanh(x @ w)


def repeated(times):
    def fn(w, x):
        for _ in range(times):
            x = dense(w, x)
        return x

    return fn


def scanned(times, fn=dense):
    return lambda w, x: jax.lax.scan(lambda x, _: (fn(w, x), None), x, length=times)[0]


def squared_error(y, targets):
    return jnp.mean((y - targets) ** 2)


def counts(pipe):
    return [len(worker.layers) for worker in pipe.workers]


def brute_force(costs, stages):
    cuts = [
        (0, *inner, len(costs))
        for inner in itertools.combinations(range(1, len(costs)), stages - 1)
    ]
    return min(max(sum(costs[a:b]) for a, b in itertools.pairwise(cut)) for cut in cuts)


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, seconds, **detail):
        if event.endswith("backend_compile_duration"):
            seen.append(detail)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("heavy", "place", "stages"),
    [
        pytest.param(repeated(10), 0, 2, marks=pytest.mark.quick),
        (scanned(10), 5, 3),
        (scanned(2, scanned(5)), 7, 2),
    ],
)
async def test_a_costly_layer_is_cut_as_brute_force_would(heavy, place, stages):
    fns = [heavy if i == place else dense for i in range(8)]
    layers = [pa.Layer(fn, weight(i)) for i, fn in enumerate(fns)]
    async with pa.Pipeline(layers, stages=stages, launcher=HERE, example=X) as pipe:
        with compilations() as compiled:
            y = await pipe(X)
    costs = [10 if i == place else 1 for i in range(8)]
    slowest = max(sum(costs[i] for i in worker.layers) for worker in pipe.workers)
    assert slowest == brute_force(costs, stages)
    assert not compiled
    expected = X
    for i, fn in enumerate(fns):
        expected = fn(weight(i), expected)
    assert_close(y, expected, atol=1e-5)


async def test_plain_layers_run_on_the_example_and_are_timed_and_jitted_ones_do_not_run():
    texts, ran = [], []

    def tokenize(params, text):
        texts.append(text)
        time.sleep(0.01)
        return {"ids": np.frombuffer(text.encode(), np.uint8).astype(np.int64), "scale": 2.0}

    def embed(table, x, *, key):
        jax.debug.callback(lambda: ran.append(True))
        return {"h": table[x["ids"]] * x["scale"], "key": key, "tag": "kept", "weak": x["scale"]}

    def count(params, x, state):
        return x, state + 1

    layers = [
        pa.Layer(tokenize, jit=False),
        pa.Layer(embed, weight(shape=(256, 4))),
        pa.Layer(count, state=np.int32(0)),
        pa.Layer(lambda _, x: x["h"] * x["weak"]),
    ]
    async with pa.Pipeline(layers, stages=3, launcher=HERE, example="abc") as pipe:
        assert (set(texts), ran, counts(pipe)[0]) == ({"abc"}, [], 1)
        with compilations() as compiled:
            y = await pipe("xyz")
            async with pipe.sequence() as sequence:
                await sequence("xyz")
        assert not compiled
        with compilations() as compiled:
            await pipe("longer")
        assert compiled
    assert_close(y, 4 * weight(shape=(256, 4))[[120, 121, 122]])


@pytest.mark.parametrize("stages", [2, [1, 2], [2, 1]], ids=str)
async def test_a_mismatch_names_both_layers(stages):
    layers = [
        pa.Layer(dense, weight()),
        pa.Layer(dense, weight(shape=(WIDTH, 5)), name="narrow"),
        pa.Layer(dense, weight(), name="wide"),
    ]
    pattern = r"layer 2 \(wide\) fails on what layer 1 \(narrow\) makes.*\(5,\) and \(32,\)"
    with pytest.raises(ValueError, match=pattern) as caught:
        await pa.Pipeline(layers, stages=stages, launcher=HERE, example=X).start()
    assert isinstance(caught.value, pa.StageError)
    assert (caught.value.layer, type(caught.value.__cause__)) == (2, TypeError)


@pytest.mark.parametrize("stages", [2, [1, 2]], ids=str)
async def test_a_mismatch_with_the_example_or_the_loss_is_named(stages):
    def trainer(x, targets):
        options = {"stages": stages, "launcher": HERE, "example": x, "example_targets": targets}
        return pa.Trainer([pa.Layer(dense, weight())] * 3, squared_error, optax.sgd(1), **options)

    with pytest.raises(ValueError, match=r"layer 0 \(dense\) fails on the example"):
        await trainer(X[:, :3], X).start()
    with pytest.raises(ValueError, match=r"the loss fails on what layer 2 \(dense\) makes"):
        await trainer(X, X[:, :3]).start()
    with pytest.raises(ValueError, match=r"loss on rank 1.*\(8, 32\), \(3, 32\)"):
        await trainer(X, X[:3]).start()
    with pytest.raises(ValueError, match=r"the example cannot be cut.*0 rows"):
        await trainer(X[:0], X[:0]).start()


async def test_a_plain_layer_that_needs_real_values_is_not_a_mismatch(caplog):
    def first_positive(params, x):
        return x[x > 0][0]

    layers = [pa.Layer(dense, weight())] * 2 + [pa.Layer(first_positive, jit=False)]
    async with pa.Pipeline(layers, stages=2, launcher=HERE, example=X) as pipe:
        assert await pipe(X) > 0
    assert "given zeros" in caplog.text
    layers[2] = pa.Layer(lambda params, x: x["ids"], jit=False, name="decode")
    with pytest.raises(ValueError, match=r"\(decode\) fails on what layer 1 \(dense\)"):
        await pa.Pipeline(layers, stages=2, launcher=HERE, example=X).start()


async def test_measuring_makes_no_parameters_and_a_fixed_cut_measures_nothing():
    made, called = [], []

    def init(key):
        called.append(threading.get_ident())
        jax.debug.callback(lambda: made.append(True))
        return jax.random.normal(key, (WIDTH, WIDTH))

    layers = [pa.Layer(dense, init=init)] * 3
    async with pa.Pipeline(layers, stages=2, launcher=HERE, example=X):
        assert len(made) == 3
        assert threading.get_ident() not in called
    called.clear()
    async with pa.Pipeline(layers, stages=[1, 2], launcher=HERE, example=X):
        assert sorted(map(called.count, set(called))) == [1, 2]


async def test_all_stages_compile_at_the_same_time():
    together, met = threading.Barrier(3, timeout=30), []

    def at_compilation(event, seconds, **detail):
        if event.endswith("backend_compile_duration"):
            met.append(together.wait())

    layers = [pa.Layer(repeated(times), weight()) for times in (1, 2, 3)]
    jax.monitoring.register_event_duration_secs_listener(at_compilation)
    try:
        async with pa.Pipeline(layers, stages=3, launcher=HERE, example=X):
            assert sorted(met) == [0, 1, 2]
    finally:
        jax.monitoring.unregister_event_duration_listener(at_compilation)


def cross_entropy(y, labels):
    return optax.softmax_cross_entropy_with_integer_labels(y, labels).mean()


@pytest.mark.parametrize(
    ("options", "loss", "targets"),
    [
        ({"schedule": "1f1b"}, squared_error, X),
        ({"schedule": "gpipe", "microbatches": 3}, cross_entropy, np.arange(8)),
        ({"schedule": "zb-v"}, lambda y, _: jnp.mean(y**2), None),
        (
            {"devices": 2, "example_targets": {"t": X}},
            lambda y, t: squared_error(y, t["t"]),
            {"t": X},
        ),
    ],
)
async def test_a_trainers_first_step_compiles_nothing(options, loss, targets):
    specs = P(None, "model") if "devices" in options else None
    weights = [weight(i) for i in range(5)]
    layers = [pa.Layer(dense, w, specs=specs) for w in weights]
    options = {"stages": 2, "microbatches": 2, "launcher": HERE, "example": X, **options}
    async with pa.Trainer(layers, loss, optax.sgd(0.1), **options) as trainer:
        with compilations() as compiled:
            result = await trainer.step(X, targets)
        params = await trainer.params()

    def whole(weights):
        x = X
        for w in weights:
            x = dense(w, x)
        return loss(x, targets)

    value, grads = jax.jit(jax.value_and_grad(whole))(weights)
    assert not compiled
    assert_close(result.loss, value)
    assert_close(params, [w - 0.1 * g for w, g in zip(weights, grads, strict=True)])


def masked(y, mask):
    errors = (y**2).sum(1)
    return (errors * mask).sum() / mask.sum(), errors.max()


def contrastive(y, mask):
    return -(jax.nn.log_softmax(y @ y.T).diagonal() * mask).mean(), y[0]


def centred(w, x, *, state):
    h = dense(w, x)
    return dense(w, h - h.mean(0)), state + h.mean()


@pytest.mark.parametrize(
    ("first", "loss", "options"),
    [
        (pa.Layer(dense, weight()), masked, {"replicas": 2, "microbatches": 2}),
        (pa.Layer(dense, weight()), contrastive, {"replicas": 2, "microbatches": 2}),
        (pa.Layer(lambda _, x: x[:, ::-1], jit=False), contrastive, {"microbatches": 3}),
        (pa.Layer(centred, weight(), state=np.float32(0)), masked, {}),
        (pa.Layer(centred, weight(), state=np.float32(0)), contrastive, {"per_microbatch": True}),
    ],
    ids=["one pass", "two phases", "plain", "unsplit", "per microbatch"],
)
@pytest.mark.sample("two phases", "plain")
async def test_the_work_on_the_whole_batch_is_compiled_ahead_too(first, loss, options):
    layers, mask = [first, pa.Layer(dense, weight(1))], np.float32(np.arange(8) % 3)
    options = {"stages": 2, "launcher": HERE, "example": X, "example_targets": mask, **options}
    async with pa.Trainer(layers, loss, optax.sgd(0.1), has_aux=True, **options) as trainer:
        with compilations() as compiled:
            results = [await trainer.step(X, mask) for _ in range(2)]
    assert not compiled and results[1].step == 2


async def test_the_loss_counts_with_the_last_layer_and_frozen_layers_count_less(caplog):
    async def cut(layers, loss):
        options = {"stages": 2, "microbatches": 1, "launcher": HERE, "example": X}
        async with pa.Trainer(layers, loss, optax.sgd(0.1), **options) as trainer:
            return counts(trainer)

    def costly(y, targets):
        return squared_error(scanned(20)(weight(), y), targets)

    trained, frozen = (pa.Layer(dense, weight(), trainable=flag) for flag in (True, False))
    assert await cut([frozen] * 4, costly) == [3, 1]
    assert (await cut([frozen] * 4 + [trained] * 2, squared_error))[0] > 3
    assert ["nothing to train" in message for message in caplog.messages] == [True]
    assert await cut([frozen] * 4, lambda y, targets: costly(y, targets["t"])) == [2, 2]
    assert "give example_targets" in caplog.text


@pytest.mark.full
async def test_an_example_works_across_the_processes_of_a_sharded_stage(tmp_path):
    def init(key):
        (tmp_path / str(os.getpid())).touch()
        return jnp.eye(WIDTH)

    fns = [scanned(10), dense, dense]
    layers = [pa.Layer(fn, init=init, specs=P(None, "model")) for fn in fns]
    options = {"stages": 2, "shards": 2, "microbatches": 2, "example": X}
    async with pa.Trainer(layers, squared_error, optax.sgd(0.1), **options) as trainer:
        before = await trainer.stats()
        result = await trainer.step(X, X)
        after = await trainer.stats()
    assert [worker.layers for worker in trainer.workers] == [[0], [0], [1, 2], [1, 2]]
    assert [rank.compile_s for rank in after] == [rank.compile_s for rank in before]
    assert not (tmp_path / str(os.getpid())).exists()
    assert_close(result.loss, squared_error(repeated(12)(np.eye(WIDTH), X), X))


async def test_a_warmup_leaves_no_mark_on_training():
    def noisy(w, x, *, key, state):
        return dense(w, x) + jax.random.key_data(key)[0] % 2, state + x.mean()

    tied = pa.Shared("tied", weight())
    layers = [
        pa.Layer(lambda _, x: x.astype(np.float32), jit=False),
        pa.Layer(dense, tied),
        pa.Layer(noisy, weight(1), state=np.float32(0)),
        pa.Layer(lambda w, x, state: (dense(w, x) + state, state + 1), tied, state=np.float32(0)),
    ]
    batch = pa.Microbatches([X[:2], X[2:4], X[4:6]])

    async def train(**options):
        options |= {"stages": 2, "replicas": 2, "launcher": HERE}
        async with pa.Trainer(layers, squared_error, optax.sgd(0.1), **options) as trainer:
            assert (await trainer.stats()).bottleneck is None
            await trainer.step(batch, batch)
            return await trainer.params()

    assert_close(await train(example=batch), await train(), atol=1e-5)


@pytest.mark.parametrize("whole", [False, True], ids=["layers", "model"])
async def test_a_trainer_traces_inference_only_when_it_is_asked_for(whole):
    modes = []

    def layer(w, x, *, train):
        modes.append(train)
        return dense(w, x)

    def model(ws, x, *, train):
        return layer(ws[1], dense(ws[0], x), train=train)

    weights = [weight(0), weight(1)]
    given = pa.Model(model, weights) if whole else list(map(pa.Layer, [dense, layer], weights))
    options = {"stages": 2, "launcher": HERE, "example": X, "example_targets": X}
    async with pa.Trainer(given, squared_error, optax.sgd(0.0), **options) as trainer:
        at_start = list(modes)
        await trainer.step(X, X)
        assert modes == at_start == [True]
        assert_close(await trainer(X), dense(weights[1], dense(weights[0], X)))
        assert modes[len(at_start) :] == [False]
