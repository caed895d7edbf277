"""Each loss gives what plain JAX gives on the whole batch, and runs in the expected way."""

import optax
import pytest

import pipeactor as pa
from tests.support import assert_close
from tests.whole_batch.cases import CASES, PARAMS, oracle


def trainer_of(fn, batch, **options):
    options = {"stages": 3, "example": batch, "launcher": pa.InProcess()} | options
    return pa.Trainer(pa.Model(fn, PARAMS), None, optax.sgd(0.1), **options)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sample("masked_mean", "contrastive", "shared_mask", "preference_pairs", "total")
async def test_a_model_gets_the_whole_batchs_gradient(name):
    fn, batch, _ = CASES[name]
    async with trainer_of(fn, batch) as trainer:
        found = await trainer.value_and_grad(batch)
    assert_close(found, oracle(fn, PARAMS, batch), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_explain_says_how_a_step_runs(name):
    fn, batch, how = CASES[name]
    found = pa.explain(pa.Model(fn, PARAMS), batch, stages=2, loss=None)
    assert found.step == how
    assert str(found).endswith(f"step: {how}, since {found.reason}")
    assert how == "one pass" or "cases.py" in found.reason
