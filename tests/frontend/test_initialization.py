"""The parts that a stage makes equal those of a plain call of `init`, and it makes no others."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import pipeactor as pa
from pipeactor.frontend.layout import Part
from pipeactor.frontend.traced.initialization import make_parts
from tests.support import assert_close

L, D = 7, 6
KEY = 3


def block(key):
    one, two = jax.random.split(key)
    return {
        "w": jax.nn.initializers.lecun_normal()(one, (D, D)) * 0.3,
        "gain": 1 + jax.nn.softplus(jax.random.uniform(two, (D,))),
        "zeros": jnp.zeros((D, D), jnp.bfloat16),
    }


def carried(key, reverse=False):
    def body(key, _):
        key, own = jax.random.split(key)
        return key, block(own)

    return jax.lax.scan(body, key, length=L, reverse=reverse)[1]


def linen(key, axis=0):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(D)(nn.LayerNorm()(x)), None

    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}, "length": L}
    return nn.scan(nn.remat(Block), **options)().init(key, jnp.ones((2, D)), None)


def stacked(key):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *map(block, jax.random.split(key, L)))


STACKED = {
    "one draw": lambda key: jax.random.normal(key, (L, D, D)) * 0.02,
    "one draw of bfloat16": lambda key: jax.random.normal(key, (L, D, D), jnp.bfloat16),
    "a middle axis": lambda key: jax.random.uniform(key, (D, L, D)),
    "reshaped": lambda key: jax.random.normal(key, (L * D, D)).reshape(L, D, D),
    "scaled by depth": lambda key: jnp.ones((L, D, D)) / jnp.arange(1, L + 1)[:, None, None],
    "vmap": lambda key: jax.vmap(block)(jax.random.split(key, L)),
    "jit": jax.jit(lambda key: jax.vmap(block)(jax.random.split(key, L))),
    "orthogonal": lambda key: jax.random.orthogonal(key, D, (L,)),
    "map": lambda key: jax.lax.map(block, jax.random.split(key, L)),
    "carried key": carried,
    "carried key, reversed": lambda key: carried(key, True),
    "stack": stacked,
    "linen": linen,
    "linen on axis 1": lambda key: linen(key, 1),
}
SAMPLE = {"a middle axis", "vmap", "linen"}


def largest(jaxpr):
    sizes = [math.prod(var.aval.shape) for eqn in jaxpr.eqns for var in eqn.outvars]
    inner = [largest(body) for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params)]
    return max([0, *sizes, *inner])


def assert_same_bits(init, parts, key):
    whole = jax.tree.leaves(init(key))
    for part, actual in zip(parts, make_parts(init, key, parts), strict=True):
        expected = part.of(np.asarray(whole[part.leaf]))
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if "optimization_level=0" in os.environ.get("XLA_FLAGS", ""):
            # Unoptimized programs round differently. CI compares bits on the newest JAX.
            assert_close(actual, expected)
        else:
            assert np.asarray(actual).tobytes() == expected.tobytes(), part


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.quick if n in SAMPLE else pytest.mark.full)
        for n in STACKED
    ],
)
def test_a_slice_has_the_same_bits_and_nothing_larger_is_made(name):
    init, key = STACKED[name], jax.random.key(KEY)
    shapes = jax.tree.leaves(jax.eval_shape(init, key))
    parts = [Part(i, leaf.shape.index(L), 2, 4) for i, leaf in enumerate(shapes)]
    assert_same_bits(init, parts, key)
    assert largest(jax.make_jaxpr(lambda key: make_parts(init, key, parts))(key).jaxpr) == 2 * D * D


@pytest.mark.quick
def test_other_leaves_are_not_made_even_inside_a_jit():
    @jax.jit
    def init(key):
        jax.debug.print("{}", key)
        table = jax.random.normal(key, (100, D))
        return [table, jax.random.normal(jax.random.fold_in(key, 1), (D,)), table[:2] * 2]

    key = jax.random.key(KEY)
    assert_same_bits(init, [Part(1), Part(2)], key)
    assert largest(jax.make_jaxpr(lambda key: make_parts(init, key, [Part(1)]))(key).jaxpr) == D


@pytest.mark.parametrize(
    "setting", ["rbg", "not partitionable", pytest.param("x64", marks=pytest.mark.full)]
)
@pytest.mark.sample("rbg")
def test_other_generators_and_widths(setting):
    def init(key):
        draw = jax.vmap(lambda key: jax.random.bits(key, (D,)))
        return jax.random.uniform(key, (L, D)), draw(jax.random.split(key, L))

    with (
        jax.threefry_partitionable(setting != "not partitionable"),
        jax.enable_x64(setting == "x64"),
    ):
        key = jax.random.key(KEY, impl="rbg" if setting == "rbg" else None)
        assert_same_bits(init, [Part(0, 0, 3, 5), Part(1, 0, 3, 5)], key)


def test_a_draw_of_more_than_four_billion_entries():
    rows, key = 2**32 // 3, jax.random.key(KEY)
    part = Part(0, 0, rows, rows + 1)  # the entries 2**32 - 1 to 2**32 + 1
    (actual,) = make_parts(lambda key: jax.random.bits(key, (2 * rows, 3)), key, [part])
    high, low = np.array([[0, 1, 1], [2**32 - 1, 0, 1]], np.uint32)
    words = jax.extend.random.threefry_2x32(jax.random.key_data(key), np.concatenate([high, low]))
    np.testing.assert_array_equal(actual[0], words[:3] ^ words[3:])


def test_a_memory_mapped_file_is_read_only_in_part(tmp_path):
    stored = np.arange(L * D * D, dtype=np.float32).reshape(L, D, D)
    np.save(tmp_path / "w.npy", stored)

    def init(key):
        w = np.load(tmp_path / "w.npy", mmap_mode="r")
        return [pa.Shared("w", w), "static", jnp.asarray(w).astype(jnp.bfloat16)]

    parts, key = [Part(0, 0, 1, 3), Part(2, 0, 1, 3)], jax.random.key(KEY)
    view, cast = make_parts(init, key, parts)
    assert isinstance(view, np.memmap)
    np.testing.assert_array_equal(view, stored[1:3])
    np.testing.assert_array_equal(cast, stored[1:3].astype(jnp.bfloat16))
    traced = jax.make_jaxpr(lambda key: make_parts(init, key, parts[1:]))(key)
    assert largest(traced.jaxpr) == 2 * D * D


def test_an_init_that_looks_at_values(caplog):
    def at_a_constant(key):
        return jax.random.bits(key, (L, int(jnp.sqrt(36.0))))

    def at_the_key(key):
        return np.random.default_rng(int(jax.random.bits(key))).normal(size=(L, D))

    assert_same_bits(at_a_constant, [Part(0, 0, 3, 5)], jax.random.key(KEY))
    assert not caplog.text
    assert_same_bits(at_the_key, [Part(0, 0, 3, 5)], jax.random.key(KEY))
    assert "init cannot be traced" in caplog.text


def test_an_error_in_init_is_the_users_own():
    with pytest.raises(ZeroDivisionError) as caught:
        make_parts(lambda key: 1 / 0, jax.random.key(KEY), [Part(0)])
    assert caught.value.__context__ is None
