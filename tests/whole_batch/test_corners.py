"""Unusual programs and batches, each against one process."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import pipeactor as pa
from tests.support import assert_close
from tests.whole_batch.cases import (
    CASES,
    PAIRS,
    PARAMS,
    ROWS,
    WIDTH,
    X,
    Y,
    attach,
    errors,
    experts,
    net,
    normal,
    oracle,
    sparse,
)

TABLE = normal(ROWS, WIDTH)


def trainer_of(model, loss=None, **options):
    options = {"stages": 2, "launcher": pa.InProcess()} | options
    return pa.Trainer(model, loss, optax.sgd(0.1), **options)


def close(found, wanted):
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def tied_in_the_tail(p, b):
    h = net(p | {"c": p["a"]}, b["x"] * p["scale"])
    return jax.nn.logsumexp(h @ h.T * p["scale"]) + (h.mean(0) @ p["a"]).var()


def mixup(p, b):
    order = jax.random.permutation(b["key"], ROWS)
    return errors(p, {name: (b[name] + jnp.asarray(b[name])[order]) / 2 for name in "xy"}).mean()


def with_a_reference(p, b):
    found, total = errors(p, b), jax.new_ref(jnp.zeros(ROWS))
    total[...] += found
    return total[...].mean()


def counts_the_misses(p, b):
    hits = ((net(p, b["x"]) > 0) * b["mask"]).sum()
    return errors(p, b).mean() + (b["mask"].sum() - hits) / ROWS


def counts_the_pairs(p, b):
    large = net(p, b["x"]) > 0
    return errors(p, b).mean() + (large.T @ large).astype(jnp.float32).sum()


def with_a_named_sum(p, b):
    sums = jax.vmap(lambda h: jax.lax.psum(h, "rows"), out_axes=None, axis_name="rows")
    return (sums(net(p, b["x"])) * jnp.arange(WIDTH)).sum()


def balanced(p, h):
    return attach(*experts(h, p["router"], p["stack"][0]))


def with_a_teacher(p, b, between=balanced):
    """No gradient reaches the teacher's custom rules, so they add nothing."""
    targets = net(p, b["y"], lambda h: between(p, h))
    return (net(p, b["x"]) - jax.lax.stop_gradient(targets - targets.mean(0))).std()


@jax.custom_vjp
def sum_and_term(h, term):
    return h.sum()


sum_and_term.defvjp(lambda h, term: (h.sum(), h), lambda h, g: (g * jnp.ones_like(h), 3 * g))


def with_a_scaled_term(p, b):
    h = net(p, b["x"])
    return 2 * sum_and_term(h, h.std())


CORNERS = {
    "a teacher that attaches a term": (with_a_teacher, PAIRS),
    "a teacher with a rule": (lambda p, b: with_a_teacher(p, b, lambda _, h: sparse(h)), PAIRS),
    "a term attached to a sum": (with_a_scaled_term, PAIRS),
    "an unsigned count": (counts_the_misses, PAIRS | {"mask": np.ones(X.shape, np.uint8)}),
    "a product of booleans": (counts_the_pairs, PAIRS),
    "a sum over a named axis": (with_a_named_sum, {"x": X[:WIDTH]}),
    "a nuclear norm": (lambda p, b: jnp.linalg.norm(net(p, b["x"]), "nuc"), {"x": X[:WIDTH]}),
    "a draw from the outputs": (
        lambda p, b: jax.random.gamma(b["key"], jnp.exp(net(p, b["x"]))).mean(),
        {"x": X, "key": jax.random.key(0)},
    ),
    "weights in the layers and in the tail": (tied_in_the_tail, {"x": X}),
    "a closed-over table by row": (lambda p, b: errors(p, b, lambda h: h * TABLE).mean(), PAIRS),
    "a loss of the data alone": (lambda p, b: 0 * net(p, X[:1]).sum() + b["x"].std(), PAIRS),
    "a permutation of the data": (mixup, PAIRS | {"key": jax.random.key(0)}),
    "an empty array": (
        lambda p, b: errors(p, b).mean() + b["none"].sum(),
        PAIRS | {"none": X[:, :0]},
    ),
    "one array twice": (lambda p, b: errors(p, b).mean(), {"x": X, "y": X}),
    "a key for each row": (
        lambda p, b: errors(
            p, b, lambda h: h + jax.vmap(jax.random.normal)(b["keys"])[:, None]
        ).sum(),
        PAIRS | {"keys": jax.random.split(jax.random.key(0), ROWS)},
    ),
    "two rows and an old key": (
        CASES["noise_from_a_key"][0],
        {"x": X[:2], "y": Y[:2], "key": np.array([1, 2], np.uint32)},
    ),
    "one row": (CASES["root_mean_square"][0], {"x": X[:1], "y": Y[:1]}),
    "the worst rows": (lambda p, b: jax.lax.top_k(errors(p, b), 3)[0].mean(), PAIRS),
    "a reference": (with_a_reference, PAIRS),
}


