"""A sliced graph equals the function on whole arrays, and keeps the slices apart where it can."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pipeactor.ir.builder import trace
from pipeactor.ir.primitives import CALLS
from pipeactor.ir.regions import Slicing
from pipeactor.ir.slicing import slice_graph

W = np.random.default_rng(0).normal(size=(5, 4, 6)).astype(np.float32)
SLICING = Slicing(0, (0, 2, 3, 5))


def sliced(fn, slicing=SLICING, inline=CALLS):
    """Checks the numbers, and gives the graph."""
    graph = trace(lambda w: [fn(w)], [W], inline)
    result = slice_graph(graph, {graph.inputs[0]: slicing})
    pieces = np.split(W, slicing.bounds[1:-1], slicing.axis)
    run = result.function(result.inputs, result.outputs)
    outputs, expected = jax.jit(lambda: (run(*pieces), fn(jnp.asarray(W))))()
    out = result.slicings.get(graph.outputs[0])
    actual = np.concatenate(outputs, out.axis) if out else outputs[0]
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    return result


def iterate(w):
    return lax.fori_loop(0, 3, lambda _, x: x @ w.mT @ w / 9 + 1, jnp.ones_like(w))


APART = {
    "elementwise": lambda w: jnp.where(w > 0, jnp.tanh(w) ** 2, 0.5).clip(0, 1).astype("bfloat16"),
    "broadcast": lambda w: w * jnp.arange(5.0)[:, None, None] + np.arange(6, dtype="f4"),
    "constant": lambda w: w + W[::-1],
    "transpose and reshape": lambda w: w.reshape(20, 6).reshape(5, 2, 12).transpose(1, 0, 2),
    "other axes": lambda w: w.sum(1) + w.argmax(1) + jnp.sort(w).cumsum(2)[:, -1, ::-1],
    "join and pad": lambda w: jnp.pad(
        jnp.stack([w, jnp.tile(w[:, :2], (1, 2, 1))]), ((1, 0), (0, 0), (0, 1), (0, 0))
    ),
    "dots": lambda w: jnp.einsum("ab,lbc,ldc->dla", W[0, :, :4], w, w),
    "linear algebra": lambda w: jnp.linalg.cholesky(w @ w.mT) @ jnp.linalg.qr(w)[1],
    "indexing": lambda w: jnp.take_along_axis(w, w.argsort(2), 2)[:, np.array([3, 1])],
    "a range of layers": lambda w: jnp.split(w[1:], 2)[0],
    "one layer": lambda w: w[3] + 1,
    "loop": iterate,
    "scan over another axis": lambda w: lax.scan(
        lambda c, x: (c + x, c), w[:, 0], w.swapaxes(0, 1)
    )[1],
    "map over the layers": lambda w: lax.map(lambda x: x @ x.T, w),
    "cond": lambda w: lax.cond(jnp.sin(1.0) > 0, lambda: w * 2, lambda: jnp.zeros_like(w)),
    "noise": lambda w: w + jax.random.normal(jax.random.key(1), w.shape),
}


@pytest.mark.parametrize("name", APART)
def test_slices_stay_apart(name):
    graph = sliced(APART[name])
    assert not graph.joined
    reached = [graph.dependents([value]) for value in graph.inputs]
    assert sum(map(len, reached)) == len(set().union(*reached))


@pytest.mark.quick
@pytest.mark.parametrize("name", ["loop", "noise", "broadcast"])
def test_nothing_is_made_whole_even_inside_calls(name):
    graph = sliced(APART[name], inline=())
    assert W.shape not in [graph.avals[value].shape for op in graph.ops for value in op.outs]


def test_another_axis():
    assert not sliced(lambda w: APART["noise"](w).sum(0), Slicing(1, (0, 1, 4))).joined


REDUCED = {
    "norm": (lambda w: w / jnp.linalg.norm(w), ()),
    "max": (lambda w: abs(w).max((0, 2)), (4,)),
    "all": (lambda w: (w < 2).all(), ()),
    "contraction": (lambda w: jnp.einsum("lab,lac->bc", w, w), (6, 6)),
    "flattened": (lambda w: jnp.vdot(w, w), ()),
}


@pytest.mark.parametrize("name", REDUCED)
def test_a_reduction_joins_only_partial_results(name):
    fn, shape = REDUCED[name]
    graph = sliced(fn)
    assert not graph.gathers
    assert [graph.avals[value].shape for value in graph.joined] == [shape] * 3


GATHERED = {
    "cumsum": lambda w: w.cumsum(0) + w,
    "rev": lambda w: w[::-1],
    "argmax": lambda w: w.argmax(0),
    "dot_general": lambda w: jnp.einsum("lab,mab->lm", w, w),
    "reshape": lambda w: w.reshape(4, 30),
    "scan": lambda w: lax.scan(lambda c, x: (c * x, c), W[0], w)[1],
    "qr": lambda w: jnp.linalg.qr(w[:, 0])[0],
    "random_poisson": lambda w: jax.random.poisson(jax.random.key(0), abs(w)),
    "fft": lambda w: jnp.fft.fftn(w).real,
}


@pytest.mark.parametrize("primitive", GATHERED)
def test_what_mixes_slices_is_named_and_still_right(primitive):
    assert [gather.reader for gather in sliced(GATHERED[primitive]).gathers] == [primitive]


def test_a_custom_derivative_is_kept_whole():
    graph = sliced(jax.nn.relu, inline={"jit"})
    assert [gather.reader for gather in graph.gathers] == ["custom_jvp_call"]
