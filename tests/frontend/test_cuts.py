"""Where models are cut, as `pa.explain` shows it, and what it says when they cannot be."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pipeactor as pa
from tests.frontend import architectures
from tests.frontend.architectures import stack
from tests.frontend.composition import Composed, assert_close, check
from tests.oracle import batch, dense, dense_params

X = batch(3)[0]


def chain(params, x):
    return functools.reduce(lambda h, p: dense(p, h), params, x)


def without_weights(architecture):
    """The model with an `init` of the same shapes."""

    def init(key):
        return jax.tree.map(lambda a: jax.random.normal(key, a.shape), architecture.params)

    return pa.Model(architecture.fn, init=init)


def decoder_flops(composed, width, length, vocabulary):
    """For one token, counted from the matrices that each stage holds."""
    layout, found = composed.cut.params, []
    for parts in layout.parts:
        flops = 0
        for part in parts:
            path, shape = layout.leaves[part.leaf].path, part.shape(layout.leaves[part.leaf].shape)
            if re.search(r"'([qkvo]|up|down)'", path):
                flops += 2 * np.prod(shape)
            if "'v'" in path:
                flops += 4 * length * np.prod(shape) // width
        found.append(flops)
    found[-1] += 2 * width * vocabulary
    return found


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize(
    ("width", "length", "vocabulary"), [(8, 5, 24), (32, 128, 900), (64, 16, 4000)]
)
def test_a_decoder_is_balanced_and_sends_only_its_residual_stream(scan, width, length, vocabulary):
    decoder = architectures.decoder(12, width, vocabulary, scan)
    model, ids = pa.Model(decoder.fn, decoder.params), architectures.tokens(2, length)
    composed = Composed(model, ids, 4, pickle=False)
    costs = [24 * width**2 + 4 * length * width] * 12 + [2 * width * vocabulary]
    best = min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, 13]))
        for cuts in itertools.combinations(range(1, 13), 3)
    )
    assert max(decoder_flops(composed, width, length, vocabulary)) <= 1.15 * best
    assert composed.tied() == ["['table']"]
    for other in (length, 1):
        jax.eval_shape(composed, decoder.params, architectures.tokens(2, other))
        assert composed.shapes_sent() == {(i, i + 1): [(2, other, width)] for i in range(3)}


@pytest.mark.parametrize("scan", [False, True])
def test_explain_shows_each_stage(scan):
    decoder = architectures.decoder(4, scan=scan, wrap=lambda f: jax.jit(jax.checkpoint(f)))
    cut = pa.explain(without_weights(decoder), architectures.tokens(2, 5), stages=2)
    first, second = cut.stages
    table, gain = decoder.params["table"].nbytes, decoder.params["gain"].nbytes
    blocks = sum(leaf.nbytes for leaf in jax.tree.leaves(decoder.params["blocks"]))
    assert (first.param_bytes, second.param_bytes) == (
        blocks / 2 + table,
        blocks / 2 + table + gain,
    )
    assert (first.sent_bytes, second.sent_bytes) == (2 * 5 * 8 * 4, 0)
    assert first.work + second.work == pytest.approx(1) and 0.45 < first.work < 0.5
    paths = {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(decoder.params)}
    assert {*first.leaves, *second.leaves} == paths and "['gain']" not in first.leaves
    heading, *rows = str(cut).splitlines()
    assert heading.split() == ["stage", "work", "weights", "sends", "leaves"]
    assert len(rows) == 2 and f"{first.work:.1%}" in rows[0] and "320 B" in rows[0]


def test_explain_takes_a_list_of_layers():
    def init(key, shape):
        return {"w": jax.random.normal(key, shape), "b": jnp.zeros(shape[1])}

    shapes = [(4, 256), (256, 512), (512, 256), (256, 1024)]
    layers = [pa.Layer(dense, init=functools.partial(init, shape=shape)) for shape in shapes]
    first, second = pa.explain(layers, X, stages=2).stages
    assert second.leaves == ["[3]['b']", "[3]['w']"] and second.param_bytes == 257 * 1024 * 4
    assert first.sent_bytes == 3 * 256 * 4 and first.work + second.work == pytest.approx(1)
    assert len(pa.explain(layers, X, stages=[1, 3]).stages[0].leaves) == 2
    with pytest.raises(ValueError, match=r"layer 0.* fails on the example"):
        pa.explain(layers, X.T, stages=2)


def test_large_tables_with_little_work_are_spread_without_being_made():
    def init(key):
        tables = [jax.random.normal(key, (1 << 28, 64)) for _ in range(4)]  # 64 GiB each
        return tables, [jnp.ones((64, 64))] * 8

    def fn(params, ids):
        h = functools.reduce(lambda h, table: h * table[ids], params[0], 1.0)
        return functools.reduce(jnp.matmul, params[1], h)

    cut = pa.explain(pa.Model(fn, init=init), np.arange(8), stages=4)
    assert [stage.param_bytes >> 36 for stage in cut.stages] == [1, 1, 1, 1]


def test_in_training_a_frozen_beginning_counts_for_less():
    model = pa.Model(chain, dense_params(8, 32), trainable=[False] * 6 + [True] * 2)
    cuts = [pa.explain(model, batch(3, 32)[0], 2, train=train) for train in (False, True)]
    assert [len(cut.stages[0].leaves) // 2 for cut in cuts] == [4, 6]


def test_a_model_without_weights_or_products_can_be_cut():
    check(lambda _, x: jnp.cos(jnp.sin(x) * 2), None, X, 3)
    check(lambda biases, x: x + biases[0] + biases[1], [X[0], X[1]], X, 2)


def marked(params, x, at=(1, 5)):
    total = 0.0
    for i, p in enumerate(params):
        if i in at:
            x, total = pa.boundary((x, total))
        x = dense(p, x)
        total += x.sum()
    return pa.boundary(x), total


def test_boundaries_overrule_the_cut():
    params = dense_params(6)
    for stages, layers in [(3, [1, 4, 1]), (2, [3, 3])]:
        fn = marked if stages == 3 else functools.partial(marked, at=(1, 3, 5))
        composed = check(jax.jit(fn), params, X, stages)
        assert [len(parts) // 2 for parts in composed.cut.params.parts] == layers


def test_a_boundary_in_a_scan_is_between_its_iterations():
    def fn(params, x):
        h = jax.lax.scan(lambda h, p: (pa.boundary(dense(p, h)), None), x, params[0])[0]
        return chain(params[1], h)

    composed = check(fn, (stack(dense_params(2)), dense_params(6)), X, 3)
    assert [len(parts) for parts in composed.cut.params.parts] == [2, 2, 12]


def test_a_boundary_changes_nothing_in_other_programs():
    tree = {"a": X, "b": "text"}
    assert pa.boundary(tree) is tree
    params = dense_params(2)

    def transformed(fn):
        return jax.jit(jax.vmap(jax.grad(lambda x: jnp.sum(fn(x) ** 2))))(X)

    expected = transformed(lambda x: chain(params, x))
    assert_close(transformed(lambda x: marked(params, x)[0]), expected)


def test_too_many_stages_says_how_many_fit():
    for fn, params, most in [
        (chain, dense_params(3), 3),
        (lambda p, x: jax.lax.scan(lambda h, p: (dense(p, h), 0), x, p), stack(dense_params(5)), 5),
        (lambda p, x: marked(p, x)[0], dense_params(6), 3),
        (lambda p, x: x, None, 1),
    ]:
        model = pa.Model(fn, params)
        with pytest.raises(ValueError, match=f"can fill at most {most} stages?, not 9"):
            pa.explain(model, X, stages=9)
        assert len(pa.explain(model, X, stages=most).stages) == most


def test_a_single_while_loop_is_named_with_its_line():
    def fn(params, x):
        return jax.lax.while_loop(lambda h: h.sum() < 1, lambda h: chain(params, h), x)

    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"at most 1 stage.*while_loop at .*test_cuts.py:{line}"):
        pa.explain(pa.Model(fn, dense_params(4)), X, stages=2)


def test_boundaries_that_cannot_be_used_are_explained():
    model = pa.Model(lambda p, x: chain(p, pa.boundary(x)), dense_params(4))
    with pytest.raises(ValueError, match=r"at most 1 stage.*only at its calls of pa\.boundary"):
        pa.explain(model, X, stages=2)


def test_a_model_that_cannot_be_traced_shows_the_users_line():
    frozen = dense_params(1)[0]

    def fn(params, x):
        h = dense(frozen, chain(params, x))
        return h if h.sum() > 0 else -h

    with pytest.raises(ValueError, match=r"float32\[3, 4\]") as caught:
        pa.explain(pa.Model(fn, dense_params(2)), X, stages=2)
    assert "return h if h.sum() > 0 else -h" in str(caught.value)
    assert isinstance(caught.value.__cause__, jax.errors.TracerBoolConversionError)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pa.Model(3), TypeError, "fn must be"),
        (lambda: pa.Model(chain, [], init=list), ValueError, "either params or init"),
        (lambda: pa.explain(pa.Model(chain, []), X, [1, 1]), ValueError, "stages as a count"),
        (lambda: pa.explain(pa.Model(chain, []), X, 0), ValueError, "stages"),
        (lambda: pa.explain(pa.Model(chain, [], trainable=(1,)), X, 1), ValueError, "trainable"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
