"""The caller traces a `Model` once for each shape, and the stages get only graphs."""

import asyncio
import os
import threading

import jax
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.core import pickling
from tests.frontend.composition import Composed, assert_close, cut_model
from tests.oracle import batch, dense, dense_params, squared_error

PARAMS = dense_params(3)
X, TARGETS = batch(8)


def chain(params, x):
    for p in params:
        x = dense(p, x)
    return x


@pytest.mark.quick
async def test_one_trace_for_each_shape_of_a_function_that_cannot_be_pickled():
    traces, lock = [], threading.Lock()

    def fn(params, x):
        with lock:
            traces.append((os.getpid(), len(x)))
        if len(x) == 5:
            raise KeyError("five rows")
        return chain(params, x)

    options = {"stages": 2, "example": X, "microbatches": 4}
    async with pa.Trainer(pa.Model(fn, PARAMS), squared_error, optax.sgd(0), **options) as trainer:
        for rows in (8, 6, 8, 6):
            loss = (await trainer.step(X[:rows], TARGETS[:rows])).loss
            assert_close(loss, squared_error(chain(PARAMS, X[:rows]), TARGETS[:rows]))
            assert_close(await trainer(X[:rows]), chain(PARAMS, X[:rows]))
        assert traces == [(os.getpid(), 8), (os.getpid(), 6)]

        with pytest.raises(pa.StageError, match=r'(?s)five rows.*raise KeyError\("five') as raised:
            await trainer(X[:5])
        assert isinstance(raised.value.__cause__, KeyError)
        assert_close(await trainer(X), chain(PARAMS, X))


async def test_later_traces_and_cuts_see_the_function_as_it_was_at_the_start():
    scale, offset, config, log = 2.0, np.ones(4, np.float32), {"power": 2}, []

    def fn(params, x):
        log.append(len(x))
        return chain(params, (x * scale + offset) ** config["power"])

    expected, options = fn(PARAMS, X), {"stages": 2, "example": X, "launcher": pa.InProcess()}
    async with pa.Trainer(pa.Model(fn, PARAMS), squared_error, optax.sgd(0), **options) as trainer:
        scale, offset[:], config["power"] = 3.0, 5, 3
        assert_close(await trainer(X[:3]), expected[:3])
        assert log == [8, 8, 3]
        await trainer.resize(3)
        assert_close(await trainer(X), expected)


def test_a_function_that_pickles_but_does_not_load_is_traced_as_it_is():
    class Fragile:
        def __reduce__(self):
            return int, ("no number",)

        def apply(self, params, x):
            return chain(params, x)

    composed = Composed(pa.Model(Fragile().apply, PARAMS), X, 2)
    assert_close(composed(PARAMS, X[:3]), chain(PARAMS, X[:3]))


def test_a_rule_that_reads_a_loops_variable_is_refused_on_a_later_path_too():
    def fn(params, x):
        for scale, p in enumerate(params):
            f = jax.custom_vjp(lambda h: h)
            f.defvjp(lambda h: (h, None), lambda _, g: (g * scale,))  # noqa: B023
            x = dense(p, x) if len(x) == 8 else f(dense(p, x))
        return x

    with pytest.raises(ValueError, match="reads a Python variable"):
        Composed(pa.Model(fn, PARAMS), X, 2)(PARAMS, X[:3])


def test_settings_that_change_between_the_cut_and_the_start_reach_the_trace():
    composed = Composed(pa.Model(chain, PARAMS), X, 2)
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in str(jax.make_jaxpr(composed)(PARAMS, X))


def test_a_stage_is_sent_neither_the_function_nor_what_it_only_refers_to():
    class Net:
        unused = os.urandom(1 << 20)

        def apply(self, params, x):
            return chain(params, x)

    prepared = cut_model(pa.Model(Net().apply, PARAMS), X, 3)
    assert len(pickling.dumps((prepared.layers, prepared.graphs))) < 1 << 14


@pytest.mark.full
async def test_a_trace_that_does_not_end_leaves_the_callers_loop_free():
    release = threading.Event()

    def fn(params, x):
        if len(x) == 3:
            release.wait()
        return chain(params, x)

    async with pa.Pipeline(pa.Model(fn, PARAMS), stages=2, example=X) as pipe:
        try:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pipe(X[:3]), 0.2)
        finally:
            release.set()
        assert_close(await pipe(X[:3]), chain(PARAMS, X[:3]))
