"""Which operations keep the rows apart, and that those compute the same on microbatches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas as pl

from pipeactor.ir.rows.facts import Origin
from tests.support import assert_close
from tests.whole_batch.cases import normal
from tests.whole_batch.harness import analysed, by_microbatch

# All sizes are alike, so that no rule can tell the axes by their lengths.
W, X = normal(4, 4), normal(4, 4, 4)
PICKS = np.array([2, 0, 3, 3])
KEY = jax.random.key(0)
MESH = jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))


def kernel(x, block=(None, 4, 4), grid=(4,), body=lambda a: a - a.mean()):
    def run(source, target):
        target[...] = body(source[...])

    spec, shape = pl.BlockSpec(block, lambda i: (i, 0, 0)), jax.ShapeDtypeStruct(x.shape, x.dtype)
    call = pl.pallas_call(run, shape, grid=grid, in_specs=[spec], out_specs=spec, interpret=True)
    return call(lax.stop_gradient(x)) * x


def sharded(fn, x_spec, w_spec, out_spec):
    return jax.shard_map(fn, mesh=MESH, in_specs=(w_spec, x_spec), out_specs=out_spec)


def convolve(w, x):
    return lax.conv_general_dilated(x, jnp.stack([w[:, :2]] * 4), (1,), "SAME")


def named(fn, x, **axes):
    return jax.vmap(fn, axis_name="named", **axes)(x)


@jax.custom_jvp
def quantized(w):
    return jnp.round(4 * w) / 4


quantized.defjvp(lambda primals, tangents: (quantized(*primals), *tangents))


def solve_with_a_rule(w, x):
    def scale():
        return 3 + quantized(w) ** 2

    return lax.custom_linear_solve(
        lambda v: v * scale(), x, lambda _, b: b / scale(), symmetric=True
    )


def halved(a):
    """How often it must be halved to be small."""
    return lax.while_loop(lambda c: c[1].max() > 0.1, lambda c: (c[0] + 1, c[1] / 2), (0, a))[0]


APART = {
    "attention": lambda w, x: jax.nn.dot_product_attention(
        *[(x @ w)[:, :, None]] * 3, is_causal=True
    ),
    "convolution": convolve,
    "convolution under vmap": lambda w, x: jax.vmap(convolve, (None, 0))(w, jnp.stack([x, x**2])),
    "pooling": lambda w, x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "SAME"),
    "sorting": lambda w, x: jnp.sort(x, 1).cumsum(2)[:, ::-1] * lax.top_k(x, 2)[0][..., :1],
    "picking": lambda w, x: x[jnp.arange(4), PICKS] + x[np.arange(4), :, PICKS],
    "taking along": lambda w, x: (
        jnp.take_along_axis(x, x.argsort(1), 1) + jnp.asarray(w)[x.argmax(2)]
    ),
    "setting": lambda w, x: x.at[jnp.arange(4), PICKS].set(w).at[:, 1].add(1.0).at[..., 1:3].mul(2),
    "padding": lambda w, x: jnp.roll(jnp.pad(x, ((0, 0), (1, 0), (0, 0))), 2, 1),
    "updating": lambda w, x: lax.dynamic_update_slice(x, x[:, :1], (0, jnp.argmax(w[0]), 0)),
    "the row's number": lambda w, x: x * jnp.arange(len(x))[:, None, None] / len(x),
    "merging": lambda w, x: (x.swapaxes(0, 1).reshape(16, 4) @ w).reshape(2, 32),
    "two views": lambda w, x: jnp.subtract(*jnp.split(jnp.concatenate([x, x**2]) @ w, 2)),
    "a view": lambda w, x: jnp.concatenate([x, x**2])[4:],
    "a transform": lambda w, x: jnp.abs(jnp.fft.rfft(x)),
    "a solve": lambda w, x: jnp.linalg.solve(x + 5 * jnp.eye(4), x @ w),
    "a factorization": lambda w, x: jnp.linalg.cholesky(x @ x.swapaxes(1, 2) + jnp.eye(4)),
    "one solve for all": lambda w, x: jnp.linalg.solve(w + 5 * jnp.eye(4), x[:, 0].T),
    "a solve with a custom derivative": solve_with_a_rule,
    "a mean over a named axis": lambda w, x: named(
        lambda a: a - lax.pmean(a, "named"), x.swapaxes(0, 1), out_axes=1
    ),
    "a draw from each row's key": lambda w, x: jax.vmap(jax.random.gamma)(
        jax.random.split(KEY, 4), jnp.exp(x)
    ),
    "tiling": lambda w, x: jnp.tile(x, (2, 1, 2, 1)) * jnp.tile(x, (1, 2, 1)),
    "copies of the rows": lambda w, x: jnp.tile(x, (3, 1, 1)) @ w,
    "placing several arrays": lambda w, x: jnp.matmul(*jax.device_put((x, w), jax.devices()[0])),
    "an approximate maximum": lambda w, x: (
        x[..., :2] * lax.approx_max_k(lax.stop_gradient(x), 2)[0]
    ),
    "interpolation": lambda w, x: jnp.interp(x, jnp.arange(4.0), w[0]),
    "powers of two": lambda w, x: jnp.ldexp(x, 2) * jnp.ldexp(w, 1),
    "a loop with a counter": lambda w, x: x * jax.vmap(halved)(lax.stop_gradient(x))[:, None, None],
    "a barrier": lambda w, x: jnp.matmul(*lax.optimization_barrier((x, w))),
    "a loop": lambda w, x: lax.fori_loop(0, 3, lambda i, h: jnp.tanh(h @ w) + i, x),
    "a custom derivative": lambda w, x: jnp.logaddexp(jax.nn.relu(x), w[0]),
    "a kernel": lambda w, x: kernel(x),
    "a kernel under vmap": lambda w, x: jax.vmap(lambda a: kernel(a[None], grid=(1,)))(x),
    "shards of the features": sharded(
        lambda w, x: lax.psum(x @ w, "model"), P(None, None, "model"), P("model"), P()
    ),
    "shards of the rows": sharded(lambda w, x: x @ w, P("model"), P(), P("model")),
    "shards of the rows and of gathered weights": sharded(
        lambda w, x: x @ lax.all_gather(w, "model", tiled=True), *[P("model")] * 3
    ),
    "shards of the rows, and a sum along another axis": jax.shard_map(
        lambda w, x: lax.psum(x @ lax.all_gather(w, "data", axis=1, tiled=True), "model"),
        mesh=jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2),
        in_specs=(P("model", "data"), P("data", None, "model")),
        out_specs=P("data"),
    ),
}
MIXING = {
    "a mean": lambda w, x: x - x.mean(0),
    "a transpose": lambda w, x: x + x.swapaxes(0, 1),
    "pairs": lambda w, x: jnp.einsum("aij,bij->ab", x, x),
    "a slice": lambda w, x: x[:2],
    "a stride": lambda w, x: x[::2],
    "a reversal": lambda w, x: x[::-1],
    "a roll": lambda w, x: jnp.roll(x, 1, 0),
    "a sort": lambda w, x: jnp.sort(x, 0),
    "a running sum": lambda w, x: x.cumsum(0),
    "a shuffle": lambda w, x: x[PICKS, jnp.arange(4)].T[PICKS],
    "a shifted arange": lambda w, x: x[jnp.arange(4) - 1, PICKS],
    "groups": lambda w, x: x.reshape(2, 2, 4, 4).sum(1),
    "a window": lambda w, x: lax.reduce_window(x, 0.0, lax.add, (2, 1, 1), (1, 1, 1), "SAME"),
    "a scan": lambda w, x: lax.scan(lambda c, a: (c + a, c), w, x)[1],
    "a branch": lambda w, x: lax.cond(x[0, 0, 0] > 0, jnp.sin, jnp.cos, x),
    "a factorization of the batch": lambda w, x: jnp.linalg.qr(x[:, 0])[0],
    "singular values": lambda w, x: jnp.linalg.svd(x[:, 0], compute_uv=False),
    "a solve along the rows": lambda w, x: lax.linalg.triangular_solve(w, x[:, 0], left_side=True),
    "a mean over named rows": lambda w, x: named(lambda a: a - lax.pmean(a, "named"), x),
    "a maximum over named rows": lambda w, x: named(
        lambda a: lax.pmax(a, "named"), x, out_axes=None
    ),
    "a gamma draw": lambda w, x: jax.random.gamma(KEY, jnp.exp(x)),
    "a Poisson draw": lambda w, x: jax.random.poisson(KEY, jnp.exp(x)),
    "a callback": lambda w, x: jax.pure_callback(np.sin, x, x),
    "a kernel on two rows": lambda w, x: kernel(x, (2, 4, 4), (2,)),
    "a kernel that knows its row": lambda w, x: kernel(x, body=lambda a: a * pl.program_id(0)),
    "shards of the rows that read their place": sharded(
        lambda w, x: x + lax.axis_index("model"), P("model"), P(), P("model")
    ),
    "shards of the rows with weights of their own": sharded(
        lambda w, x: x * w.sum(), *[P("model")] * 3
    ),
    "a sum over shards of the rows": sharded(
        lambda w, x: x + lax.psum(x, "model"), P("model"), P(), P("model")
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", APART)
def test_an_operation_that_keeps_the_rows_apart_runs_on_microbatches(name):
    def with_gradients(fn):
        def both(w, x):
            y, pullback = jax.vjp(fn, w, x)
            return y, pullback(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

        return jax.jit(both)(W, X)

    split = by_microbatch(APART[name], W, X, 2 if "shards" in name else 3)
    assert_close(with_gradients(split), with_gradients(APART[name]), rtol=1e-4, atol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("name", MIXING)
def test_an_operation_that_mixes_the_rows_is_found(name):
    _, fact = analysed(MIXING[name], W, X)
    assert fact.kind is Origin.MIXED
    assert "test_rules.py" in fact.mixing.line or "shards" in name


def flash_attention():
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    return functools.partial(flash_attention, causal=True), (4, 2, 128, 128)


def cudnn_attention():
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    return attend, (4, 128, 2, 64)


@pytest.mark.parametrize("make", [flash_attention, cudnn_attention])
def test_attention_kernels_are_traced_for_a_microbatch_both_ways(make, monkeypatch):
    module = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{module}.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(f"{module}.check_is_flash_attention", lambda *_, **__: None)
    attend, shape = make()
    x = np.zeros(shape, jnp.bfloat16)
    split = by_microbatch(lambda w, x: attend(x, x, x), W, x, 2)
    text = str(jax.make_jaxpr(jax.grad(lambda x: split(W, x).sum().astype(float)))(x))
    calls = [line for line in text.splitlines() if "pallas_call[" in line or "_wrapper[" in line]
    assert len(calls) >= 4
    assert all("[2," in line and "[4," not in line for line in calls)
