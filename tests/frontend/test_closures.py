"""What a Model's function closes over means what it means in one process."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.core import pickling
from tests.frontend.composition import Composed, assert_close, assert_same, check
from tests.oracle import batch, dense, dense_params, squared_error

X, PARAMS = batch(16)[0], dense_params(2)
SECONDS = 1.7e9 + np.arange(16.0)
NARROW = np.linspace(0, 1, 16, dtype=np.float32)


def shifted(offsets):
    return lambda p, x: dense(p[1], dense(p[0], x + offsets()[:, None] / 16))


@pytest.mark.parametrize(
    "offsets",
    [
        lambda: SECONDS - SECONDS[0],
        lambda: (SECONDS[::-1].copy() % 7).astype(np.float32),
        lambda: 16 * (SECONDS > 1.7e9 + 7),
        lambda: SECONDS.astype(np.int64) % 5,
        lambda: 16 * (NARROW + SECONDS - SECONDS),
        lambda: 16 * (NARROW.astype(np.float64) + 1e9 - 1e9),
    ],
    ids=["difference", "remainder", "comparison", "integers", "promoted", "widened"],
)
def test_numpy_computes_what_numpy_would_have(offsets):
    check(shifted(offsets), PARAMS, X, 2)


def test_float64_weights_beside_such_an_array_still_go_only_where_they_are_read():
    weights = list(np.random.default_rng(0).normal(size=(2, 128, 128)) / 11)

    def fn(scale, x):
        x = x * scale + (SECONDS - SECONDS[0])[:, None] / 16
        return jnp.tanh(x @ weights[0].T) @ weights[1].astype(np.float32)

    composed = check(fn, np.float32(0.5), batch(16, 128)[0], 2)
    for chunk in composed.prepared.layers:
        assert len(pickling.dumps(chunk)) < 1.5 * weights[0].nbytes


def test_numpy_computes_on_an_array_that_only_a_later_input_reads():
    def fn(params, x):
        return shifted(lambda: SECONDS - SECONDS[0] if len(x) == 16 else np.zeros(1))(params, x)

    assert_same(check(fn, PARAMS, X[:2], 2), fn, PARAMS, X)


def test_a_later_input_that_needs_numpy_on_a_weight_is_refused():
    table = np.linspace(0, 1, 1 << 14)

    def fn(params, x):
        offsets = table - 0.5 if len(x) == 16 else table
        return dense(params[1], dense(params[0], x + offsets[:4]))

    composed = check(fn, PARAMS, X[:2], 2)
    with pytest.raises(ValueError, match=r"closed-over 64-bit array of shape \(16384,\)"):
        composed(PARAMS, X)


def test_a_weight_that_the_example_does_not_read_goes_to_no_stage_until_an_input_does():
    table = np.linspace(0, 1, 1 << 17, dtype=np.float32)

    def fn(params, x):
        x = x + jnp.asarray(table)[jnp.argmax(x, 1), None] if len(x) == 16 else x
        return dense(params[1], dense(params[0], x))

    composed = check(fn, PARAMS, X[:2], 2)
    assert len(pickling.dumps(composed.prepared.layers)) < table.nbytes / 10
    assert_same(composed, fn, PARAMS, X)


def scaled_tangent(scale):
    f = jax.custom_jvp(lambda h: h)
    f.defjvp(lambda primals, tangents: (primals[0], tangents[0] * scale()))
    return f


def scaled_residual(scale):
    f = jax.custom_vjp(lambda h: h)
    f.defvjp(lambda h: (h, jnp.float32(scale())), lambda saved, g: (g * saved,))
    return f


def scaled_cotangent(scale):
    f = jax.custom_vjp(lambda h: h)
    f.defvjp(lambda h: (h, None), lambda _, g: (g * scale(),))
    return f


def scaled_gradient(scale):
    return jax.custom_gradient(lambda h: (h, lambda g: g * scale()))


RULES = [scaled_tangent, scaled_residual, scaled_cotangent, scaled_gradient]


def in_a_loop(make, bound, params, x):
    for scale, p in zip((2.0, 3.0), params, strict=True):
        read = functools.partial(float, scale) if bound else lambda: scale  # noqa: B023
        x = make(read)(dense(p, x))
    return x


@pytest.mark.parametrize("make", RULES)
def test_a_rule_that_reads_a_loops_variable_is_refused_until_it_is_bound(make):
    with pytest.raises(ValueError, match=r"test_closures.py:\d+.* reads a Python variable"):
        Composed(pa.Model(functools.partial(in_a_loop, make, False), PARAMS), X, 2)
    check(functools.partial(in_a_loop, make, True), PARAMS, X, 2)


@pytest.mark.sample("whole")
@pytest.mark.parametrize("way", ["whole", "per_microbatch", "one microbatch", "kept in the caller"])
async def test_a_rule_in_the_loss_reads_a_loops_variable_as_it_was_at_the_call(way):
    lock = threading.Lock() if way == "kept in the caller" else None

    def fn(params, x):
        return dense(params[1], dense(params[0], x))

    def loss(y, targets):
        assert not (lock and lock.locked())
        return squared_error(in_a_loop(scaled_residual, False, PARAMS, y), targets)

    options = {"stages": 2, "example": X, "launcher": pa.Local() if lock else pa.InProcess()}
    options |= {"per_microbatch": way == "per_microbatch"}
    options |= {"microbatches": 1 if way == "one microbatch" else 2}
    async with pa.Trainer(pa.Model(fn, PARAMS, remat=True), loss, optax.sgd(0), **options) as run:
        _, found = await run.value_and_grad(X, -X)
    assert_close(found, jax.grad(lambda params: loss(fn(params, X), -X))(PARAMS))


def test_a_setting_around_a_call_is_not_taken_for_a_changed_variable():
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda h, w: (h @ w, (h, w)), lambda a, g: (g @ a[1].T, a[0].T @ g))

    def fn(params, x):
        with jax.default_matmul_precision("highest"):
            return dense(params[1], product(x, params[0]["w"]))

    check(fn, PARAMS, X, 2)


@pytest.mark.parametrize("make", RULES)
def test_a_rule_that_closes_over_a_traced_value_is_refused(make):
    def fn(params, x):
        size = x.sum()
        return dense(params[1], make(lambda: size)(dense(params[0], x)))

    with pytest.raises(ValueError, match=r"closes over (a traced|this) value"):
        Composed(pa.Model(fn, PARAMS), X, 2)
