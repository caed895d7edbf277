"""The whole batch's step under every layout, with metrics, state, keys and the rule for mixing."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import pipeactor as pa
from tests.support import Losable, assert_close
from tests.whole_batch.cases import (
    CASES,
    MASK,
    PARAMS,
    ROWS,
    WIDTH,
    X,
    Y,
    batch_norm,
    normal,
    oracle,
)

WEIGHTS = [normal(WIDTH, WIDTH) / 2 for _ in range(4)]
KEPT = MASK[:, 2]


def dense(w, x):
    return jnp.tanh(x @ w)


def normalized(w, x):
    return batch_norm(dense(w, x))


def masked(y, t):
    return (((y - t["y"]) ** 2).sum(-1) * t["kept"]).sum() / t["kept"].sum()


def contrastive(y, t):
    return -jnp.diagonal(jax.nn.log_softmax(y @ t["y"].T, 0)).mean()


TARGETS = {"y": Y, "kept": KEPT}


def trainer_of(model, loss, **options):
    options = {"stages": 2, "launcher": pa.InProcess()} | options
    return pa.Trainer(model, loss, optax.sgd(0.1), **options)


def layers_of(fns):
    return list(map(pa.Layer, fns, WEIGHTS))


def through(fns, weights, x):
    for fn, w in zip(fns, weights, strict=True):
        x = fn(w, x)
    return x


def expected(fns, loss, x=X, targets=TARGETS):
    return jax.jit(jax.value_and_grad(lambda ws: loss(through(fns, ws, x), targets)))(
        WEIGHTS[: len(fns)]
    )


def close(found, wanted):
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)


LAYOUTS = [
    *({"schedule": name, "stack": 1} for name in ("gpipe", "interleaved", "zb-h1", "dualpipe-v")),
    {"schedule": "zb-v", "stack": 2},
    {"microbatches": 3, "replicas": 2, "shard_optimizer": True},
    {"microbatches": 20, "replicas": 2},
]


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.sample("{'schedule': 'zb-v', 'stack': 2}", "{'schedule': 'dualpipe-v', 'stack': 1}")
async def test_every_layout_takes_the_step_of_one_process(options):
    def loss(y, t):
        return contrastive(y, t) if "pairs" in t else masked(y, t)

    async with trainer_of(layers_of([dense] * 4), loss, **options) as trainer:
        close(await trainer.value_and_grad(X, TARGETS), expected([dense] * 4, masked))
        value, grads = expected([dense] * 4, contrastive)
        close((await trainer.step(X, TARGETS | {"pairs": None})).loss, value)
        close(await trainer.params(), [w - 0.1 * g for w, g in zip(WEIGHTS, grads, strict=True)])


@pytest.mark.parametrize("name", ["masked_mean", "contrastive", "balance_loss"])
@pytest.mark.parametrize(
    "options",
    [{"devices": 2}, pytest.param({"shards": 2, "launcher": pa.Local()}, marks=pytest.mark.full)],
    ids=["devices", "shards"],
)
@pytest.mark.sample("devices-contrastive")
async def test_sharded_stages(name, options):
    fn, batch, _ = CASES[name]
    specs = {key: P(None, "model") if key in "abc" else None for key in PARAMS}
    async with trainer_of(pa.Model(fn, PARAMS, specs=specs), None, example=batch, **options) as t:
        close(await t.value_and_grad(batch), oracle(fn, PARAMS, batch))


@pytest.mark.full
async def test_dispatching_ahead(monkeypatch):
    monkeypatch.setenv("PIPEACTOR_DISPATCH_AHEAD", "1")
    monkeypatch.setenv("PIPEACTOR_STAY_ON_DEVICE", "1")
    fn, batch, _ = CASES["balance_loss"]
    async with trainer_of(pa.Model(fn, PARAMS), None, example=batch, replicas=2) as trainer:
        close(await trainer.value_and_grad(batch), oracle(fn, PARAMS, batch))


async def test_a_recovery_replays_two_phases():
    launcher, weights = Losable(), WEIGHTS[:2]
    async with trainer_of(layers_of([dense] * 2), contrastive, launcher=launcher, restarts=1) as t:
        for step in range(3):
            if step == 2:
                await launcher.lose(1)
            await t.step(X, TARGETS)
            grads = jax.grad(lambda ws: contrastive(through([dense] * 2, ws, X), TARGETS))(weights)
            weights = [w - 0.1 * g for w, g in zip(weights, grads, strict=True)]
        close(await t.params(), weights)


@pytest.mark.quick
@pytest.mark.parametrize(("loss", "passes"), [(masked, 1), (contrastive, 2)])
async def test_the_microbatches_stay_pipelined(loss, passes, tmp_path):
    async with trainer_of(layers_of([dense] * 2), loss, stack=1, microbatches=4) as trainer:
        async with trainer.trace(tmp_path / "trace.json"):
            found = await trainer.value_and_grad(X, TARGETS)
        close(await trainer.evaluate(X, TARGETS), found[0])
    close(found, expected([dense] * 2, loss))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("cat") == "forward" for event in events) == 2 * 4 * passes


async def test_metrics_are_the_whole_batchs():
    def loss(y, labels):
        picked = y.argmax(-1)
        return y.var(), {
            "sum": y.sum(),
            "maximum": jnp.abs(y).max(),
            "confusion": jnp.zeros((WIDTH, WIDTH), int).at[labels, picked].add(1),
            "by row": picked,
            "median": jnp.median(y[:, 0]),
        }

    labels = np.arange(ROWS) % WIDTH
    wanted = loss(through([dense] * 2, WEIGHTS[:2], X), labels)
    options = {"has_aux": True, "replicas": 2, "microbatches": 3}
    async with trainer_of(layers_of([dense] * 2), loss, **options) as trainer:
        close(await trainer.evaluate(X, labels, aux=True), wanted)
        result = await trainer.step(X, labels)
    close((result.loss, result.aux), wanted)
    assert result.aux["confusion"].dtype == np.int32


async def test_state_advances_once_and_may_change_its_shape():
    def layer(w, x, *, state):
        seen = jnp.concatenate([state["seen"], dense(w, x).mean()[None]])
        y = dense(w, x) + state["count"] + state["seen"].sum()
        return y, {"count": state["count"] + 1, "seen": seen}

    state = {"count": 0, "seen": np.zeros(0, np.float32)}
    layers = [pa.Layer(layer, WEIGHTS[0], state=state, trainable=False), pa.Layer(lambda _, x: x)]
    async with trainer_of(layers, masked, replicas=2) as trainer:
        for _ in range(3):
            y, state = layer(WEIGHTS[0], X, state=state)
            close((await trainer.step(X, TARGETS)).loss, masked(y, TARGETS))


@pytest.mark.parametrize("mixes", [False, True])
async def test_the_loss_sees_the_noise_that_the_layers_drew(mixes):
    def noisy(w, x, *, key):
        noise = jax.random.normal(key, x.shape)
        return (x + noise) @ w, noise, jax.random.uniform(key)

    def loss(y, _):
        h, noise, level = y
        error = h - (X + noise) @ WEIGHTS[0]
        return (error**2).mean() + 0 * (error.var() * level if mixes else level), noise

    layers = [pa.Layer(noisy, WEIGHTS[0]), pa.Layer(lambda _, y: y)]
    async with trainer_of(layers, loss, has_aux=True) as trainer:
        result = await trainer.step(X, None)
    assert result.loss < 1e-10
    assert len(np.unique(result.aux)) == X.size


async def test_a_float16_loss_scale_does_not_overflow():
    def loss(y, t):
        return 1024 * ((y.astype(jnp.float32) - t) ** 2).sum(), t.size

    def half(w, x):
        return x.astype(jnp.float16) @ w.astype(jnp.float16)

    wanted = expected([half] * 2, lambda y, t: jnp.divide(*loss(y, t)), 4 * X, 8 * Y)
    async with trainer_of(layers_of([half] * 2), loss) as trainer:
        found = await trainer.value_and_grad(4 * X, 8 * Y)
    assert_close(found, wanted, rtol=1e-2, atol=10)


@pytest.mark.parametrize("microbatches", [None, 1])
async def test_a_forgotten_has_aux_is_named(microbatches):
    def loss(y, t):
        hits = y.argmax(-1) == t["y"].argmax(-1)
        if "count" in t:
            return (y**2).sum(), hits.sum()
        return (y**2).mean(), hits.sum() / t["kept"].sum() if "masked" in t else hits.mean()

    async with trainer_of(layers_of([dense] * 2), loss, microbatches=microbatches) as trainer:
        for targets in (TARGETS, TARGETS | {"masked": None}):
            with pytest.raises(ValueError, match="has_aux"):
                await trainer.step(X, targets)
        counted = TARGETS | {"count": None}
        wanted = expected([dense] * 2, lambda y, t: jnp.divide(*loss(y, t)), X, counted)
        close(await trainer.value_and_grad(X, counted), wanted)


@pytest.mark.quick
async def test_mixing_between_layers_runs_whole_and_warns_once(caplog):
    async with trainer_of(layers_of([normalized, dense]), masked) as trainer:
        close(await trainer.value_and_grad(X, TARGETS), expected([normalized, dense], masked))
        await trainer.step(X[:8], jax.tree.map(lambda a: a[:8], TARGETS))
    (warning,) = caplog.messages
    assert "the line that mixes" in warning
    assert "per_microbatch" in warning


@pytest.mark.parametrize("options", [{"microbatches": 2}, {"replicas": 2}])
async def test_mixing_between_layers_refuses_to_be_split(options):
    async with trainer_of(layers_of([normalized, dense]), masked, **options) as trainer:
        with pytest.raises(ValueError, match=r"the line that mixes.*per_microbatch"):
            await trainer.step(X, TARGETS)
        assert trainer.step_count == 0
        close(await trainer.params(), WEIGHTS[:2])


@pytest.mark.parametrize("loss", [masked, contrastive])
@pytest.mark.parametrize("form", ["layers", "model", "model with its loss"])
@pytest.mark.sample("model-masked")
async def test_per_microbatch_keeps_the_layers_apart_and_the_loss_whole(form, loss):
    def counting(w, x, *, state):
        return normalized(w, x) + state, state + 0.1

    def model(ws, x, *, state):
        h, state = counting(ws[0], x, state=state)
        return dense(ws[2], dense(ws[1], h)), state

    def with_loss(ws, batch, *, state):
        y, state = model(ws, batch["x"], state=state)
        return loss(y, batch) + (ws[0] ** 2).mean(), state

    def one_process(ws):
        parts = enumerate(np.array_split(X, 3))
        y = jnp.concatenate([model(ws, x, state=0.1 * i)[0] for i, x in parts])
        return loss(y, TARGETS) + ((ws[0] ** 2).mean() if "loss" in form else 0)

    start, batch = np.float32(0), (X, TARGETS)
    options = {"microbatches": 3, "per_microbatch": True}
    if form == "layers":
        layers = [pa.Layer(counting, WEIGHTS[0], state=start), *layers_of([dense] * 3)[1:]]
        trainer = trainer_of(layers, loss, **options)
    elif form == "model":
        trainer = trainer_of(pa.Model(model, WEIGHTS[:3], state=start), loss, example=X, **options)
    else:
        batch = (TARGETS | {"x": X},)
        whole = pa.Model(with_loss, WEIGHTS[:3], state=start)
        trainer = trainer_of(whole, None, example=batch[0], **options)
    async with trainer:
        close(await trainer.value_and_grad(*batch), jax.value_and_grad(one_process)(WEIGHTS[:3]))


@pytest.mark.parametrize("pads_to_longest", [False, True])
async def test_the_loss_after_a_plain_layer_is_the_whole_batchs(pads_to_longest):
    texts, sizes = np.array(["a" * (1 + i * i % 7) for i in range(ROWS)]), []

    def tokenize(_, texts):
        sizes.append(len(texts))
        lengths = np.char.str_len(texts)
        mask = np.arange(lengths.max() if pads_to_longest else 7) < lengths[:, None]
        return {"h": X[: mask.shape[1]] * lengths[:, None, None].astype(np.float32), "mask": mask}

    def layer(w, x):
        return x | {"h": dense(w, x["h"])}

    def loss(y, _):
        return (y["h"].sum(-1) * y["mask"]).sum() / y["mask"].sum()

    layers = [pa.Layer(tokenize, jit=False), *layers_of([layer] * 2)]
    async with trainer_of(layers, loss, stages=3) as trainer:
        value, grads = await trainer.value_and_grad(texts, None)
    assert sizes == [2] * 8 + [ROWS] * pads_to_longest
    close((value, grads[1:]), expected([layer] * 2, loss, tokenize(None, texts), None))


async def test_batch_axes_is_believed():
    def layer(w, x):
        return {"h": jnp.tanh(x["mix"] @ x["h"] @ w), "mix": x["mix"]}

    def loss(y, _):
        return y["h"].sum(0).var()

    x = {"h": normal(3, ROWS, 4, WIDTH), "mix": normal(4, 4)}
    async with trainer_of(layers_of([layer] * 2), loss, batch_axes=({"h": 1, "mix": None}, 0)) as t:
        close(await t.value_and_grad(x, None), expected([layer] * 2, loss, x, None))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
async def test_a_rule_that_closes_over_a_traced_value_stays_pipelined(kind):
    def layer(w, x):
        h, mask = dense(w, x), x > 0
        for scale in (2.0, 3.0):
            if kind == "jvp":
                f = jax.custom_jvp(lambda h: h)
                f.defjvp(lambda hs, ts: (hs[0], ts[0] * scale * mask))  # noqa: B023
            else:
                f = jax.custom_vjp(lambda h: h)
                f.defvjp(lambda h: (h, scale), lambda s, g: (g * s * mask,))  # noqa: B023
            h = f(h)
        return h

    async with trainer_of(layers_of([layer] * 2), masked, microbatches=4) as trainer:
        close(await trainer.value_and_grad(X, TARGETS), expected([layer] * 2, masked))
