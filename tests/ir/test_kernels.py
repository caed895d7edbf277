"""Fused GPU kernels cost what their products do. They are only traced, which needs no GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest

import pipeactor as pa
from pipeactor.ir import cost

QUERY, KEY = (jax.ShapeDtypeStruct((2, 1024, heads, 64), jnp.bfloat16) for heads in (8, 2))
PRODUCTS = 2 * (2 * 2 * 8 * 1024 * 1024 * 64)  # the scores, and their product with the values

attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


@pytest.fixture(autouse=True)
def as_if_cudnn_were_installed(monkeypatch):
    module = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{module}.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(f"{module}.check_is_flash_attention", lambda *_, **__: None)


def assert_costs(fn, shapes, flops):
    counted = sum(map(cost.flops, jax.make_jaxpr(fn)(*shapes).eqns))
    assert counted == pytest.approx(flops, rel=0.05)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 1),
        ({"is_causal": True}, 1 / 2),
        ({"is_causal": True, "local_window_size": (127, 0)}, 1 / 8),
    ],
)
def test_attention_costs_the_scores_that_it_computes(options, share):
    assert_costs(functools.partial(attend, **options), [QUERY, KEY, KEY], share * PRODUCTS)


def test_attention_with_its_gradient_costs_seven_products():
    def both_passes(query, key, value):
        out, pullback = jax.vjp(attend, query, key, value)
        return pullback(out)

    assert_costs(both_passes, [QUERY, KEY, KEY], 7 * PRODUCTS / 2)


def test_a_scaled_matmul_costs_its_product():
    operands = [jax.ShapeDtypeStruct((3, n, 512), jnp.float8_e4m3fn) for n in (256, 128)]
    scales = [jax.ShapeDtypeStruct((3, n, 16), jnp.float8_e8m0fnu) for n in (256, 128)]
    assert_costs(jax.nn.scaled_matmul, operands + scales, 2 * 3 * 256 * 128 * 512)


def test_a_cut_weighs_attention():
    def model(weights, x):  # one attention is as much work as 32 of these products
        x = x @ weights[0]
        x = attend(x, x, x)
        for weight in weights[1:]:
            x = x @ weight
        return x

    weights = [jnp.eye(64, dtype=jnp.bfloat16)] * 9
    cut = pa.explain(pa.Model(model, weights), jnp.zeros(QUERY.shape, QUERY.dtype), stages=2)
    assert cut.stages[0].leaves == ["[0]"]
