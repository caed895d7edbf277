"""Stacking, hoisting and dispatching ahead change the rounding and nothing else."""

import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests import oracle
from tests.oracle import dense, squared_error
from tests.support import assert_close, assert_same_bits

PARAMS, BATCH = oracle.dense_params(4), oracle.batch(16)
LAYERS = [pa.Layer(dense, p) for p in PARAMS]


def trainer_of(layers, loss=squared_error, **options):
    options = {"stages": 2, "microbatches": 8, "launcher": pa.InProcess(), **options}
    return pa.Trainer(layers, loss, optax.sgd(0.1), **options)


async def traced(trainer, path, call, *batch):
    """The call's result, and the sizes of the stacks that its passes ran on."""
    async with trainer.trace(path / "trace.json"):
        result = await call(*batch)
    events = json.loads((path / "trace.json").read_text())["traceEvents"]
    passes = [event["args"] for event in events if event.get("cat") == "forward"]
    assert {each["microbatch"] for each in passes} == set(range(passes[0]["microbatches"]))
    return result, {each.get("stack", 1) for each in passes}


def in_pieces(*batch):
    return [pa.Microbatches(np.split(array, 8)) for array in batch]


def by_microbatch(functions, params, loss, x, targets, count=8):
    def whole(params):
        total = 0
        for y, own in zip(np.split(x, count), np.split(targets, count), strict=True):
            for fn, p in zip(functions, params, strict=True):
                y = fn(p, y)
            total += loss(y, own) / count
        return total

    return jax.jit(jax.value_and_grad(whole))(params)


@pytest.mark.parametrize(
    "schedule, options",
    [
        pytest.param("1f1b", {}, marks=pytest.mark.quick),
        ("zb-v", {"stack": 5}),
        ("interleaved", {"stack": 2, "replicas": 2}),
        pytest.param("gpipe", {"stack": 8}, marks=pytest.mark.full),
        pytest.param("zb-h1", {"stack": 2}, marks=pytest.mark.full),
    ],
)
@pytest.mark.sample("1f1b-options0", "zb-v-options1")
async def test_a_stacked_step_is_the_step_of_one_process(schedule, options, tmp_path):
    def gradient(params):
        return oracle.value_and_grad([dense] * 4, params, squared_error, *BATCH)

    losses, norms, params = oracle.train(gradient, PARAMS, optax.sgd(0.1), 2)
    async with trainer_of(LAYERS, schedule=schedule, **options) as trainer:
        first, (size,) = await traced(trainer, tmp_path, trainer.step, *BATCH)
        second = await trainer.step(*BATCH)
        assert 1 < size <= options.get("stack", 8)
        assert_close([first.loss, second.loss, second.grad_norm], [*losses, norms[1]])
        assert_close(await trainer.params(), params)


async def test_each_microbatch_keeps_its_own_key_statistics_and_metrics(tmp_path):
    def noisy(p, x, *, key):
        return dense(p, x - x.mean(0)) * jax.random.bernoulli(key, 0.7, x.shape)

    def loss(y, targets):
        kept = targets["y"] > targets["above"]
        return (jnp.sum(kept * (y - targets["y"]) ** 2), kept.sum()), {"y": y.max(0), "tag": "a"}

    found, options = {}, {"has_aux": True, "per_microbatch": True}
    for stack in (1, 4):
        layers = [pa.Layer(noisy, p) for p in PARAMS]
        async with trainer_of(layers, loss, stack=stack, **options) as trainer:
            batch = BATCH[0], {"y": BATCH[1], "above": -1.0}
            result, sizes = await traced(trainer, tmp_path, trainer.step, *batch)
            assert sizes == {stack} and result.aux.pop("tag") == "a"
            found[stack] = result.loss, result.aux, await trainer.params()
    assert_close(found[4], found[1])


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
@pytest.mark.sample("1f1b")
async def test_a_microbatch_without_weight_is_left_out_of_its_stack(schedule):
    def loss(y, targets):
        weight = jnp.sum(targets[:, 0] != 0)
        return jnp.sum((y - targets) ** 2) / weight * weight, weight

    x, targets = (array.copy() for array in BATCH)
    x[2:4], targets[2:4] = np.nan, 0
    rest = (np.delete(array, [2, 3], 0) for array in (x, targets))
    expected = oracle.value_and_grad(
        [dense] * 4, PARAMS, lambda y, t: jnp.sum((y - t) ** 2) / 14, *rest
    )
    async with trainer_of(LAYERS, loss, stack=4, schedule=schedule) as trainer:
        assert_close(await trainer.value_and_grad(*in_pieces(x, targets)), expected)


