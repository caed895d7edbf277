"""The ranks' processes start while a Model is cut."""

import gc
import os

import numpy as np
import psutil
import pytest

import pipeactor as pa

X = np.ones(2, np.float32)


@pytest.fixture
def children():
    def pids():
        return {child.pid for child in psutil.Process().children()}

    before = pids()
    return lambda: pids() - before


def pipeline(on_trace=lambda: None, stages=1):
    def fn(weight, x):
        on_trace()
        return x * weight

    return pa.Pipeline(pa.Model(fn, 2 * X), stages=stages, example=X)


async def test_the_process_that_runs_during_the_tracing_becomes_the_rank(children):
    seen = set()
    async with pipeline(lambda: seen.update(children())) as pipe:
        assert {worker.pid for worker in pipe.workers} == seen == children()
        np.testing.assert_array_equal(await pipe(X), 2 * X)


@pytest.mark.parametrize("change", ["environment", "folder", "killed"])
@pytest.mark.sample("environment")
async def test_a_process_that_no_longer_fits_is_not_used(change, children, monkeypatch, tmp_path):
    pipe = pipeline()
    (early,) = children()
    if change == "environment":
        monkeypatch.setenv("CHANGED", "yes")
    elif change == "folder":
        monkeypatch.chdir(tmp_path)
    else:
        psutil.Process(early).kill()
        os.waitid(os.P_PID, early, os.WEXITED | os.WNOWAIT)
    async with pipe:
        assert early not in children()
        rank = psutil.Process(pipe.workers[0].pid)
        assert (rank.cwd(), rank.environ().get("CHANGED")) == (os.getcwd(), os.getenv("CHANGED"))


async def test_a_pipeline_that_never_starts_leaves_no_process(children):
    with pytest.raises(ValueError) as kept:
        pipeline(stages=2)
    assert not children(), kept.value  # although the traceback still holds the pipeline
    pipes = [pipeline(), pipeline()]
    assert len(children()) == 1
    await pipes[1].aclose()
    assert not children()
    pipeline()
    gc.collect()
    assert not children()
