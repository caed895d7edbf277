"""Whatever the planner does to fit a budget, a step is that of one process."""

import asyncio
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.compute.programs import Program
from tests import oracle
from tests.planner import models
from tests.planner.models import OPTIMIZER, explain, gradient, least_bytes, text, trainer_of
from tests.support import Losable, assert_close

pytestmark = pytest.mark.usefixtures("only_arrays")

PARAMS, IDS = models.weights(), text()
MODEL = pa.Model(models.scanned, PARAMS)
FIXED = {"schedule": "1f1b", "microbatches": 4, "stack": 1}


@pytest.fixture
def programs(monkeypatch):
    """The bytes that each compiled program allocates, by XLA's own count."""

    def compile(program, args, usual=Program.compile):
        compiled = usual(program, args)
        found = compiled.memory_analysis()
        results = found.output_size_in_bytes - found.alias_size_in_bytes
        sizes[program] = found.temp_size_in_bytes, results, bool(program.donate)
        return compiled

    sizes = {}
    monkeypatch.setattr(Program, "compile", compile)
    return sizes


@pytest.mark.quick
@pytest.mark.parametrize("fn", [models.scanned, models.unrolled])
@pytest.mark.parametrize("schedule", ["1f1b", "auto", "v-half"])
@pytest.mark.sample("1f1b-scanned")
async def test_a_step_within_half_the_memory_is_that_of_one_process(fn, schedule):
    model, options = pa.Model(fn, PARAMS), {"schedule": schedule}
    roomy = max(stage.peak_bytes for stage in explain(model, IDS, **FIXED).stages)
    budget = int(1.1 * least_bytes(model, IDS, **options))
    assert budget < roomy / 2
    losses, _, params = oracle.train(lambda p: gradient(fn, p, IDS), PARAMS, OPTIMIZER, 2)
    async with trainer_of(model, IDS, memory=budget, **options) as trainer:
        plan = trainer.plan
        assert plan == explain(model, IDS, memory=budget, **options)
        assert plan.loss_slices > 1 and plan.stages[0].recomputed > 0
        assert all(stage.peak_bytes <= budget for stage in plan.stages)
        assert_close([(await trainer.step(IDS, IDS)).loss for _ in range(2)], losses)
        assert_close(await trainer.params(), params, atol=1e-5)
        assert_close(await trainer.evaluate(IDS, IDS), gradient(fn, params, IDS)[0])


@pytest.mark.parametrize("remat", [False, True])
async def test_a_stage_with_room_keeps_what_is_checkpointed_and_xla_agrees_on_the_bytes(
    remat, programs
):
    fn = functools.partial(models.scanned, block=jax.checkpoint(models.block))
    async with trainer_of(pa.Model(fn, PARAMS, remat=remat), IDS, **FIXED) as trainer:
        first, last = trainer.plan.stages
        assert_close(await trainer.value_and_grad(IDS, IDS), gradient(fn, PARAMS, IDS))
    assert first.recomputed == last.recomputed == remat
    # The first stage holds two microbatches. The last runs both its passes in one program.
    forward = max(n for temp, n, donates in programs.values() if temp and not donates)
    fused = max(temp for temp, _, donates in programs.values() if donates)
    assert first.memory["activations"] == pytest.approx(2 * forward, rel=0.3 if remat else 0.1)
    assert 0.6 < fused / (last.memory["activations"] + last.memory["scratch"]) < 1.1


async def test_a_longer_batch_is_planned_again_without_moving_a_weight():
    longer, too_long = text(length=256), text(length=8192)
    budget = max(stage.peak_bytes for stage in explain(MODEL, IDS, **FIXED).stages)
    async with trainer_of(MODEL, IDS, memory=budget, **FIXED) as trainer:
        before = trainer.plan
        with pytest.raises(ValueError, match=r"no plan fits this batch.*example="):
            await trainer.step(too_long, too_long)
        found = await trainer.value_and_grad(longer, longer)
        after = trainer.plan
    assert_close(found, gradient(models.scanned, PARAMS, longer))
    assert [s.param_bytes for s in after.stages] == [s.param_bytes for s in before.stages]
    assert after.stages[0].recomputed > before.stages[0].recomputed and after.loss_slices > 1
    assert max(stage.peak_bytes for stage in after.stages) <= budget


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.sample("False")
async def test_layers_without_an_example_are_planned_at_their_first_step(given):
    rows = [jax.tree.map(lambda w, i=i: w[i], PARAMS["blocks"]) for i in range(6)]
    functions = [lambda table, ids: table[ids], *[models.block] * 6, lambda table, h: h @ table.T]
    params = [PARAMS["table"], *rows, PARAMS["table"] + 1]
    layers, batch = list(map(pa.Layer, functions, params)), IDS * 5 % 1020 + 1
    batch[batch % 5 == 0] += 1  # so that all microbatches weigh the same
    budget = int(1.2 * least_bytes(layers, batch, [4, 4], **FIXED))
    options = {"example": None, "example_targets": None, "memory": budget, **FIXED}
    async with trainer_of(layers, None, [4, 4], **options) as trainer:
        assert trainer.plan is None
        x = pa.Microbatches(np.split(batch, 4)) if given else batch
        found = await trainer.value_and_grad(x, x)
        assert trainer.plan.stages[0].recomputed > 0 and trainer.plan.loss_slices > 1
    assert_close(found, oracle.value_and_grad(functions, params, models.loss, batch, batch))


