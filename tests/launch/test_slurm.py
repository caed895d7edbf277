"""The batch script in docs/hosts.md, run against a mock of Slurm."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scale import isolation
from tests.support import ROOT, is_running

(SCRIPT,) = re.findall(
    r"```sh\n(#!/bin/sh\n#SBATCH.*?)```", (ROOT / "docs/hosts.md").read_text(), re.S
)

# One node of two tasks. Like the real one, it ends its tasks when it is told to end.
SRUN = """
while [ "${1#--}" != "$1" ]; do shift; done
trap 'kill $tasks; wait; exit 143' TERM
for id in 0 1; do
    SLURM_PROCID=$id SLURM_LOCALID=$id "$@" &
    tasks="$tasks $!"
done
wait
"""
# The stages wait for a program, which ends without ever starting its pipeline.
IDLE_PYTHON = """
case $1 in
    -c) echo token ;;
    -m) echo "$JAX_LOCAL_DEVICE_IDS $$ $JAX_PLATFORMS" >joined.$SLURM_PROCID; exec sleep 60 ;;
    *) for try in $(seq 1000); do [ -s joined.0 ] && [ -s joined.1 ] && break; sleep 0.01; done
       echo "program on $JAX_PLATFORMS"; exit $STATUS ;;
esac
"""
TRAIN = """
import asyncio, os, jax, pipeactor as pa
launcher = pa.External(os.environ["PIPEACTOR_COORDINATOR"])
own_gpu = lambda group: jax.config.values["jax_cuda_visible_devices"]
print(asyncio.run(pa.spawn(own_gpu, pa.Topology(2), launcher)))
"""


def run_script(folder, python, **env):
    for name, text in {"srun": SRUN, "hostname": "echo 127.0.0.1", "python": python}.items():
        Path(folder, name).write_text(f"#!/bin/sh\n{text}")
        Path(folder, name).chmod(0o700)
    env |= {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        ["sh", "-c", SCRIPT], cwd=folder, env=env, stdout=subprocess.PIPE, text=True, timeout=40
    )


@pytest.mark.parametrize("status", [0, 3])
def test_it_ends_with_the_programs_status_although_the_stages_still_wait(tmp_path, status):
    done = run_script(tmp_path, IDLE_PYTHON, STATUS=str(status))
    assert (done.returncode, done.stdout) == (status, "program on cpu\n")
    gpus, pids = zip(*((tmp_path / f"joined.{r}").read_text().split() for r in (0, 1)), strict=True)
    assert gpus == ("0", "1")
    assert not any(is_running(int(pid)) for pid in pids)


def test_it_hides_no_gpu_from_a_task():
    assert "--gpus-per-node" in SCRIPT
    assert not re.search(r"gpus-per-task|CUDA_VISIBLE_DEVICES", SCRIPT)


async def with_real_stages(folder):
    Path(folder, "train.py").write_text(TRAIN)
    done = run_script(folder, f'exec {sys.executable} "$@"', HOME=folder)
    assert (done.returncode, done.stdout) == (0, "['0', '1']\n")


@pytest.mark.full
@pytest.mark.privileged
def test_real_stages_join_and_take_a_gpu_each(tmp_path):
    isolation.run(with_real_stages, tmp_path)  # the script's port is fixed
