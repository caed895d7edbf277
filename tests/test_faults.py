import re

import pytest

import pipeactor as pa
from scripts.fault_harness import model
from scripts.fault_harness.workload import Workload
from tests.support import finished, python


@pytest.mark.full
@pytest.mark.timeout(300)
async def test_a_short_run_of_the_fault_harness_finds_nothing():
    with python("-m", "scripts.fault_harness", "--faults", 5, "--stages", 2) as harness:
        code, out, err = await finished(harness, 280)
    assert code == 0, out + err
    kinds = "cancel 1, freeze briefly 1, freeze until replaced 1, kill 1, raise 1"
    assert f"faults injected: 5 ({kinds})" in out
    assert int(re.search(r"restarts: (\d+)", out)[1]) >= 2
    assert int(re.search(r"results compared: (\d+)", out)[1]) >= 5
    assert "hangs: 0\nwrong results: 0\nprocesses left: 0\n" in out


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_nor_does_one_that_shrinks_and_resizes():
    with python("-m", "scripts.fault_harness", "--faults", 15, "--resize") as harness:
        code, out, err = await finished(harness, 580)
    assert code == 0, out + err
    assert min(map(int, re.search(r"fewer stages: (\d+); resizes: (\d+)", out).groups())) >= 2


async def test_the_harness_notices_a_step_that_was_applied_twice(tmp_path):
    async with model.trainer(tmp_path, 1, launcher=pa.InProcess()) as trainer:
        await trainer.save(tmp_path / "start")
        faulty = Workload(trainer, tmp_path)
        await faulty.observe("step")
        await trainer.step(*model.batch(0))
        await faulty.observe("params")
        await trainer.restore(tmp_path / "start")
        wrong = await Workload(trainer, tmp_path).disagreements(faulty.observations)
    assert wrong == ["params at step 2 differs from the undisturbed run's"]
