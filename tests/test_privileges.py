"""The suite, the fault harness and the benchmarks have no more rights than their users."""

import asyncio
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import pipeactor as pa
from scripts.privileges import MEMLOCK_BYTES, privileged
from tests.scale import isolation
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="capabilities are Linux's")


def assert_ordinary(_=None):
    status = Path("/proc/thread-self/status").read_text()
    assert [int(mask, 16) for mask in re.findall(r"Cap[IPEA]\w+:\s(\w+)", status)] == [0] * 4
    assert all(0 <= each <= MEMLOCK_BYTES for each in resource.getrlimit(resource.RLIMIT_MEMLOCK))
    return True


async def everywhere():
    assert_ordinary()
    await asyncio.to_thread(assert_ordinary)
    assert await pa.spawn(assert_ordinary, pa.Topology(1), pa.InProcess()) == [True]
    child = subprocess.check_output(["grep", "^Cap[IPEA]", "/proc/self/status"], text=True)
    assert child.split()[1::2] == ["0" * 16] * 4


async def test_a_test_its_threads_and_its_children_have_no_privilege():
    await everywhere()


@pytest.mark.privileged
@pytest.mark.full
def test_nor_do_they_in_namespaces():
    isolation.run(everywhere)


def test_a_test_without_the_marker_gets_no_namespaces():
    with pytest.raises(AssertionError, match=r"pytest\.mark\.privileged"):
        isolation.run(everywhere)


@pytest.mark.privileged
@pytest.mark.parametrize(
    "module", ["benchmarks", pytest.param("scripts.fault_harness", marks=pytest.mark.full)]
)
def test_a_tool_that_root_starts_drops_its_privileges(module):
    if os.geteuid():
        pytest.skip("only root has any to drop")
    program = (
        "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read()));"
        f"runpy.run_module('{module}', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "--help"]
    status = privileged(subprocess.check_output, command, cwd=ROOT, text=True, timeout=60)
    assert f"CapPrm:\t{0:016}\n" in status and "NoNewPrivs:\t1\n" in status
