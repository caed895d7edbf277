"""Random programs under random layouts give one process's step, or the documented error.

`PIPEACTOR_TEST_SEEDS=0:2000` draws those in place of the usual sample. Most of the time goes
into compiling, so with `PIPEACTOR_TEST_EAGER=1` the passes run one operation at a time instead.
"""

import os
import random

import jax
import jax.numpy as jnp
import optax
import pytest

import pipeactor as pa
from pipeactor.compute.programs import DryRun, Program
from tests.support import assert_close
from tests.whole_batch import programs

SEEDS = [pytest.param(n, marks=() if n in (1, 2, 7, 8) else pytest.mark.full) for n in range(12)]
if given := os.environ.get("PIPEACTOR_TEST_SEEDS"):
    SEEDS = list(range(*map(int, given.split(":"))))


@pytest.fixture(autouse=True)
def jit(monkeypatch):
    if not os.environ.get("PIPEACTOR_TEST_EAGER"):
        return jax.jit

    def launch(program, args):
        return list(map(jnp.asarray, program.fn(*map(jnp.asarray, args))))

    monkeypatch.setattr(DryRun, "compile", lambda _: None)
    monkeypatch.setattr(Program, "launch", launch)
    return lambda fn: fn


def layout_for(program, choose):
    options = {"schedule": choose.choice(["gpipe", "1f1b", "zb-h1"])}
    options["stages"] = choose.randint(1, len(program.layers))
    if len(program.layers) == 4 and choose.random() < 0.6:
        options = {"schedule": choose.choice(["interleaved", "zb-v", "dualpipe-v"]), "stages": 2}
    return options | {
        "microbatches": choose.choice([None, None, 2, 3, 4]),
        "replicas": choose.choice([1, 1, 1, 2]),
        "stack": choose.choice([None, 1, 2]),
    }


def model_for(program, as_layers):
    if as_layers:
        parts = zip(program.layers, program.params, program.states, strict=True)
        return [pa.Layer(fn, w, state=state) for fn, w, state in parts]

    def fn(params, x, state=None):
        y, new = programs.apply(program, params, x, state or program.states)
        return (y, new) if state else y

    has_state = any(state is not None for state in program.states)
    return pa.Model(fn, program.params, state=program.states if has_state else None)


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_random_program_gives_the_whole_batchs_step(seed, jit, caplog):
    program, choose = programs.draw(seed), random.Random(-seed - 1)
    options, as_layers = layout_for(program, choose), choose.random() < 0.5
    if not as_layers:
        options |= {"example": program.batch[0], "example_targets": program.batch[1]}
    options |= {"has_aux": True, "launcher": pa.InProcess()}

    async def train():
        model, optimizer = model_for(program, as_layers), optax.sgd(programs.RATE)
        async with pa.Trainer(model, program.loss, optimizer, **options) as trainer:
            results = [await trainer.step(*program.batch) for _ in range(2)]
            return [(each.loss, each.aux) for each in results], await trainer.params()

    if program.mixes_between_layers and (options["microbatches"] or options["replicas"] > 1):
        with pytest.raises(ValueError, match=r"programs\.py.*per_microbatch"):
            await train()
        return
    assert_close(await train(), programs.one_process(program, 2, jit), rtol=2e-3, atol=2e-4)
    assert caplog.text.count("as one microbatch") == program.mixes_between_layers