async def test_fewer_stages_are_planned_again_with_the_same_microbatches():
    ids, params = text(rows=16, length=16, vocabulary=8), models.weights(vocabulary=8)
    model, ranks = pa.Model(models.scanned, params), Losable()
    budget = int(1.05 * least_bytes(model, ids, 1))
    losses, _, _ = oracle.train(lambda p: gradient(models.scanned, p, ids), params, OPTIMIZER, 2)
    options = {
        "memory": [4 * budget, budget],
        "min_stages": 1,
        "schedule": "1f1b",
        "launcher": ranks,
    }
    async with trainer_of(model, ids, microbatches=16, stack=1, **options) as trainer:
        first, before = await trainer.step(ids, ids), trainer.plan
        await ranks.lose(0)
        second, after = await trainer.step(ids, ids), trainer.plan
    assert_close([first.loss, second.loss], losses)
    (stage,) = after.stages
    assert before.stages[0].recomputed == 0 < stage.recomputed
    assert stage.peak_bytes <= stage.budget_bytes == budget  # that of the rank which is left


async def test_a_recovery_keeps_the_number_of_microbatches_that_the_planner_chose():
    def noisy(p, x, *, key):
        return jnp.tanh(jnp.sin(x @ p) @ p.T) * jax.random.bernoulli(key, 0.9, x.shape)

    x, layers = np.ones((32, 64, 4), np.float32), [pa.Layer(noisy, np.eye(4, 64) / 2)] * 2
    usual = pa.explain(layers, x, 2, loss=oracle.squared_error, optimizer=OPTIMIZER, stack=1)
    options = {"memory": ["1GiB", usual.stages[1].peak_bytes // 2], "min_stages": 1}
    arguments = layers, oracle.squared_error, optax.sgd(0.0)
    async with pa.Trainer(*arguments, launcher=(ranks := Losable()), **options) as trainer:
        before, count = await trainer.value_and_grad(x, x), trainer.plan.microbatches
        await ranks.lose(1)
        assert_close(await trainer.value_and_grad(x, x), before)
        assert len(trainer.workers) == 1 and trainer.plan.microbatches == count > usual.microbatches


async def test_a_budget_that_is_too_small_is_refused_before_any_weight_is_made():
    def init(key):
        made.append(not isinstance(key, jax.core.Tracer))
        return jax.random.normal(key, (1 << 16, 1 << 16))  # 16 GiB

    made, layers = [], [pa.Layer(lambda w, x: x @ w, init=init)] * 2
    message = r"needs 8\d\.\d GiB \(buffers 32.0 GiB, weights 16.0 GiB.*memory='\d+MiB'"
    with pytest.raises(ValueError, match=message):
        await pa.Trainer(
            layers,
            oracle.squared_error,
            OPTIMIZER,
            memory="20 GB",
            launcher=pa.InProcess(),
            stages=2,
        ).start()
    model = pa.Model(lambda w, x: x @ w, init=init)
    with pytest.raises(ValueError, match=r"no plan fits.*weights 16.0 GiB"):
        pa.Pipeline(model, stages=1, example=np.ones((1, 1 << 16)), memory="8GiB")
    assert made and not any(made)


async def test_the_default_budget_is_most_of_what_each_rank_has(monkeypatch):
    monkeypatch.setattr("pipeactor.compute.memory._host_bytes", lambda: 1 << 20)
    with pytest.raises(ValueError, match=r"has 460.8 KiB on a device"):
        await trainer_of(pa.Model(models.scanned, models.weights(vocabulary=1 << 14)), IDS).start()


async def test_speeds_cut_layers_in_proportion_and_a_resize_takes_new_ones():
    layers = [pa.Layer(oracle.dense, p) for p in oracle.dense_params(10)]
    options = {"speeds": [1, 0.25], "launcher": pa.InProcess()}
    async with pa.Trainer(layers, oracle.squared_error, OPTIMIZER, **options) as trainer:
        assert [len(worker.layers) for worker in trainer.workers] == [8, 2]
        await trainer.resize(2, speeds=[3, 7])
        assert [len(worker.layers) for worker in trainer.workers] == [3, 7]


async def test_stats_suggest_speeds_when_a_stage_lags():
    def working(seconds):
        def fn(_, x):
            asyncio.run(asyncio.sleep(seconds))
            return x

        return pa.Layer(fn, jit=False)

    async with pa.Pipeline([working(0.15), working(0.6)], launcher=pa.InProcess()) as pipe:
        assert (await pipe.stats()).speeds is None
        await pipe(1)
        stats = await pipe.stats()
    busy = [rank.busy_s for rank in stats]
    assert stats.speeds == pytest.approx([1, busy[0] / busy[1]], abs=0.01)
    assert f"try speeds={stats.speeds}" in str(stats)
