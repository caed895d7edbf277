"""A step applies everywhere or nowhere."""

import asyncio
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests import oracle
from tests.oracle import dense, squared_error
from tests.support import assert_close, assert_same_bits

PARAMS, (X, T) = oracle.dense_params(4), oracle.batch(8)
MARKED = np.arange(8) == 5


def through(callback, direction):
    """An identity on (x, marks) that calls `callback(marks)` while a program runs.

    That is a microbatch's pass in this direction, or the "early" work on the whole batch.
    """

    def visit(x, marks):
        if direction != "early":
            jax.debug.callback(callback, marks)
            return x
        return x + jax.pure_callback(lambda m: callback(m) or np.float32(0), jnp.float32(0), marks)

    gate = jax.custom_vjp(lambda x, marks: x)
    gate.defvjp(lambda x, marks: (x, marks), lambda marks, g: (visit(g, marks), None))
    return gate if direction == "backward" else visit


def trainer(trouble=lambda x, marks: x, at=1, **options):
    def layer(index):
        def fn(p, inputs, *, state):
            x, marks = inputs
            y = dense(p, x) + 0.01 * state
            return (trouble(y, marks) if index == at else y, marks), state + 1

        return pa.Layer(fn, PARAMS[index], state=np.float32(0))

    def loss(y, targets):
        return squared_error(trouble(*y) if at == "loss" else y[0], targets)

    options = {"stages": 2, "launcher": pa.InProcess(), **options}
    return pa.Trainer(map(layer, range(4)), loss, optax.adam(0.1), **options)


@pytest.fixture(scope="module")
def undisturbed():
    async def run():
        async with trainer() as t:
            return [((await t.step((X, MARKED), T)).loss, await t.params()) for _ in range(3)]

    return asyncio.run(run())


async def assert_goes_on(t, undisturbed):
    done = t.step_count
    result = await t.step((X, MARKED & False), T)
    assert result.step == t.step_count == done + 1
    assert_close((result.loss, await t.params()), undisturbed[done], atol=1e-5)


@pytest.mark.parametrize(
    ("direction", "at", "rank", "schedule"),
    [
        ("forward", "loss", 1, "1f1b"),
        ("forward", 0, 0, "gpipe"),
        ("early", 2, 1, "1f1b"),
        ("backward", 1, 0, "zb-h1"),
        pytest.param("backward", 2, 1, "zb-v", marks=pytest.mark.quick),
        ("backward", 1, 1, "interleaved"),
    ],
)
@pytest.mark.sample(
    "forward-loss-1-1f1b", "forward-0-0-gpipe", "early-2-1-1f1b", "backward-2-1-zb-v"
)
async def test_a_failure_in_microbatch_5_changes_nothing(
    direction, at, rank, schedule, undisturbed
):
    def explode(marks):
        if marks.any():
            raise RuntimeError(f"microbatch five, in {len(marks)} rows")

    async with trainer(through(explode, direction), at, schedule=schedule) as t:
        await assert_goes_on(t, undisturbed)
        before = await t.params()
        rows = 8 if direction == "early" else 1
        with pytest.raises(pa.StageError, match=f"microbatch five, in {rows} rows") as raised:
            await t.step((X, MARKED), T)
        assert (raised.value.rank, t.step_count) == (rank, 1)
        assert_same_bits(await t.params(), before)
        await assert_goes_on(t, undisturbed)


async def test_one_stages_infinite_gradient_skips_the_update_everywhere(undisturbed):
    gate = jax.custom_vjp(lambda x, marks: x)
    gate.defvjp(lambda x, m: (x, m), lambda m, g: (jnp.where(m[:, None], jnp.inf, g), None))
    async with trainer(gate, at=0) as t:
        result = await t.step((X, MARKED), T)
        assert (result.skipped, result.step) == (True, 0)
        assert np.isfinite(result.loss) and not np.isfinite(result.grad_norm)
        assert (await t.step((X, MARKED & False), T * np.nan)).skipped
        assert_same_bits(await t.params(), PARAMS)
        await assert_goes_on(t, undisturbed)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_a_step_that_is_given_up_does_not_apply(how, undisturbed):
    entered, go = threading.Event(), threading.Event()

    def hold(marks):
        if marks.any():
            entered.set()
            go.wait(60)

    # With an example, compiling does not count against the timeout.
    options = (
        {"timeout": 3, "example": (X, MARKED), "example_targets": T} if how == "timeout" else {}
    )
    async with trainer(through(hold, "forward"), at=2, **options) as t:
        await assert_goes_on(t, undisturbed)
        step = asyncio.create_task(t.step((X, MARKED), T))
        await asyncio.to_thread(entered.wait)
        if how == "cancel":
            step.cancel()
        with pytest.raises(
            pa.StageTimeout if how == "timeout" else asyncio.CancelledError
        ) as raised:
            await step
        go.set()
        assert how == "cancel" or raised.value.rank == 1
        assert t.step_count == 1
        await assert_goes_on(t, undisturbed)


async def test_step_count_says_whether_a_step_cancelled_at_any_moment_applied():
    layers = [pa.Layer(lambda w, x: x + w, np.float32(0))] * 3
    options = {"stages": 3, "microbatches": 2, "launcher": pa.InProcess()}
    async with pa.Trainer(layers, lambda y, _: -y.mean(), optax.sgd(1.0), **options) as t:
        await t.step(np.zeros(2), None)
        for delay in np.geomspace(1e-5, 0.1, 40):
            step = asyncio.create_task(t.step(np.zeros(2), None))
            await asyncio.wait([step], timeout=delay)
            step.cancel()
            await asyncio.wait([step])
            count = t.step_count
            assert await t.params() == [count] * 3
        assert 1 < t.step_count < 41


async def test_operations_run_in_the_order_started_and_never_see_half_an_update():
    layers = [pa.Layer(lambda w, x: x + w, np.float32(0))] * 2
    options = {"stages": 2, "launcher": pa.InProcess()}
    async with pa.Trainer(layers, lambda y, _: -y.mean(), optax.sgd(1.0), **options) as t:
        x = np.zeros(1)
        operations = (t.step, t.evaluate, lambda x, _: t(x), lambda *_: t.params())
        results = await asyncio.gather(*(op(x, None) for _ in range(20) for op in operations))
    assert [result.step for result in results[0::4]] == list(range(1, 21))
    assert results[1::4] == [-2 * n for n in range(1, 21)]
    assert results[2::4] == [2 * n for n in range(1, 21)]
    assert results[3::4] == [[n, n] for n in range(1, 21)]