@jax.custom_vjp
def clip_gradient(w):
    return w


clip_gradient.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def clipped(p, x):
    return dense({**p, "w": clip_gradient(p["w"])}, x)


def branching(p, x):
    total = x.sum()
    return dense(p, x) * jax.lax.cond(total > 0, jnp.sqrt, jnp.negative, total * p["b"][0] ** 2)


def with_rbg(p, x):
    key = jax.random.fold_in(jax.random.key(0, impl="rbg"), (x.sum() > 0).astype(int))
    return dense(p, x) + jax.random.uniform(key, x.shape)


@pytest.mark.quick
@pytest.mark.parametrize("fn", [clipped, branching, with_rbg])
@pytest.mark.sample("clipped", "branching")
async def test_what_vmap_would_change_is_never_stacked(fn, tmp_path):
    def summed(y, targets):
        return jnp.sum((y - targets) ** 2), 0.125

    functions, params = [dense, fn], PARAMS[:2]
    expected = by_microbatch(functions, params, lambda *a: 8 * summed(*a)[0], *BATCH)
    layers = list(map(pa.Layer, functions, params))
    async with trainer_of(layers, summed, stack=8, microbatches=None) as trainer:
        found, sizes = await traced(trainer, tmp_path, trainer.value_and_grad, *in_pieces(*BATCH))
        whole = await trainer.value_and_grad(*BATCH)
    assert sizes == {1}
    assert_close(found, expected, atol=1e-5)
    expected = oracle.value_and_grad(functions, params, lambda *a: 8 * summed(*a)[0], *BATCH)
    assert_close(whole, expected, atol=1e-4)


def clipping_activations(p, x, *, state):
    return clip_gradient(dense(p, x)) * state, state + x.mean()


def branching_on_weights(p, x, *, state):
    safe = jax.lax.cond(p["b"][0] ** 2 < 0, lambda: jnp.sqrt(-x * x), lambda: x)
    return dense(p, safe) * state, state + x.mean()


def in_bfloat16(p, x, *, state):
    y = dense(*jax.tree.map(lambda a: a.astype(jnp.bfloat16), (p, x)))
    return y.astype(jnp.float32) * state, state + x.mean()


@pytest.mark.parametrize("fn", [clipping_activations, branching_on_weights, in_bfloat16])
async def test_rules_branches_narrow_floats_and_state_are_stacked(fn, tmp_path):
    state = np.linspace(1, 2, BATCH[0].shape[1], dtype=np.float32)
    functions = [dense, lambda p, x: fn(p, x, state=state)[0]]
    expected = oracle.value_and_grad(functions, PARAMS[:2], squared_error, *BATCH)
    layers = [LAYERS[0], pa.Layer(fn, PARAMS[1], state=state)]
    async with trainer_of(layers, stack=4) as trainer:
        found, sizes = await traced(trainer, tmp_path, trainer.value_and_grad, *BATCH)
        _, apart = await traced(trainer, tmp_path, trainer.value_and_grad, *in_pieces(*BATCH))
        await trainer.step(*BATCH)
        params, later = await trainer.params(), await trainer.evaluate(*BATCH)
    assert (sizes, apart) == ({4}, {1})
    state = state + dense(PARAMS[0], BATCH[0]).mean()
    after = oracle.value_and_grad(functions, params, squared_error, *BATCH)[0]
    assert_close([found, later], [expected, after], atol=2e-3 if fn is in_bfloat16 else 1e-5)


