import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor.compute.compiler import Compiler
from pipeactor.compute.keys import Keys
from pipeactor.compute.placement import Placement

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def placement():
    return Placement(jax.devices()[:1])


def test_equal_programs_are_compiled_once(placement):
    first, second = (placement.compile(lambda x: [x * 2], [X]) for _ in range(2))
    assert first is second
    assert placement.compile(lambda x: [x * 2], [X], donate=[0]) is not first


def _large(value):
    table = np.arange(10_000, dtype=np.float32)
    table[5000] = value
    return lambda x: [jnp.take(table, x.astype(int) + 5000)[0]]


def _small(value):
    return lambda x: [(x + np.array([value, 0, 1, 2], np.float32))[0]]


def _callback(value):
    return lambda x: [jax.pure_callback(lambda _: np.float32(value), x[0], x)]


def _on_device(value):
    table = jnp.asarray(np.full(100, value, np.float32))
    return lambda x: [table[x[0].astype(int)]]


@pytest.mark.parametrize("make", [_large, _small, _callback, _on_device])
def test_programs_that_differ_in_what_they_close_over_stay_apart(placement, make):
    values = [1.0, float(np.nextafter(np.float32(1), np.float32(2)))]
    assert [float(placement.compile(make(v), [X])(X)[0]) for v in values] == values


def test_programs_that_differ_in_a_weak_type_stay_apart(placement):
    weak = placement.compile(lambda: [jnp.asarray(1.0)], [])
    strong = placement.compile(lambda: [jnp.asarray(1.0, np.float32)], [])
    assert (weak()[0].weak_type, strong()[0].weak_type) == (True, False)


def test_programs_compile_at_the_same_time(monkeypatch):
    both, compile = threading.Barrier(2, timeout=20), jax.stages.Lowered.compile

    def meet(lowered):
        both.wait()
        return compile(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", meet)
    compiler, x = Compiler(2), X.astype(np.float64) + 1e-12
    with jax.enable_x64(True):
        with compiler.at_once():
            begun = [compiler.begin(jax.jit(f).trace(x), {}) for f in (jnp.negative, jnp.abs)]
        np.testing.assert_array_equal([each.result()(x) for each in begun], [-x, x])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_compilation_is_raised_and_tried_again(monkeypatch, threads):
    def fail(lowered):
        raise MemoryError

    compiler, traced = Compiler(threads), jax.jit(jnp.negative).trace(X)
    with monkeypatch.context() as patch, pytest.raises(MemoryError), compiler.at_once():
        patch.setattr(jax.stages.Lowered, "compile", fail)
        compiler.begin(traced, {})
    np.testing.assert_array_equal(compiler.begin(traced, {}).result()(X), -X)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("seed", [0, -5, 2**64 - 1, 123456789012])
def test_an_init_key_is_the_one_that_jax_derives(seed, impl):
    Keys(seed).for_call(0)  # what is compiled for one kind of key must not serve another
    with jax.default_prng_impl(impl):
        expected = jax.random.key(0)
        for word in (*divmod(seed % 2**64, 2**32), 0, 0, 7):
            expected = jax.random.fold_in(expected, np.uint32(word))
        assert Keys(seed).for_init(7) == expected


def test_a_program_that_nobody_holds_is_freed_and_one_that_ignores_an_argument_traces_once():
    device, traces = jax.devices()[0], []

    def first(a, b):
        traces.append(None)
        return [a + 1]

    def count_after(offset):
        Placement([device]).compile(lambda a: [a + offset], [np.float32(0)])
        gc.collect()
        return len(device.client.live_executables())

    assert count_after(1.5) >= count_after(2.5)
    Placement([device]).compile(first, [np.float32(0)] * 2)
    assert len(traces) == 1
