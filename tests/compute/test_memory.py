import os
import platform
import subprocess
import sys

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
