"""What real models need, each against one process."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests import oracle
from tests.oracle import dense, squared_error
from tests.support import assert_close, assert_same_bits

PARAMS, (X, T) = oracle.dense_params(4), oracle.batch(10)
LAYERS = [pa.Layer(dense, p) for p in PARAMS]


def trainer(layers, loss=squared_error, optimizer=None, **options):
    options = {"stages": 2, "microbatches": 2, "launcher": pa.InProcess(), **options}
    return pa.Trainer(layers, loss, optimizer or optax.sgd(0.1), **options)


async def assert_gradient(functions, params, loss=squared_error, x=X, targets=T, **options):
    expected = oracle.value_and_grad(functions, params, loss, x, targets)
    remat = options.pop("remat", False)
    layers = [pa.Layer(fn, p, remat=remat) for fn, p in zip(functions, params, strict=True)]
    async with trainer(layers, loss, **options) as t:
        assert_close(await t.value_and_grad(x, targets), expected)


@pytest.mark.parametrize(("rows", "microbatches"), [(10, 4), (3, 8), (8, 1), (8, 2), (8, 8)])
@pytest.mark.sample("10-4", "3-8")
async def test_sgd_takes_the_step_of_the_mean_over_all_rows(rows, microbatches):
    _, grads = oracle.value_and_grad([dense] * 2, PARAMS[:2], squared_error, X[:rows], T[:rows])
    async with trainer(LAYERS[:2], microbatches=microbatches) as t:
        await t.step(X[:rows], jnp.asarray(T[:rows]))
        assert_close(await t.params(), jax.tree.map(lambda p, g: p - 0.1 * g, PARAMS[:2], grads))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb-h1"])
@pytest.mark.sample("1f1b")
async def test_totals_and_weights_with_a_piece_of_weight_zero(schedule):
    def loss(y, mask):
        mean = (y * mask).sum() / mask.sum()  # NaN, with a NaN gradient, if the mask is empty
        return (mean * mask.sum(), mask.sum()), {"mean": mean, "pair": jnp.stack([mean, -mean])}

    layers = [pa.Layer(lambda w, x: w * x, np.float32(1))] * 2
    x = pa.Microbatches([np.full(1, 4.0), np.full(3, 2.0), np.full(2, 9.0)])
    masks = pa.Microbatches([np.ones(1), np.ones(3), np.zeros(2)])
    async with trainer(layers, loss, has_aux=True, schedule=schedule) as t:
        assert await t.value_and_grad(x, masks) == (2.5, [2.5, 2.5])
        assert await t.evaluate(x, masks) == 2.5
        for rows in (4, 1):
            nothing = await t.step(np.ones(rows), np.zeros(rows))
            assert (nothing.skipped, nothing.step, nothing.grad_norm) == (True, 0, 0)
            assert (await t.value_and_grad(np.ones(rows), np.zeros(rows)))[1] == [0, 0]
        result = await t.step(x, masks)
        assert (result.loss, result.step) == (2.5, 1)
        assert_close(result.aux, {"mean": 2.5, "pair": np.array([2.5, -2.5])})
        assert_close(await t.params(), [0.75, 0.75])


async def test_microbatches_of_different_lengths_are_weighted_by_their_rows():
    pieces = [oracle.batch(rows * length) for rows, length in [(1, 5), (3, 2), (0, 1)]]
    pieces = [
        [a.reshape(r, -1 if r else 1, 4) for a in p] for p, r in zip(pieces, (1, 3, 0), strict=True)
    ]
    parts = [oracle.value_and_grad([dense] * 2, PARAMS[:2], squared_error, *p) for p in pieces[:2]]
    async with trainer(LAYERS[:2]) as t:
        result = await t.value_and_grad(*map(pa.Microbatches, zip(*pieces, strict=True)))
    assert_close(result, jax.tree.map(lambda a, b: a / 4 + 3 * b / 4, *parts))


@pytest.mark.parametrize(("stages", "schedule"), [(1, "1f1b"), (3, "zb-h1"), (2, "zb-v")])
@pytest.mark.sample("2-zb-v")
async def test_a_tied_embedding_under_adamw(stages, schedule):
    table = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
    ids, labels = np.arange(10) % 7, np.arange(10) % 5
    functions = [lambda p, ids: p[ids], dense, dense, lambda p, h: h @ p.T]

    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def gradient(params):
        value, (a, *middle, b) = oracle.value_and_grad(
            functions, [*params[:3], params[0]], loss, ids, labels
        )
        return value, [a + b, *middle, None]

    start, optimizer = [table, *PARAMS[:2], None], optax.adamw(0.05)
    losses, norms, params = oracle.train(gradient, start, optimizer, 3)
    given = [pa.Shared("table", table), *PARAMS[:2], pa.Shared("table", table * 0)]
    layers = list(map(pa.Layer, functions, given))
    async with trainer(layers, loss, optimizer, stages=stages, schedule=schedule) as t:
        grads = gradient(start)[1]
        assert_close((await t.value_and_grad(ids, labels))[1], [*grads[:3], grads[0]])
        results = [await t.step(ids, labels) for _ in range(3)]
        ours = await t.params()
    assert_close([[r.loss for r in results], [r.grad_norm for r in results]], [losses, norms])
    assert_close(ours[:3], params[:3], atol=1e-5)
    assert_same_bits(ours[3], ours[0])


async def test_norms_3_and_4_on_two_stages_are_clipped_together():
    layers = [pa.Layer(lambda w, x, c=c: x + c * w, np.float32(0)) for c in (3, 4)]
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    async with trainer(layers, lambda y, _: y.mean(), optimizer) as t:
        assert (await t.step(np.zeros(2), None)).grad_norm == pytest.approx(5)
        assert_close(await t.params(), [-0.6, -0.8])


async def test_frozen_and_integer_leaves_stay_and_no_gradient_goes_where_none_is_needed():
    table = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)
    texts = np.array(list("pipeactors"))
    layers = [
        pa.Layer(lambda _, texts: np.array([ord(text) for text in texts]), jit=False),
        pa.Layer(lambda p, ids: p[ids], table, trainable=False),
        pa.Layer(
            lambda p, x: dense(p, x)[:, p["order"]],
            {**PARAMS[0], "order": np.array([3, 1, 0, 2], np.int32)},
            trainable=lambda p: {name: name != "b" for name in p},
        ),
    ]
    x, last = table[[ord(text) for text in texts]], layers[2]
    loss, (grad,) = oracle.value_and_grad(
        [lambda w, x: last.fn({**last.params, "w": w}, x)], [last.params["w"]], squared_error, x, T
    )
    async with trainer(layers, optimizer=optax.adamw(0.1, weight_decay=0.5), stages=[2, 1]) as t:
        assert_close(
            await t.value_and_grad(texts, T),
            (loss, [None, None, {"w": grad, "b": None, "order": None}]),
        )
        first = (await t.stats())[0]
        assert first.bytes_pulled == 0
        await t.step(texts, T)
        _, frozen, mixed = await t.params()
    assert_same_bits([frozen, mixed["b"]], [table, last.params["b"]])
    assert_same_bits(mixed["order"], last.params["order"])
    assert not np.allclose(mixed["w"], last.params["w"])


async def test_a_frozen_first_stage_is_sent_no_bulk_back():
    layers = [pa.Layer(lambda w, x: x * w, np.float32(1), trainable=flag) for flag in (False, True)]
    async with trainer(layers) as t:
        await t.step(np.ones((2, 200_000), "f4"), np.zeros((2, 1), "f4"))
        first, second = await t.stats()
    assert (first.bytes_pulled, second.bytes_pulled) == (0, 1_600_000)
    assert first.bytes_inline < 2000


@pytest.mark.quick
@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
@pytest.mark.sample("zb-h1")
async def test_skipped_ignored_stopped_and_auxiliary_leaves(schedule):
    def first(p, x):
        h = dense(p, x)
        return {
            "h": h,
            "skip": h * 2,
            "unused": jnp.log(h * 0),  # its gradient would be 0 * inf if zeros were sent back
            "stopped": jax.lax.stop_gradient(h),
            "ids": h.argmax(1),
            "penalty": (p["w"] ** 2).sum(),
        }

    def second(p, x):
        # A while loop cannot be differentiated, and in one process nobody would try.
        grown = jax.lax.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * 2), (0, x["stopped"])
        )
        return {**x, "h": dense(p, x["h"]) + grown[1]}

    def third(p, x):
        return dense(p, x["h"]) + x["skip"] * x["ids"][:, None], x["penalty"]

    def loss(y, targets):
        return squared_error(y[0], targets) + 0.1 * y[1]

    await assert_gradient([first, second, third], PARAMS[:3], loss, stages=3, schedule=schedule)


@pytest.mark.quick
@pytest.mark.parametrize(("schedule", "remat"), [("zb-h1", False), ("zb-v", False), ("zb-v", True)])
@pytest.mark.sample("zb-v-True")
async def test_custom_vjp_scan_and_cond_under_the_zero_bubble_schedules(schedule, remat):
    @jax.custom_vjp
    def odd(w, x):
        return x @ w

    odd.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (3 * r[1].T @ g, 2 * g @ r[0].T))

    def scanned(p, x):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, jnp.stack([p["w"]] * 2))[0]

    def branching(p, x):
        return jax.lax.cond(p["b"].sum() > 0, dense, lambda p, x: -dense(p, x), p, x)

    functions = [scanned, lambda p, x: odd(p["w"], jax.nn.relu(x)), branching, scanned]
    await assert_gradient(functions, PARAMS, schedule=schedule, remat=remat)


@pytest.mark.full
@pytest.mark.parametrize(
    ("stages", "remat"), [(2, True), pytest.param(3, False, marks=pytest.mark.full)]
)
async def test_dropout_does_not_depend_on_the_cut_or_on_remat(stages, remat):
    def dropout(p, x, *, key, train):
        return dense(p, x) * (jax.random.bernoulli(key, 0.5, x.shape) if train else 0.5)

    async def run(stages, remat):
        layers = [pa.Layer(dropout, p, remat=remat) for p in PARAMS[:3]]
        async with trainer(layers, optimizer=optax.sgd(0.0), stages=stages) as t:
            loss, grads = await t.value_and_grad(X, T)
            losses = [(await t.step(X, T)).loss for _ in range(2)]
            assert loss == losses[0] != losses[1]
            return grads, losses, await t.evaluate(X, T)

    reference = await run(1, False)
    functions = [lambda p, x: dense(p, x) * 0.5] * 3
    assert_close(reference[2], oracle.value_and_grad(functions, PARAMS[:3], squared_error, X, T)[0])
    assert_close(await run(stages, remat), reference)


@pytest.mark.parametrize(("schedule", "remat"), [("1f1b", False), ("interleaved", True)])
@pytest.mark.sample("interleaved-True")
async def test_batch_statistics_are_updated_once_per_microbatch_in_order(schedule, remat):
    def normalise(p, x, *, state, train):
        mean, count = state
        if not train:
            return (mean, count), state
        return dense(p, x - mean), (0.5 * mean + 0.5 * x.mean(0), count + 1)

    state = (np.zeros(4, np.float32), 0)
    layers = [*LAYERS[:3], pa.Layer(normalise, PARAMS[3], state=state, remat=remat)]
    losses = []
    for x, targets in [*zip(np.split(X, 5), np.split(T, 5), strict=True)] * 2:
        for p in PARAMS[:3]:
            x = dense(p, x)
        y, state = normalise(PARAMS[3], x, state=state, train=True)
        losses.append(squared_error(y, targets))
    options = {"microbatches": 5, "schedule": schedule, "per_microbatch": True}
    async with trainer(layers, optimizer=optax.sgd(0.0), **options) as t:
        await t.value_and_grad(X, T)
        ours = [(await t.step(X, T)).loss for _ in range(2)]
        assert_close(await t(X), state)
    assert_close(ours, [np.mean(losses[:5]), np.mean(losses[5:])])


def scanned_product(w, x):
    return jax.lax.scan(lambda x, w: (w * x, None), x, w[None])[0]


@pytest.mark.parametrize("stack", [1, 32])
async def test_bfloat16_gradients_are_summed_in_float32(stack):
    layers = [pa.Layer(fn, jnp.ones((), jnp.bfloat16)) for fn in (jnp.multiply, scanned_product)]
    options = {"microbatches": 64, "stack": stack}
    x = np.array([256] + [0.5] * 63, jnp.bfloat16)  # in bfloat16, 256 + 0.5 is 256
    async with trainer(layers, lambda y, _: (y.sum(), 64), optax.adam(0.5), **options) as t:
        assert_close((await t.value_and_grad(x, None))[1], [287.5 / 64] * 2, rtol=2**-8)
        await t.step(x, None)
        assert_same_bits(await t.params(), [np.array(0.5, jnp.bfloat16)] * 2)


async def test_an_equinox_module_with_static_leaves_trains():
    mlp = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0))
    grads = eqx.filter_grad(lambda m: squared_error(jax.vmap(m)(X), T))(mlp)
    async with trainer([pa.Layer(lambda m, x: jax.vmap(m)(x), mlp)], stages=1) as t:
        assert_close((await t.value_and_grad(X, T))[1], [grads])


async def test_bad_batches_and_losses_are_named_and_the_trainer_goes_on():
    def loss(y, targets):
        return (y - targets) ** 2 if len(y) == 6 else squared_error(y, targets)

    async with trainer(LAYERS[:2], loss) as t:
        for x, targets, error, words in [
            (X[:6], T[:6], ValueError, r"loss must return a real scalar.*float32\[6, 4\]"),
            (X, {"a": T[:9]}, ValueError, r"x has 10 and targets\['a'\] has 9"),
            (X[:0], T[:0], ValueError, "batch is empty"),
            (1.0, None, ValueError, "batch is empty"),
            (pa.Microbatches([]), None, ValueError, "batch is empty"),
            (pa.Microbatches([X]), T, TypeError, "targets is not"),
            (pa.Microbatches([X]), pa.Microbatches([T, T]), ValueError, "targets has 2"),
        ]:
            with pytest.raises(error, match=words):
                await t.step(x, targets)
        assert (await t.step(X, T)).step == 1


async def test_what_cannot_be_trained_is_refused_at_start():
    with pytest.raises(ValueError, match=r"layer 1 has jit=False.*trainable layer 0"):
        await trainer([LAYERS[0], pa.Layer(lambda p, x: x, jit=False)]).start()
    with pytest.raises(ValueError, match="trainable is not a prefix tree"):
        await trainer([LAYERS[0], pa.Layer(dense, PARAMS[0], trainable={"v": True})]).start()
    for optimizer in (optax.lbfgs(), optax.flatten(optax.adam(0.1))):
        with pytest.raises(ValueError, match="optimizer"):
            await trainer(LAYERS, optimizer=optimizer).start()


@pytest.mark.full
async def test_weak_complex_empty_and_key_leaves_among_the_parameters():
    def fn(p, x):
        noise = jax.random.normal(p["key"], (4,))
        return x * p["weak"] + (p["complex"] * (1 + 2j)).real * noise + p["empty"].sum()

    params = {
        "weak": jnp.array(0.5),
        "complex": np.ones(4, np.complex64),
        "empty": np.zeros((0, 2), np.float32),
    }
    key = jax.random.key(1)
    functions = [lambda p, x: fn({**p, "key": key}, x)] * 2

    def gradient(params):
        return oracle.value_and_grad(functions, params, squared_error, X, T)

    losses, _, _ = oracle.train(gradient, [params] * 2, optax.sgd(0.1), 3)
    async with trainer([pa.Layer(fn, {**params, "key": key})] * 2) as t:
        assert_close([(await t.step(X, T)).loss for _ in range(3)], losses)
        assert (await t.params())[1]["key"] == key


async def test_a_first_batch_that_a_stage_cannot_read_fails_only_its_step():
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    async with trainer(LAYERS[:2]) as t:
        with pytest.raises(pa.StageError, match="not a number"):
            await t.step((X, Unreadable()), T)
        assert (await t.step(X, T)).step == 1


async def test_given_pieces_are_never_dropped_or_weighted_by_a_guess():
    layers = [
        pa.Layer(lambda _, words: np.array([len(word) for word in words], "f4"), jit=False),
        pa.Layer(lambda w, x: w * x, np.float32(1)),
    ]
    words = pa.Microbatches([["a", "b", "c"], ["words"]])
    async with trainer(layers, lambda y, _: y.mean()) as t:
        with pytest.raises(ValueError, match=r"return \(total, weight\)"):
            await t.evaluate(words, None)
    x, boxes = (pa.Microbatches([np.ones(n), np.full(m, 4.0)]) for n, m in [(2, 1), (3, 0)])
    async with trainer(layers[1:], lambda y, _: (y.sum(), len(y)), stages=1) as t:
        assert await t.evaluate(x, boxes) == 2


async def test_metrics_are_matched_by_name():
    def loss(y, _):
        metrics = {1: {"a": 1, "b": 2}, 2: {"b": 2, "a": 1}, 3: {"a": 1, "c": 2}}
        return y.mean(), metrics[len(y)]

    async with trainer(LAYERS[:1], loss, has_aux=True, stages=1) as t:
        assert_close((await t.step(pa.Microbatches([X[:2], X[2:3]]), None)).aux, {"a": 1, "b": 2})
        with pytest.raises(ValueError, match="metrics"):
            await t.step(pa.Microbatches([X[:3], X[3:5]]), None)


async def test_replicas_match_their_state_by_name():
    def swap(w, x, *, state):
        return w * x + state["b"], dict(reversed(state.items()))

    layers = [pa.Layer(swap, np.float32(0), state={"b": np.float32(1), "a": np.float32(3)})]
    async with trainer(layers, lambda y, _: y.mean(), stages=1, replicas=2) as t:
        await t.step(np.zeros(1), None)  # replica 1 has no microbatch, and keeps its order
        assert [await t(0.0) for _ in range(2)] == [1, 1]
