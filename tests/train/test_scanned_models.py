"""A scanned model with a tied table puts off its weight gradient, and sends no row of zeros."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pipeactor as pa
from pipeactor.compute.programs import Program
from pipeactor.ir.builder import trace
from pipeactor.ir.gradients.scan_fission import fission
from pipeactor.ir.primitives import CALLS, REMAT, name_of, nested
from pipeactor.runtime.stage import sparse_rows
from tests import oracle
from tests.planner import models
from tests.planner.models import OPTIMIZER, gradient, text, trainer_of
from tests.support import assert_close


def with_bias(w, h):
    return models.block(w, h) + w["up"][0]


def recurrent(w, h):
    return jax.lax.scan(lambda h, _: (models.block(w, h), None), h, length=2)[0]


@pytest.mark.parametrize("block, first", [(models.block, 2), (jax.checkpoint(models.block), 3)])
def test_the_first_loop_has_none_of_the_weights_products(block, first):
    def backward(blocks, h):
        y, pull = jax.vjp(
            lambda w, h: jax.lax.scan(lambda h, w: (block(w, h), 0), h, w)[0], blocks, h
        )
        of_blocks, of_h = pull(y)
        return [of_h, *of_blocks.values()]

    def products(ops):
        return sum(name_of(eqn) == "dot_general" for eqn, _ in nested(op.eqn for op in ops))

    blocks, h = models.weights()["blocks"], jnp.ones((5, models.WIDTH))
    graph = trace(backward, [blocks, h], CALLS | REMAT)
    divided = fission(graph, graph.outputs[:1])
    assert products(divided.ops_for(divided.outputs[:1])) == 2 + first
    assert products(divided.ops_for(divided.outputs)) == products(graph.ops) == 4 + first
    assert_close(divided(*jax.tree.leaves(blocks), h), backward(blocks, h), atol=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("schedule", ["zb-h2", "zb-v", "dualpipe-v"])
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("block", [with_bias, recurrent])
@pytest.mark.sample("with_bias-False-zb-h2", "with_bias-True-zb-v")
async def test_a_step_with_divided_loops_is_that_of_one_process(block, remat, schedule):
    fn, params, ids = functools.partial(models.scanned, block=block), models.weights(), text()
    losses, _, expected = oracle.train(lambda p: gradient(fn, p, ids), params, OPTIMIZER, 2)
    async with trainer_of(pa.Model(fn, params, remat=remat), ids, schedule=schedule) as trainer:
        assert_close([(await trainer.step(ids, ids)).loss for _ in range(2)], losses)
        assert_close(await trainer.params(), expected, atol=1e-5)


async def received(trainer):
    last = (await trainer.stats())[-1]
    return last.bytes_pulled + last.bytes_inline


async def test_an_embedding_sends_only_the_rows_that_its_batch_has():
    params, ids = models.weights(vocabulary=1 << 16), text(4, 16, vocabulary=1 << 16)
    ids[0, :2] = 0, (1 << 16) - 1
    grad = functools.partial(gradient, models.scanned, ids=ids)
    losses, _, expected = oracle.train(grad, params, OPTIMIZER, 2)
    options = {"schedule": "1f1b", "launcher": pa.Local()}
    async with trainer_of(pa.Model(models.scanned, params), ids, **options) as trainer:
        assert_close(await trainer.value_and_grad(ids, ids), grad(params))
        before = await received(trainer)
        assert_close([(await trainer.step(ids, ids)).loss for _ in range(2)], losses)
        assert 0 < await received(trainer) - before < params["table"].nbytes / 20
        assert_close(await trainer.params(), expected, atol=1e-5)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h2"])
async def test_a_lookup_in_a_cast_table_makes_no_table_of_zeros(schedule, monkeypatch):
    def embed(table, ids):
        return jnp.take(table.astype(jnp.bfloat16), ids, 0, fill_value=1).astype(jnp.float32)

    def compile(program, args, usual=Program.compile):
        if program.donate:
            made.extend(
                v.aval.shape for e in jax.make_jaxpr(program.fn)(*args).eqns for v in e.outvars
            )
        return usual(program, args)

    made, table, ids = [], models.weights()["table"], text(4, 16)
    ids[:, 0], ids[0, 1] = 7, len(table)  # one that repeats, and one past the end
    functions, params = [embed, oracle.dense], [table, *oracle.dense_params(1, models.WIDTH)]
    layers, options = list(map(pa.Layer, functions, params)), {"launcher": pa.InProcess()}
    batch, loss = (ids, np.ones((4, 16, models.WIDTH), np.float32)), oracle.squared_error
    monkeypatch.setattr(Program, "compile", compile)
    async with pa.Trainer(
        layers, loss, OPTIMIZER, stages=2, schedule=schedule, **options
    ) as trainer:
        found = await trainer.value_and_grad(*batch)
    assert_close(found, oracle.value_and_grad(functions, params, loss, *batch), atol=1e-4)
    assert made.count(table.shape) == 1  # the new accumulator


@pytest.mark.parametrize("count", [0, 1, 64, 500, 512, 2048])
def test_compressed_rows_add_up_to_the_same_bits(count):
    dense = np.zeros((2048, 4, 32), np.float32)
    dense[np.random.default_rng(0).permutation(2048)[:count], 1, 3] = np.arange(count) + 1.0
    dense[dense == 1] = np.nan
    sent = sparse_rows.compressed(jnp.asarray(dense))
    assert isinstance(sent, sparse_rows.SparseRows) == (count <= 1000)
    total = sparse_rows.add(jnp.ones(dense.shape), *sent) if count <= 1000 else sent + 1
    np.testing.assert_array_equal(total, dense + 1)
