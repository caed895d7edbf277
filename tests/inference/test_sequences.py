import asyncio
import threading

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa


def running_sum(_, x, *, state):
    return state + x, state + x


def history(_, x, *, state):
    state.append(int(x))
    return list(state), state


def pipeline(*layers, **options):
    return pa.Pipeline(layers, stages=len(layers), launcher=pa.InProcess(), **options)


async def test_each_sequence_has_its_own_state_and_a_plain_call_drops_the_update():
    layers = (
        pa.Layer(running_sum, state=lambda: jnp.int32(0)),
        pa.Layer(history, state=[], jit=False),
    )
    async with pipeline(*layers, max_in_flight=3) as pipe:
        async with pipe.sequence() as a, pipe.sequence() as b:
            results = await asyncio.gather(*(call(n) for n in range(1, 6) for call in (a, pipe, b)))
            assert results[-3:] == [[1, 3, 6, 10, 15], [5], [1, 3, 6, 10, 15]]
            assert [rank.sequences for rank in await pipe.stats()] == [2, 2]
        assert [rank.sequences for rank in await pipe.stats()] == [0, 0]
        with pytest.raises(pa.PipelineClosed):
            await a(1)


async def test_state_may_grow_and_may_be_returned():
    def cache(_, x, *, state):
        state = {"seen": jnp.concatenate([state["seen"], x]), "same": state["same"]}
        return (state["seen"], state["same"]), state

    layer = pa.Layer(cache, state={"seen": np.zeros(0, "f4"), "same": np.ones(100_000, "f4")})
    async with pipeline(layer, pa.Layer(lambda p, x: (x[0], x[1].sum()))) as pipe:
        async with pipe.sequence() as seq:
            results = await asyncio.gather(*(seq(np.full(1, n, "f4")) for n in range(3)))
    assert [(list(seen), total) for seen, total in results] == [
        (list(range(n + 1)), 100_000) for n in range(3)
    ]


@pytest.mark.parametrize("how", ["error", "cancel", "timeout"])
async def test_after_a_call_goes_wrong_later_calls_raise(how):
    entered, go = threading.Event(), threading.Event()

    def trouble(_, x):
        if x == 3:
            entered.set()
            go.wait(60)
            if how == "error":
                raise ValueError("three")
        return x

    layers = (
        pa.Layer(lambda p, x, *, state: (state + x,) * 2, state=0, jit=False),
        pa.Layer(trouble, jit=False),
    )
    async with pipeline(*layers, timeout=2 if how == "timeout" else None) as pipe:
        async with pipe.sequence() as seq:
            assert await seq(1) == 1
            wrong, behind = asyncio.create_task(seq(2)), asyncio.create_task(seq(4))
            await asyncio.to_thread(entered.wait)
            if how == "cancel":
                wrong.cancel()
            if how != "error":
                await asyncio.wait([wrong])
            go.set()
            expected = {"error": pa.StageError, "timeout": pa.StageTimeout}
            with pytest.raises(expected.get(how, asyncio.CancelledError)):
                await wrong
            for later in (behind, seq(8)):
                with pytest.raises(pa.PipelineError, match="earlier call"):
                    await later
        async with pipe.sequence() as seq:
            assert await seq(1) == 1
        assert [rank.sequences for rank in await pipe.stats()] == [0, 0]


async def test_a_call_never_overtakes_one_that_waits_and_cancelling_spares_earlier_calls():
    async with pipeline(pa.Layer(history, state=[], jit=False)) as pipe, pipe.sequence() as seq:
        first = asyncio.create_task(seq(1))
        await pipe.params()  # the first call waits in line behind it
        assert (await seq(2), await first) == ([1, 2], [1])
        third, fourth = asyncio.create_task(seq(3)), asyncio.create_task(seq(4))
        await asyncio.sleep(0)
        fourth.cancel()
        assert await third == [1, 2, 3]


async def test_leaving_the_block_frees_state_only_behind_the_last_call():
    layers = [pa.Layer(running_sum, state=np.int32(0))] * 4
    options = {"stages": 2, "schedule": "zb-v", "launcher": pa.InProcess()}
    async with pa.Trainer(layers, lambda y, _: y, optax.sgd(1.0), **options) as trainer:
        async with trainer.sequence() as seq:
            await seq(np.int32(1))
            last = asyncio.create_task(seq(np.int32(1)))
            await asyncio.sleep(0)
        assert await last == 5
