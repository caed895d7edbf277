import contextlib
import mmap
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pipeactor as pa
from pipeactor.compute import memory
from pipeactor.launch.environment import ONE_HEAP
from pipeactor.protocol.roster import Roster


async def test_a_hosts_memory_is_divided_among_its_own_ranks(monkeypatch):
    def admit(roster, hello, usual=Roster.admit):
        return usual(roster, hello._replace(host="alone" if hello.rank == 2 else "shared"))

    monkeypatch.setattr(Roster, "admit", admit)
    monkeypatch.setattr(memory, "_host_bytes", lambda: 10 << 30)
    layers = [pa.Layer(lambda p, x: x + p, np.float32(1))] * 4
    async with pa.Pipeline(layers, stages=3, example=1.0, launcher=pa.InProcess()) as pipe:
        assert [stage.budget_bytes for stage in pipe.plan.stages] == [9 << 29, 9 << 29, 9 << 30]


FREED_BUT_KEPT = """
import numpy as np, psutil
from pipeactor.compute.memory import Ceiling

def mib():
    return psutil.Process().memory_info().rss >> 20

ceiling, before = Ceiling(166 << 20), mib()
np.ones(100 << 20, np.uint8)
for size in (40 << 20, 60 << 20):
    ceiling.make_room(size)
    print(mib() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps memory")
def test_freed_arrays_are_kept_until_a_program_might_pass_the_budget():
    command, env = [sys.executable, "-c", FREED_BUT_KEPT], os.environ | ONE_HEAP
    kept, trimmed = map(int, subprocess.check_output(command, env=env, timeout=60).split())
    assert kept > 90 and trimmed < 10


def huge_mib(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith("AnonHugePages"))


def can_collapse():
    with mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE) as pages, contextlib.suppress(OSError):
        pages.write(bytes(len(pages)))
        pages.madvise(25)
        return True
    return False


@pytest.mark.skipif(sys.platform != "linux" or not can_collapse(), reason="it needs huge pages")
async def test_the_weights_of_a_pipeline_lie_in_huge_pages():
    weights = np.random.default_rng(0).normal(size=(4096, 2048)).astype(np.float32)
    launcher = pa.Local(platform="cpu", env={"NUMPY_MADVISE_HUGEPAGE": "0"})
    async with pa.Pipeline([pa.Layer(lambda w, i: w[i], weights)], launcher=launcher) as pipe:
        np.testing.assert_array_equal(await pipe(np.arange(4096)), weights)
        assert huge_mib(pipe.workers[0].pid) >= 30
