"""Models that are awkward to cut. The chunks, called in turn, must equal plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import pipeactor as pa
from pipeactor.core import pickling
from tests.frontend import architectures
from tests.frontend.architectures import stack
from tests.frontend.composition import Composed, assert_close, assert_same, check, probe, run
from tests.oracle import batch, dense, dense_params

X = batch(3)[0]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def chain(params, x):
    return functools.reduce(lambda h, p: dense(p, h), params, x)


def scanned(params, x, **options):
    return jax.lax.scan(lambda h, p: (dense(p, h), h.sum(0)), x, params, **options)


def ranges(composed, leaf=0):
    parts = composed.cut.params.parts
    return [[(p.start, p.stop) for p in held if p.leaf == leaf] for held in parts]


def primitives(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for body in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from primitives(body)


def test_an_encoders_output_goes_straight_to_each_decoder():
    """test_architectures.py checks the sum of its gradients."""
    model = architectures.encoder_decoder()
    composed = Composed(pa.Model(model.fn, model.params), model.batch(2, 3)[0], 4)
    jax.eval_shape(composed, model.params, model.batch(2, 3)[0])
    memory = (2, 5, architectures.WIDTH)
    assert [composed.shapes_sent()[0, chunk] for chunk in (1, 2)] == [[memory]] * 2


@pytest.mark.parametrize(
    "options", [{"unroll": 2, "reverse": True}, full({}), full({"unroll": True})], ids=str
)
def test_a_scan_over_7_layers_with_stacked_outputs_on_3_stages(options):
    composed = check(functools.partial(scanned, **options), stack(dense_params(7)), X, 3)
    held = [span for (span,) in ranges(composed)]
    assert max(stop - start for start, stop in held) == 3
    assert held == sorted(held, reverse="reverse" in options)


def cast_and_transposed(params, x):
    return scanned(jax.tree.map(lambda a: jnp.moveaxis(a.astype("float32") * 2, -1, 0), params), x)


def in_pairs(params, x):
    pairs = jax.tree.map(lambda a: a.reshape(3, 2, *a.shape[1:]), params)
    return jax.lax.scan(lambda h, pair: (scanned(pair, h)[0], None), x, pairs)[0]


def in_two_scans(params, x):
    first, rest = (jax.tree.map(lambda a, s=s: a[s], params) for s in (slice(2), slice(2, 6)))
    return scanned(rest, scanned(first, x)[0] * 2)[0]


def row_by_row(params, x):
    return chain([jax.tree.map(lambda a, i=i: a[i], params) for i in range(6)], x)


@pytest.mark.parametrize(
    "fn", [cast_and_transposed, full(in_pairs), full(in_two_scans), row_by_row]
)
def test_stacked_leaves_are_sliced_however_they_reach_their_layers(fn):
    params = stack(dense_params(6))
    if fn is cast_and_transposed:
        params = jax.tree.map(lambda a: np.moveaxis(a, 0, -1), params)
    composed = check(fn, params, X, 3)
    assert ranges(composed, 0) == ranges(composed, 1) == [[(0, 2)], [(2, 4)], [(4, 6)]]


def test_layers_that_the_model_stacks_itself_are_not_tied():
    def fn(params, x):
        return scanned(jax.tree.map(lambda *leaves: jnp.stack(leaves), *params), x)[0]

    assert check(fn, dense_params(4), X, 2).tied() == []


@pytest.mark.parametrize("scan", [full(False), True])
def test_one_encoder_on_two_inputs_is_not_tied(scan):
    def fn(params, x):
        first, second = (scanned(params, a)[0] if scan else chain(params, a) for a in x)
        return first @ second.T

    params = stack(dense_params(6)) if scan else dense_params(6)
    composed = check(fn, params, batch(3), 3)
    assert composed.tied() == []
    assert composed.shapes_sent() == {(0, 1): [X.shape] * 2, (1, 2): [X.shape] * 2}


@pytest.mark.full
def test_a_stack_that_is_scanned_twice():
    check(lambda p, x: scanned(p, scanned(p, x)[0], reverse=True), stack(dense_params(4)), X, 3)


@pytest.mark.parametrize("stages", [full(2), 5])
def test_a_scan_over_time_is_not_taken_for_stacked_layers(stages):
    def fn(p, xs):
        def step(h, x):
            return dense(p[1], h + x), h

        return dense(p[2], jax.lax.scan(step, jnp.zeros(4), dense(p[0], xs))[1])

    params = dense_params(3)  # each leaf has 4 rows, and there are 4 steps
    composed = check(fn, params, batch(4)[0], stages)
    assert all(part.axis is None for held in composed.cut.params.parts for part in held)
    assert_same(composed, fn, params, batch(2)[0])


@pytest.mark.full
@pytest.mark.parametrize(
    ("scan", "first"), [(False, True), (True, False), full(False, False), full(True, True)]
)
def test_a_penalty_on_every_leaf_ties_none(scan, first):
    def fn(params, x):
        def penalty():
            return x["rate"] * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))

        before = penalty() if first else 0
        y = scanned(params, x["rows"])[0] if scan else chain(params, x["rows"])
        return jnp.mean(y**2) + before + (0 if first else penalty())

    params = stack(dense_params(6)) if scan else dense_params(6)
    composed = check(fn, params, {"rows": X, "rate": 0.25}, 3)
    assert composed.tied() == []
    assert {shape for sent in composed.shapes_sent().values() for shape in sent} == {(), X.shape}


def test_a_norm_of_all_leaves_that_the_first_layer_needs():
    def fn(params, x):
        return chain(params, x / sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(params)))

    check(fn, dense_params(3), X, 3)


def test_side_effects_run_once_and_in_order():
    seen = []

    def fn(params, x):
        jax.debug.callback(lambda: seen.append("start"), ordered=True)
        for i, p in enumerate(params):
            jax.debug.callback(lambda _, i=i: seen.append(i), x, ordered=True)
            x = dense(p, x)
        jax.debug.callback(lambda _: seen.append("weight"), params[0]["w"].sum(), ordered=True)
        return x

    params = dense_params(3)
    composed = Composed(pa.Model(fn, params), X, 3, pickle=False)
    run(jax.grad(lambda params: probe(composed(params, X))), params)
    jax.effects_barrier()
    assert seen == ["start", 0, 1, 2, "weight"]


def with_ref(p, h):
    scratch = jax.new_ref(jnp.zeros_like(h))
    scratch[...] += h @ p["w"]
    scratch[...] += h @ p["w"].T
    return jnp.tanh(scratch[...] + p["b"])


def with_cond(p, h):
    return jax.lax.cond(h.sum() > 0, dense, lambda p, h: h @ p["w"].T, p, h)


def with_while(p, h):
    limit = jax.lax.stop_gradient(jnp.abs(h).sum())
    return dense(p, h) / jax.lax.while_loop(lambda n: n < limit, lambda n: 2 * n, 1.0)


@jax.custom_jvp
def with_custom_jvp(p, h):
    return dense(p, dense(p, h))


with_custom_jvp.defjvp(lambda args, dots: (with_custom_jvp(*args), 3 * dots[1] + dots[0]["b"]))


@jax.custom_vjp
def with_kernel(p, h):
    def kernel(h, w, out):
        out[...] = h[...] @ w[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(h.shape, h.dtype), interpret=True)(
        h, p["w"]
    )


with_kernel.defvjp(
    lambda p, h: (with_kernel(p, h), (p, h)),
    lambda saved, g: ({"w": saved[1].T @ g, "b": g[0]}, g @ saved[0]["w"].T),
)


@pytest.mark.parametrize("layer", [with_ref, with_cond, with_while, with_custom_jvp, with_kernel])
def test_what_cannot_be_cut_is_kept_whole(layer):
    def fn(params, x):
        return layer(params[2], layer(params[1], layer(params[0], x)))

    assert check(fn, dense_params(3), X, 3).tied() == []


def test_a_custom_gradient_on_a_tied_weight_sees_the_whole_gradient():
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

    def fn(params, x):
        w = clipped(params[0]["w"])
        return chain(params[1:], x @ w) @ w

    check(fn, dense_params(3), X, 3)


def test_the_users_checkpoints_are_cut_and_still_recompute():
    @jax.jit
    @jax.checkpoint
    def fn(params, x):
        return chain(params[2:], jax.checkpoint(chain)(params[:2], x))

    params = dense_params(4)
    composed = check(fn, params, X, 4)
    forward = list(primitives(jax.make_jaxpr(composed)(params, X).jaxpr))
    assert forward.count("remat2") == 6
    backward = jax.make_jaxpr(jax.grad(lambda params: probe(composed(params, X))))(params)
    assert list(primitives(backward.jaxpr)).count("tanh") >= 8


def test_outputs_that_are_not_computed_and_an_input_that_nothing_reads():
    def fn(params, x):
        y = chain(params["used"], x["rows"])
        return [y, x["rows"], x["passed"], np.arange(3), None, 2.5, params["used"][0]["b"], y]

    params = {"used": dense_params(3), "unused": np.ones(5, np.float32)}
    x = {"rows": X, "passed": np.arange(2), "ignored": np.ones(7), "name": "text"}
    composed = check(fn, params, x, 3)
    assert "['unused']" in composed.cut.params.paths([0])
    assert composed.cut.routes["['passed']"] == (2,)


def test_one_array_at_two_places_is_two_leaves():
    assert check(chain, dense_params(1) * 2, X, 2).tied() == []


def test_leaves_that_the_user_tied_are_one():
    first, last = dense_params(2)
    tied = [first | {"w": pa.Shared("w", first["w"])}, last | {"w": pa.Shared("w", last["w"])}]
    composed = Composed(pa.Model(chain, tied), X, 2)
    assert composed.tied() == ["[0]['w']"]
    assert_close(composed([first, last], X), chain([first, last | {"w": first["w"]}], X))
    with pytest.raises(ValueError, match=r"tied as 'w'.*params\[1\]\['w'\] is frozen"):
        Composed(pa.Model(chain, tied, trainable=[True, False]), X, 2)


def test_numbers_are_static_only_where_the_model_branches_on_them():
    def fn(params, x):
        h = chain(params[: x["depth"]], x["rows"] * x["scale"] + x["shift"])
        return chain(params[::-1], h) if x["again"] is True else h

    params = dense_params(4)
    example = {"rows": X, "depth": 4, "again": False, "scale": 0.5, "shift": 1}
    composed = check(fn, params, example, 3)
    for change in (
        {"depth": 1},
        {"depth": np.int64(0)},
        {"again": True},
        {"scale": 2.0, "shift": 7},
    ):
        assert_same(composed, fn, params, example | change)

    def header(**change):
        return composed.prepared.route(example | {"depth": 2} | change, True)[0][-1]

    assert header() == header(scale=3.0, shift=2) != header(depth=3)


def test_a_row_count_that_tracing_bakes_in():
    def fn(params, x):
        return chain(params, x.reshape(2 * len(x), 4)).reshape(len(x), 8) / len(x)

    params = dense_params(3)
    assert_same(check(fn, params, batch(4, 8)[0], 3), fn, params, batch(1, 8)[0])


@pytest.mark.parametrize("scan", [full(False), True])
def test_a_later_input_reads_the_leaves_in_another_order(scan):
    def fn(params, x):
        if scan:
            return scanned(params, x["rows"], reverse=len(x["rows"]) == 2)[0] + x["late"]
        if len(x["rows"]) == 2:
            return chain(params[::-1], x["rows"] + x["late"])
        return chain(params, x["rows"]) + x["late"]

    params = stack(dense_params(4)) if scan else dense_params(4)
    composed = check(fn, params, {"rows": X, "late": X}, 4)
    assert_same(composed, fn, params, {"rows": X[:2], "late": X[1:]})


def test_branches_in_another_order_still_run_where_their_leaves_are():
    def fn(params, x):
        order = 1 if len(x) == 3 else -1
        return sum(chain(tower, x) for tower in [params[:2], params[2:]][::order])

    params = dense_params(4)
    composed = check(fn, params, X, 4)
    assert_same(composed, fn, params, X[:2])
    assert {shape for sent in composed.shapes_sent().values() for shape in sent} == {(2, 4)}


def test_a_model_that_starts_from_noise():
    def fn(params, rows, *, key):
        h = jax.random.normal(key, rows.shape)
        for i, p in enumerate(params):
            h = dense(p, h) * jax.random.bernoulli(jax.random.fold_in(key, i), 0.7, h.shape)
        return h - rows

    params, key = dense_params(3), jax.random.key(3)
    composed = Composed(pa.Model(fn, params), X, 3)
    assert_same(
        lambda params, x: composed(params, x, key=key),
        functools.partial(fn, key=key),
        params,
        X,
    )
    assert composed.shapes_sent() == {(0, 1): [X.shape], (1, 2): [X.shape]}


@pytest.mark.parametrize(("convert", "scan"), [(np.asarray, False), (jnp.asarray, True)])
def test_closed_over_weights_go_only_where_they_are_read(convert, scan):
    layers = dense_params(4, width=64)
    frozen = jax.tree.map(convert, stack(layers) if scan else layers)
    levels = np.linspace(0, 1, 32)

    def fn(scale, x):
        x = x * scale * float(levels.max())  # its value is needed, so it has to stay in
        return scanned(frozen, x)[0] if scan else chain(frozen, x)

    composed = check(fn, np.float32(0.5), batch(3, 64)[0], 4)
    size = layers[0]["w"].nbytes
    for chunk in composed.prepared.layers:
        assert size < len(pickling.dumps(chunk)) < 1.5 * size


def test_a_custom_gradient_may_close_over_a_weight():
    w = jnp.asarray(dense_params(1)[0]["w"])
    frozen = jax.custom_vjp(lambda h: h @ w)
    frozen.defvjp(lambda h: (h @ w, None), lambda _, g: (g @ w.T,))
    check(lambda p, x: dense(p[1], frozen(dense(p[0], x))), dense_params(2), X, 3)


def test_a_closed_over_mask_or_table_is_not_sent():
    causal, table = jnp.tril(jnp.ones((9, 9))), jnp.asarray(batch(9)[0])

    def fn(params, x):
        mask, offsets = causal[:3, :3] * (x[:, 0] > 0), table[jnp.argsort(x[:, 0])]
        for p in params:
            x = dense(p, mask @ (x * p["b"]) + offsets)
        return x

    assert check(fn, dense_params(4), X, 2).shapes_sent() == {(0, 1): [X.shape]}


def test_costly_work_on_the_input_alone_is_done_once():
    def fn(params, x):
        features = functools.reduce(lambda h, _: jnp.sin(h + 1), range(100), x)
        return functools.reduce(lambda h, p: dense(p, h) + features, params, x)

    params = dense_params(4)
    composed = check(fn, params, X, 3)
    assert list(primitives(jax.make_jaxpr(composed)(params, X).jaxpr)).count("sin") == 100


def cached(params, x, *, state):
    """Each layer's cache grows, and all read the count."""

    def layer(h, inputs):
        p, cache = inputs
        cache = jnp.concatenate([cache, h])
        return dense(p, h + cache.sum(0) / (1 + state["count"])), cache

    h, caches = jax.lax.scan(layer, x, (params, state["caches"]))
    return h, {"count": state["count"] + len(x), "caches": caches, "unused": state["unused"]}


