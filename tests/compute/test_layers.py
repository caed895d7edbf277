"""What a layer sees does not depend on the cut."""

import functools
import sys
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pipeactor as pa
from tests.support import assert_close, assert_same_bits

pytestmark = pytest.mark.quick


def pipeline(*layers, stages=None, **options):
    return pa.Pipeline(layers, stages=stages or len(layers), launcher=pa.InProcess(), **options)


@pytest.mark.parametrize("stages", [1, 2, 3])
async def test_weak_types_dict_order_and_skip_connections_survive_any_cut(stages):
    functions = [
        lambda p, x: {"z": x["scale"] * 2, "skip": x["half"], "a": 3, "big": jnp.full(10**5, 0.5)},
        lambda p, x: {**x, "order": "".join(x)},
        lambda p, x: (x["skip"] * x["z"] * x["a"] + x["big"][:2], x["order"]),
    ]
    async with pipeline(*map(pa.Layer, functions), stages=stages) as pipe:
        y, order = await pipe({"scale": 1.5, "half": np.ones(2, np.float16)})
    assert_same_bits(y, np.full(2, 9.5, np.float16))
    assert order == "zskipabig"


async def test_a_stage_compiles_once_per_signature():
    traces, programs = [], []

    def counted(p, x):
        traces.append(x[1])
        return x[0] + p, x[1]

    def on_compile(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            programs.append(event)

    async with pipeline(*[pa.Layer(counted, np.float32(1))] * 3, stages=1) as pipe:
        jax.monitoring.register_event_duration_secs_listener(on_compile)
        try:
            for x in [(1, "a"), (2, "a"), (3, "b"), (np.ones(2), "a"), (4, "a"), (np.ones(2), "a")]:
                assert_close((await pipe(x))[0], x[0] + 3)
        finally:
            jax.monitoring.unregister_event_duration_listener(on_compile)
    assert traces == ["a"] * 3 + ["b"] * 3 + ["a"] * 3
    assert len(programs) == 2  # those for "a" and for "b" are equal


async def test_numpy_keeps_its_dtype_until_a_jitted_layer_takes_it():
    report = pa.Layer(lambda p, x: (x, f"{type(x).__name__} {x.dtype}"), jit=False)
    async with pipeline(
        pa.Layer(lambda p, x: x, jit=False), report, pa.Layer(lambda p, x: x)
    ) as pipe:
        y, seen = await pipe(np.arange(100_000))
        assert (seen, y.dtype) == ("ndarray int64", np.int32)
        with pytest.raises(pa.StageError, match=f"{2**40} does not fit int32") as raised:
            await pipe(np.array([1, 2**40]))
        assert raised.value.layer == 2
    async with pipeline(pa.Layer(lambda p, x: x)) as pipe:
        for large in (2**31, -(2**70)):
            with pytest.raises(pa.StageError, match="OverflowError"):
                await pipe(large)


async def test_keys_depend_on_the_seed_the_layer_and_the_call_alone():
    def noisy(p, x, *, key, train):
        assert train is False
        return (*x, p, jax.random.normal(key))

    layers = [pa.Layer(noisy, init=lambda key: jax.random.normal(key))] * 2

    async def draw(stages, seed):
        async with pipeline(*layers, stages=stages, seed=seed) as pipe:
            keyed = [await pipe((), key=key) for key in (jax.random.key(5), jax.random.PRNGKey(5))]
            with pytest.raises(TypeError, match="key must be"):
                await pipe((), key=5)
            return np.array([await pipe(()), await pipe(()), *keyed])

    one, two, reseeded = await draw(1, 0), await draw(2, 0), await draw(1, 1)
    np.testing.assert_array_equal(one, two)
    assert len(set(one[:3].ravel())) == 2 + 3 * 2
    np.testing.assert_array_equal(one[2], one[3])
    assert (one[:2] != reseeded[:2]).all()
    np.testing.assert_array_equal(one[2, 1::2], reseeded[2, 1::2])


async def test_tied_leaves_start_from_the_earliest_and_must_agree():
    def scale(value):
        return pa.Layer(lambda p, x: x * p["w"], {"w": pa.Shared("w", value)})

    async with pipeline(scale(np.float32(3)), scale(np.float32(5)), scale(np.float32(7))) as pipe:
        assert await pipe(1.0) == 27
        assert await pipe.params() == [{"w": 3}] * 3
    with pytest.raises(ValueError, match=r"tied as 'w'.*float32\[2\].*layer 1.*float32\[3\]"):
        await pipeline(scale(np.ones(2)), scale(np.ones(3))).start()


async def test_the_callers_arrays_are_not_shared_with_the_stage():
    weights = np.ones(1024, np.float32)
    async with pipeline(pa.Layer(lambda p, x: p.sum() * x, weights)) as pipe:
        weights[:] = 0
        assert await pipe(1) == 1024


async def test_an_equinox_module_is_valid_params():
    mlp, x = eqx.nn.MLP(3, 2, 8, 2, key=jax.random.key(0)), np.ones(3, "f4")
    async with pipeline(pa.Layer(lambda module, x: module(x), mlp)) as pipe:
        assert_close(await pipe(x), mlp(x))
        assert_close((await pipe.params())[0](x), mlp(x))


async def test_a_layer_that_mutates_params_is_pointed_to_state():
    from flax import nnx

    def assign(p, x):
        p["calls"] = p["calls"] + 1
        return x

    def in_place(p, x):
        p["calls"] += 1
        return x

    for layer in (
        pa.Layer(lambda module, x: module(x), nnx.BatchNorm(2, rngs=nnx.Rngs(0))),
        pa.Layer(assign, {"calls": np.zeros(1)}),
        pa.Layer(assign, {"calls": 0}, jit=False),
        pa.Layer(in_place, {"calls": np.zeros(1)}, jit=False),
    ):
        async with pipeline(layer) as pipe:
            for _ in range(2):
                with pytest.raises(pa.StageError, match=r"Layer\(state=...\)"):
                    await pipe(np.ones((4, 2)))


async def test_any_exception_becomes_a_stage_error_that_names_the_layer():
    class PickyError(Exception):
        def __init__(self, code, *, detail):
            super().__init__(f"code {code}: {detail}")
            self.code = code

    def fail(_, how):
        if how == "picky":
            raise PickyError(3, detail="picky")
        if how == "unpicklable":
            raise RuntimeError("unpicklable", threading.Lock())
        if how == "exit":
            sys.exit("exit")
        return how

    for jit in (True, False):
        layers = pa.Layer(lambda p, x: x), pa.Layer(fail, name="fussy", jit=jit)
        async with pipeline(*layers, stages=1) as pipe:
            causes = {}
            for how in ("picky", "unpicklable", "exit"):
                with pytest.raises(pa.StageError, match=rf"layer 1 \(fussy\).*{how}") as raised:
                    await pipe(how)
                assert raised.value.layer == 1
                causes[how] = raised.value.__cause__
            assert await pipe("fine") == "fine"
        assert isinstance(causes["picky"], PickyError) and causes["picky"].code == 3
        assert "unpicklable" in str(causes["unpicklable"])


async def test_an_error_inside_a_running_program_fails_only_its_request():
    layer = pa.Layer(lambda p, x: eqx.error_if(x, x < 0, "negative input"))
    async with pipeline(layer, pa.Layer(lambda p, x: x + 1)) as pipe:
        with pytest.raises(pa.StageError, match="negative input") as raised:
            await pipe(np.float32(-1))
        assert raised.value.layer == 0
        assert await pipe(np.float32(1)) == 2


async def test_a_keyword_that_partial_has_set_is_left_alone():
    def report(_, x, *, train):
        return str(train)

    async with pipeline(pa.Layer(functools.partial(report, train="mine"))) as pipe:
        assert await pipe(0) == "mine"