@pytest.mark.parametrize("name", CORNERS)
@pytest.mark.sample("a teacher with a rule", "a term attached to a sum", "one row")
async def test_a_corner_with_replicas_and_remat(name):
    fn, batch = CORNERS[name]
    model = pa.Model(fn, PARAMS, remat="reference" not in name)
    async with trainer_of(model, example=batch, replicas=2, microbatches=3) as trainer:
        close(await trainer.value_and_grad(batch), oracle(fn, PARAMS, batch))


@pytest.mark.parametrize("setting", ["jax_remat3", "jax_custom_vjp3", "jax_enable_x64"])
@pytest.mark.parametrize("name", ["balance_loss", "attached_balance_loss", "noise_from_a_key"])
@pytest.mark.sample("attached_balance_loss-jax_custom_vjp3")
async def test_under_other_settings(setting, name):
    if setting not in jax.config.values:
        pytest.skip(f"this JAX has no {setting}")
    fn, batch, _ = CASES[name]
    jax.config.update(setting, True)
    try:
        async with trainer_of(pa.Model(fn, PARAMS), example=batch, microbatches=4) as trainer:
            close(await trainer.value_and_grad(batch), oracle(fn, PARAMS, batch))
    finally:
        jax.config.update(setting, False)


async def test_a_random_mask_is_counted_as_it_was_drawn():
    def masking(w, x, *, key):
        return x @ w, jax.random.bernoulli(key, 0.5, x.shape)

    def loss(y, _):
        h, mask = y
        return ((1 + 0 * h) * mask).sum() / mask.sum()

    layers = [pa.Layer(masking, PARAMS["a"]), pa.Layer(lambda _, y: y)]
    async with trainer_of(layers, loss) as trainer:
        close((await trainer.step(X, None)).loss, 1.0)


def test_a_draw_from_the_microbatchs_own_key_keeps_the_rows_apart():
    def sample(w, x, *, key):
        return jax.random.gamma(key, jnp.exp(x @ w))

    layers = [pa.Layer(sample, PARAMS["a"])] * 2
    assert pa.explain(layers, X, stages=2, loss=lambda y, _: y.mean()).step == "one pass"


@pytest.mark.full
async def test_an_nnx_batch_norm_trains_as_in_one_process(caplog):
    def make():
        rngs = nnx.Rngs(0)
        linear = [nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2)]
        return nnx.Sequential(linear[0], nnx.BatchNorm(WIDTH, rngs=rngs), linear[1])

    def loss(y, targets):
        return ((y - targets) ** 2).mean()

    ours, theirs = make(), make()
    optimizer = nnx.Optimizer(theirs, optax.sgd(0.1), wrt=nnx.Param)
    optimizer.update(theirs, nnx.grad(lambda m: loss(m(X), Y))(theirs))
    theirs.eval()
    async with trainer_of(pa.Model(ours), loss, example=X) as trainer:
        await trainer.step(X, Y)
        close(await trainer.evaluate(X, Y), loss(theirs(X), Y))
    assert caplog.text.count("per_microbatch") == 1


async def test_per_microbatch_takes_an_old_key_whole():
    def layer(w, b):
        return jnp.tanh(b["x"] @ w) * jax.random.uniform(b["key"])

    batch, w = {"x": X, "key": np.array([1, 2], np.uint32)}, PARAMS["a"]
    async with trainer_of(
        [pa.Layer(layer, w)], lambda y, _: y.std(), stages=1, per_microbatch=True
    ) as t:
        value, grads = jax.value_and_grad(lambda w: layer(w, batch).std())(w)
        close(await t.value_and_grad(batch, None), (value, [grads]))


async def test_per_microbatch_never_cuts_a_models_own_loss():
    def fn(p, x):
        h = jnp.tanh(x @ p["a"]) @ p["b"]
        h = h - h.mean(0)
        for _ in range(6):  # more work than the layers have
            h = jnp.tanh(h @ TABLE[:WIDTH])
        return (h**2).mean()

    async with trainer_of(pa.Model(fn, PARAMS), example=X, per_microbatch=True) as trainer:
        close(await trainer.value_and_grad(X), oracle(fn, PARAMS, X))