@pytest.mark.parametrize("made", [False, full(True)])
def test_state_is_sliced_with_its_layers_and_may_grow(made):
    params = stack(dense_params(3))
    state = {"caches": np.ones((3, 1, 4), np.float32), "count": 0, "unused": np.arange(2)}
    composed = Composed(pa.Model(cached, params, state=state.copy if made else state), X, 3)
    assert [state["arrays"][0].shape for state in composed.states] == [(1, 1, 4)] * 3
    for x in (X, X[:1]):
        y, composed.states = composed(params, x)
        expected, state = cached(params, x, state=state)
        assert_close((y, composed.whole_state(composed.states)), (expected, state))


def test_state_that_feeds_back_keeps_its_layers_together():
    def fn(params, x, *, state):
        h = chain(params[1:3], dense(params[0], x) * 2 + dense(params[0], x) * state)
        return dense(params[3], h), h

    params = dense_params(4)
    model = pa.Model(fn, params, state=X)
    composed = Composed(model, X, 3)
    y, states = composed(params, X)
    assert_close((y, composed.whole_state(states)), fn(params, X, state=X))
    with pytest.raises(ValueError, match="between the reading of state and its new value"):
        Composed(model, X, 5)


def test_state_keeps_its_structure():
    model = pa.Model(lambda p, x, *, state: (chain(p, x), [x]), dense_params(2), state=[])
    with pytest.raises(ValueError, match="may change its arrays, but nothing else"):
        Composed(model, X, 2)


def test_a_later_input_that_needs_the_state_elsewhere_is_refused():
    def fn(params, x, *, state):
        first = dense(params[0], x + state)
        y = chain(params[1:], first)
        return y, (first if len(x) == 3 else y)[0]

    params = dense_params(3)
    composed = Composed(pa.Model(fn, params, state=X[0]), X, 3)
    with pytest.raises(ValueError, match=r"kept in chunk 0.*comes from chunk 2"):
        composed(params, X[:2])
