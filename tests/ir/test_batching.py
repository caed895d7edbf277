"""Selective batching against the same function, called once for each call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor.ir import batching
from pipeactor.ir.builder import trace
from pipeactor.ir.primitives import CALLS, REMAT
from tests.support import assert_close

pytestmark = pytest.mark.quick

LAYERS, CAPACITY, WIDTH, CALLS_AT_ONCE = 2, 520, 8, 3


def attend(w, h, cache, position):
    cache = jax.lax.dynamic_update_index_in_dim(cache, h @ w, position, 0)
    scores = jnp.where(jnp.arange(CAPACITY) <= position, cache @ h, -jnp.inf)
    return jnp.tanh(jax.nn.softmax(scores) @ cache @ w), cache


def unrolled(ws, h, caches, position):
    h, first = attend(ws[0], h, caches[0], position)
    h, second = jax.checkpoint(attend)(ws[1], h, caches[1], position)
    return [h, first, second]


def scanned(ws, h, caches, position):
    return list(jax.lax.scan(lambda h, xs: attend(xs[0], h, xs[1], position), h, (ws, caches)))


def carried(ws, h, caches, position):
    def layer(i, carry):
        total, caches = carry
        y, cache = attend(ws[i], h + total, caches[i], position)
        return total + y, caches.at[i].set(cache)

    return list(jax.lax.fori_loop(0, LAYERS, layer, (jnp.zeros(WIDTH), caches)))


def weights_first(ws, h, caches, position):
    return [ws[0] @ h, jnp.einsum("loi,lci->loc", ws, caches[:, :2] * h)]


def branching(ws, h, caches, position):
    def endless_unless_odd(h):
        return jax.lax.while_loop(lambda c: c[0] != 1, lambda c: (c[0] - 2, c[1] @ ws[0]), h)[1]

    y = jax.lax.cond(
        position % 2 == 1, endless_unless_odd, lambda c: c[1].mean() + h, (position, h)
    )
    return [y, position + 1, 2.0, ws[0, 0]]


def looping(ws, h, caches, position):
    def step(carry):
        left, h, cache = carry
        return left - 2, *attend(ws[0], h, cache, position)

    _, h, cache = jax.lax.while_loop(lambda c: c[0] != position % 2, step, (position, h, caches[0]))
    halve = functools.partial(jax.lax.while_loop, lambda x: abs(x) > 0.1, lambda x: x / 2)
    return [jax.vmap(halve)(h), cache]


def looping_in_a_test(ws, h, caches, position):
    def goes_on(h):
        return jax.lax.while_loop(lambda n: n != position % 2, lambda n: n - 2, position) < h[0]

    return [jax.lax.while_loop(goes_on, lambda h: h - 0.5, h)]


def drawing(ws, h, caches, position):
    keys = (
        jax.random.fold_in(jax.random.key(0, impl=i), position) for i in ("threefry2x32", "rbg")
    )
    return [jax.random.normal(key, (3,)) for key in keys]


def batched(fn):
    rng = np.random.default_rng(0)
    ws = rng.normal(size=(LAYERS, WIDTH, WIDTH)).astype(np.float32) / 3
    calls = [
        (*(rng.normal(size=s).astype(np.float32) for s in (WIDTH, (LAYERS, CAPACITY, WIDTH))), i)
        for i in np.arange(3, 3 + CALLS_AT_ONCE, dtype=np.int32)
    ]
    graph = trace(fn, [ws, *calls[0]], CALLS | REMAT)

    def run(ws, calls, count=CALLS_AT_ONCE):
        columns = enumerate(zip(*calls, strict=True))
        own = [batching.PerCall(list(column), is_state=i == 1) for i, column in columns]
        return batching.run_batch(graph, [ws, *own], batching.Occupancy(len(calls), count))

    return run, ws, calls


LOOPS = [branching, looping, looping_in_a_test]


@pytest.mark.parametrize("fn", [unrolled, scanned, carried, weights_first, drawing, *LOOPS])
def test_each_call_gets_what_it_would_alone(fn):
    run, ws, calls = batched(fn)
    outputs, alone = jax.jit(run)(ws, calls), jax.jit(fn)
    for i, call in enumerate(calls):
        ours, expected = [each[i] for each in outputs], alone(ws, *call)
        assert_close(ours, expected, atol=1e-5)
        assert list(map(jax.typeof, ours)) == list(map(jax.typeof, expected))


@pytest.mark.parametrize(
    ("fn", "left"), [(branching, 0), (looping, np.inf), (looping_in_a_test, 0)]
)
def test_padding_runs_no_loop(fn, left):
    """A loop that is stopped by its own test leaves its input, and one that is skipped zeros."""
    run, ws, calls = batched(fn)
    # Its count would take minutes to wrap around, and infinity never shrinks.
    calls[2] = np.full(WIDTH, np.inf, np.float32), calls[2][1], np.int32(-1)
    y = jax.jit(run)(ws, calls, 2)[0]
    assert_close(y[:2], [jax.jit(fn)(ws, *call)[0] for call in calls[:2]], atol=1e-5)
    np.testing.assert_array_equal(y[2], left)


@pytest.mark.parametrize("fn", [unrolled, scanned, carried])
def test_weights_are_read_once_and_caches_are_never_stacked(fn):
    def equations(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for body in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from equations(body)

    def weight_products(eqns):
        products = (eqn for eqn in eqns if eqn.primitive.name == "dot_general")
        return sum(eqn.invars[1].aval.shape == (WIDTH, WIDTH) for eqn in products)

    run, ws, calls = batched(fn)
    together = list(equations(jax.make_jaxpr(run)(ws, calls).jaxpr))
    alone = list(equations(jax.make_jaxpr(fn)(ws, *calls[0]).jaxpr))
    assert weight_products(together) == weight_products(alone) > 0
    shapes = [var.aval.shape for eqn in together for var in eqn.outvars]
    assert not [s for s in shapes if s[-2:] == (CAPACITY, WIDTH) and CALLS_AT_ONCE in s]
