"""JAX's newer forms of its primitives, and primitives that pipeactor has never heard of."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import pipeactor as pa
from pipeactor.ir.batching import can_batch
from pipeactor.ir.builder import trace
from tests.frontend.composition import Composed, check
from tests.frontend.test_closures import RULES, in_a_loop
from tests.oracle import dense, squared_error, value_and_grad
from tests.support import assert_close
from tests.train.test_stacking import (
    BATCH,
    PARAMS,
    by_microbatch,
    clipped,
    in_pieces,
    traced,
    trainer_of,
)

pytestmark = pytest.mark.quick


@pytest.fixture
def newer_forms():
    names = ("jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3")
    before = {name: jax.config.values[name] for name in names if name in jax.config.values}
    for name in before:
        jax.config.update(name, True)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


async def test_a_clipped_cotangent_is_not_stacked(newer_forms, tmp_path):
    def summed(y, targets):
        return jnp.sum((y - targets) ** 2), 0.125

    functions, params = [dense, clipped], PARAMS[:2]
    expected = by_microbatch(functions, params, lambda *a: 8 * summed(*a)[0], *BATCH)
    async with trainer_of(list(map(pa.Layer, functions, params)), summed, stack=8) as trainer:
        found, sizes = await traced(trainer, tmp_path, trainer.value_and_grad, *in_pieces(*BATCH))
    assert sizes == {1}
    assert_close(found, expected, atol=1e-5)


def test_a_boundary_is_seen_inside_a_checkpoint(newer_forms):
    @jax.checkpoint
    def fn(params, x):
        x = pa.boundary(dense(params[0], x))
        return functools.reduce(lambda h, p: dense(p, h), params[1:], x)

    composed = check(fn, PARAMS, BATCH[0], 2)
    assert composed.cut.params.paths([0]) == ["[0]['b']", "[0]['w']"]


@pytest.mark.parametrize("make", RULES)
def test_a_rule_that_reads_a_loops_variable_is_refused(make, newer_forms):
    with pytest.raises(ValueError, match="reads a Python variable"):
        Composed(pa.Model(functools.partial(in_a_loop, make, False), PARAMS[:2]), BATCH[0], 2)
    check(functools.partial(in_a_loop, make, True), PARAMS[:2], BATCH[0], 2)


unknown = Primitive("of_a_later_jax")
unknown.def_impl(lambda x: 2 * x)
unknown.def_abstract_eval(lambda x: x)
mlir.register_lowering(unknown, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
ad.deflinear2(unknown, lambda g, _: [unknown.bind(g)])
batching.primitive_batchers[unknown] = lambda args, axes: (3 * args[0], axes[0])  # differs


def with_unknown(p, x):
    return unknown.bind(dense(p, x))


async def test_an_unknown_primitive_is_neither_split_nor_stacked_nor_batched():
    expected = value_and_grad([with_unknown] * 2, PARAMS[:2], squared_error, *BATCH)
    async with trainer_of([pa.Layer(with_unknown, p) for p in PARAMS[:2]], stack=8) as trainer:
        assert_close(await trainer.value_and_grad(*in_pieces(*BATCH)), expected, atol=1e-5)
        with pytest.raises(ValueError, match=r"not to, in of_a_later_jax.*in with_unknown"):
            await trainer.value_and_grad(*BATCH)
    x = jax.ShapeDtypeStruct((2, 4), np.float32)
    assert can_batch(trace(lambda x: [dense(PARAMS[0], x)], [x]))
    assert not can_batch(trace(lambda x: [with_unknown(PARAMS[0], x)], [x]))