async def test_microbatches_are_stacked_on_a_mesh(tmp_path):
    def sharded(p, x):
        return jax.lax.with_sharding_constraint(jax.checkpoint(dense)(p, x), jax.P("data", "model"))

    specs = {"w": jax.P(None, "model"), "b": jax.P()}
    layers = [pa.Layer(sharded, p, specs=specs) for p in PARAMS]
    options = {"mesh": {"data": 2, "model": 2}, "launcher": pa.Local(), "schedule": "zb-h2"}
    async with trainer_of(layers, stack=4, **options) as trainer:
        found, sizes = await traced(trainer, tmp_path, trainer.value_and_grad, *BATCH)
    assert sizes == {4}
    assert_close(found, oracle.value_and_grad([dense] * 4, PARAMS, squared_error, *BATCH))


def with_closures(p, x):
    h, mask = dense(p, x), x > 0
    for scale in (1.0, 2.0, 3.0):
        f = jax.custom_jvp(lambda h: h)
        f.defjvp(lambda primals, tangents: (primals[0], tangents[0] * scale * mask))  # noqa: B023
        h = f(h)
    return h


@pytest.mark.parametrize("stack", [1, 4])
async def test_a_custom_derivative_reads_its_closure_as_under_grad(stack):
    expected = oracle.value_and_grad([with_closures] * 2, PARAMS[:2], squared_error, *BATCH)
    async with trainer_of([pa.Layer(with_closures, p) for p in PARAMS[:2]], stack=stack) as trainer:
        assert_close(await trainer.value_and_grad(*BATCH), expected, atol=1e-5)


@pytest.mark.full
async def test_a_recovery_replays_stacked_steps_bit_for_bit():
    found = []
    for lose in (False, True):
        async with trainer_of(LAYERS, restarts=1, launcher=pa.Local()) as trainer:
            for step in range(3):
                if lose and step == 2:
                    os.kill(trainer.workers[1].pid, signal.SIGKILL)
                await trainer.step(*oracle.batch(16, seed=step))
            found.append(await trainer.params())
    assert_same_bits(*found)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
@pytest.mark.full
async def test_hoisted_casts_follow_the_weights_from_step_to_step(schedule):
    def mixed(p, x):
        product = jnp.dot(x, p["w"].astype(jnp.bfloat16), preferred_element_type=jnp.float32)
        return jnp.tanh(product / jnp.linalg.norm(p["w"]) * 10 + p["b"])

    params, batch = oracle.dense_params(4, width=256), oracle.batch(16, width=256)
    losses, _, _ = oracle.train(
        lambda p: by_microbatch([mixed] * 4, p, squared_error, *batch, 2), params, optax.sgd(100), 3
    )
    layers = [pa.Layer(mixed, p) for p in params]
    options = {"stages": 2, "microbatches": 2, "schedule": schedule, "launcher": pa.InProcess()}
    async with pa.Trainer(layers, squared_error, optax.sgd(100), **options) as trainer:
        found = [(await trainer.step(*batch)).loss for _ in range(3)]
    assert losses[2] < 0.95 * losses[0]
    assert_close(found, losses, rtol=2e-3)


@pytest.mark.quick
@pytest.mark.parametrize("launcher", [pa.InProcess, pa.Local])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
@pytest.mark.sample("zb-v-InProcess")
async def test_dispatching_ahead_gives_the_same_bits_and_names_who_failed(
    schedule, launcher, monkeypatch
):
    def check(x):
        if np.isinf(x).any():
            raise ValueError("an infinite input")
        return x

    def guarded(p, x):
        return dense(p, jax.pure_callback(check, x, x))

    layers, found = [pa.Layer(guarded, PARAMS[0]), *LAYERS[1:]], []
    x, targets = oracle.batch(8 * 20_000)  # large enough to be pulled
    bad = x.copy()
    bad[70_000] = np.inf
    for ahead in "01":
        monkeypatch.setenv("PIPEACTOR_DISPATCH_AHEAD", ahead)
        async with trainer_of(layers, schedule=schedule, launcher=launcher()) as trainer:
            await trainer.step(x, targets)
            for batch in [(bad, targets), in_pieces(bad, targets)]:  # before the passes, and in one
                with pytest.raises(pa.StageError, match=r"(?s)layers? 0.*infinite input") as caught:
                    await trainer.step(*batch)
                assert caught.value.stage == 0
            found.append(((await trainer.step(x, targets)).loss, await trainer.params()))
    assert_same_bits(*found)
