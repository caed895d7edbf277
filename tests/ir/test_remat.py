"""Residuals, recomputing and slicing the loss, against what JAX itself keeps and computes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pipeactor.ir.builder import trace
from pipeactor.ir.primitives import JIT, nested
from pipeactor.ir.profile import GraphProfile
from pipeactor.ir.remat.rewrite import rematerialized
from tests.frontend.composition import assert_close, run
from tests.ir.programs import draw


def profile_of(fn, *args, **options):
    """The first argument is the weights."""
    graph = trace(lambda *args: jax.tree.leaves(fn(*args)), args, JIT, mark_remats=True)
    return GraphProfile(graph, graph.inputs[:1], graph.inputs[:2], loss=graph.outputs[0], **options)


def kept_by_jax(fn, w, x):
    graph = trace(lambda w, x: jax.tree.leaves(jax.vjp(fn, w, x)[1]), [w, x], JIT)
    return graph.nbytes(graph.dependents(graph.inputs[1:]).intersection(graph.outputs))


def layer(h, w):
    a, b = jnp.split(h @ jnp.tile(w.T, 4), 2, -1)
    return h + (jax.nn.silu(a) * jax.nn.softmax(b))[:, : len(w)] / jnp.std(h, -1, keepdims=True)


def unrolled(ws, h, layer=layer):
    return functools.reduce(layer, ws, h).sum()


def scanned(ws, h, layer=layer, **options):
    h, means = jax.lax.scan(lambda h, w: (layer(h, w), h.mean()), h, ws, **options)
    return h.sum() + means @ jnp.arange(len(ws))


@pytest.mark.quick
@pytest.mark.parametrize("fn", [unrolled, scanned])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_share_is_recomputed_whatever_the_user_has_marked(fn, share):
    args = draw(8, 32, 32), draw(64, 32)
    profile = profile_of(functools.partial(fn, layer=jax.checkpoint(layer)), *args)
    found = profile.of()
    freeable = sum(block.repeats * block.freed_bytes for block in found.blocks)
    kept = kept_by_jax(rematerialized(profile, share), *args)
    assert freeable > 0.9 * found.saved_bytes
    expected = found.saved_bytes - share * freeable
    assert expected - freeable / 8 < kept < 1.03 * expected


@pytest.mark.parametrize("options", [{"reverse": True}, {"unroll": 2}])
@pytest.mark.sample("options0")
def test_a_loop_that_is_split_keeps_its_order(options):
    fn, args = functools.partial(scanned, **options), (draw(5, 4, 4), draw(3, 4))
    again = rematerialized(profile_of(fn, *args), 0.5)
    gradients = [jax.grad(each, (0, 1)) for each in (lambda *args: again(*args)[0], fn)]
    assert_close(*run(lambda *args: [each(*args) for each in gradients], *args))


def test_a_loop_without_iterations_is_left_as_it_is():
    args = draw(0, 4, 4), draw(3, 4)
    again = rematerialized(profile_of(scanned, *args), 1)
    assert_close(run(jax.grad(lambda *args: again(*args)[0], 1), *args), np.ones((3, 4), "f"))


def test_a_wide_first_layer_is_no_head():
    def fn(ws, h):
        return jnp.sin(jnp.sin(h @ ws[:4]) @ ws[:, :16]).sum()

    assert profile_of(fn, draw(32, 32), draw(3, 4), has_tail=True).tail is None


def test_a_callback_is_never_run_twice():
    def noted(h, w):
        jax.debug.callback(calls.append, h.sum())
        return layer(layer(h, w), w)

    calls, args = [], (draw(2, 4, 4), draw(3, 4))
    for fn in (unrolled, scanned):
        again = rematerialized(profile_of(functools.partial(fn, layer=noted), *args), 1)
        jax.block_until_ready(run(jax.grad(lambda *args, f=again: f(*args)[0]), *args))
    jax.effects_barrier()
    assert len(calls) == 4


LABELS = np.random.default_rng(0).integers(0, 64, (3, 14))
nll = optax.softmax_cross_entropy_with_integer_labels
LOSSES = {
    "labels": lambda z, labels: nll(z, labels).mean(where=labels > 9),
    "shifted": lambda z, y: nll(jnp.tanh(z + 1)[:, :-1].reshape(-1, 64), y[:, 1:].ravel()).mean(),
    "one-hot": lambda z, labels: -(jax.nn.one_hot(labels, 64) * jax.nn.log_softmax(z)).sum(),
    "metrics": lambda z, labels: (nll(z, labels).mean() + (z**2).mean(), z.argmax(-1) == labels),
    "pairs": lambda z, _: jax.nn.log_sigmoid(jnp.diff(nll(z, LABELS).sum(1))).sum(),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sample("shifted", "one-hot")
def test_a_sliced_loss_never_has_its_logits_whole(name):
    def fn(table, h, labels):
        return jax.tree.leaves(LOSSES[name](jnp.sin(h) @ table.T, labels))

    def both(fn, *args):
        return jax.grad(lambda *args: ((y := fn(*args))[0], y), (0, 1), has_aux=True)(*args)

    args = draw(64, 4), draw(3, 14, 4), jnp.asarray(LABELS)
    sliced = rematerialized(profile_of(fn, *args, has_tail=True), 0, slices=4)
    eqns = nested(op.eqn for op in trace(lambda *a: jax.tree.leaves(both(sliced, *a)), args).ops)
    assert max(var.aval.size for eqn, _ in eqns for var in eqn.outvars) == 3 * 4 * 64
    found, expected = run(lambda *args: [both(each, *args) for each in (sliced, fn)], *args)
    assert_close(*jax.tree.map(np.float32, [found, expected]))


def test_narrow_floats_are_summed_over_the_slices_in_float32():
    def fn(table, h):
        return nll((h @ table.T).astype(jnp.float32), np.zeros(h.shape[:-1], int)).sum()

    table, h = jnp.zeros((64, 4), jnp.bfloat16), jnp.ones((1, 1024, 4), jnp.bfloat16)
    sliced = rematerialized(profile_of(fn, table, h, has_tail=True), 0, slices=1024)
    np.testing.assert_array_equal(run(jax.grad(lambda w: sliced(w, h)[0]), table)[1], [16] * 4)


def test_a_loss_that_mixes_the_tokens_stays_whole():
    def fn(table, h):
        return jax.nn.logsumexp(h @ table.T, (0, 1)).sum() + jnp.sort(h @ table.T, None)[7]

    args = draw(64, 4), draw(3, 14, 4)
    profile = profile_of(fn, *args, has_tail=True)
    assert not profile.tail.lengths
    assert_close(*run(lambda *a: [rematerialized(profile, 0, 4)(*a)[0], fn(*a)], *args))
