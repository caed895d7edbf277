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

# One node of two tasks. Like the real one, it ends all their processes when it is told to end.
SRUN = """
echo "$@" >srun.arguments
while [ "${1#--}" != "$1" ]; do shift; done
trap 'kill -s TERM -- $groups; wait; exit 143' TERM
for id in 0 1; do
    SLURM_PROCID=$id SLURM_LOCALID=$id setsid "$@" &
    groups="$groups -$!"
done
wait
"""
SCONTROL = """
[ "$*" = "show node first" ] || exit 1
printf 'NodeName=first Arch=x86_64\\n   NodeAddr=127.0.0.2 NodeHostName=first Version=24.05\\n'
"""
# Rank 1 dies at its first start. The stages then wait for a program that starts no pipeline.
IDLE_PYTHON = """
case $1 in
    -c) echo token ;;
    -m) [ $SLURM_PROCID = 1 ] && mkdir died 2>/dev/null && kill -KILL $$
        echo "$JAX_LOCAL_DEVICE_IDS $$ $PIPEACTOR_COORDINATOR $JAX_PLATFORMS" >joined.$SLURM_PROCID
        exec sleep 60 ;;
    *) for try in $(seq 1000); do [ -s joined.0 ] && [ -s joined.1 ] && break; sleep 0.01; done
       echo "program on $JAX_PLATFORMS"; exit $STATUS ;;
esac
"""
TRAIN = """
import os, signal, jax, pipeactor as pa
launcher = pa.External(f"0.0.0.0:{os.environ['PORT']}")
add_gpu = lambda _, gpus: [*gpus, jax.config.values["jax_cuda_visible_devices"]]
layers = [pa.Layer(add_gpu, jit=False)] * 2
with pa.blocking.Pipeline(layers, stages=2, launcher=launcher, restarts=1) as pipe:
    os.kill(pipe.workers[1].pid, signal.SIGKILL)
    print(pipe([]))
"""
JOB = {"SLURMD_NODENAME": "first", "SLURM_JOB_ID": "123456", "SLURM_CPUS_PER_TASK": "8"}


def run_script(folder, python, **env):
    for name, text in {"srun": SRUN, "scontrol": SCONTROL, "python": python}.items():
        Path(folder, name).write_text(f"#!/bin/sh\n{text}")
        Path(folder, name).chmod(0o700)
    env |= JOB | {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        ["sh", "-c", SCRIPT], cwd=folder, env=env, stdout=subprocess.PIPE, text=True, timeout=90
    )


@pytest.mark.parametrize("status", [0, 3])
def test_it_ends_with_the_programs_status_although_the_stages_still_wait(tmp_path, status):
    done = run_script(tmp_path, IDLE_PYTHON, STATUS=str(status))
    assert (done.returncode, done.stdout) == (status, "program on cpu\n")
    joined = [(tmp_path / f"joined.{rank}").read_text().split() for rank in (0, 1)]
    gpus, pids, coordinators = zip(*joined, strict=True)
    assert (gpus, set(coordinators)) == (("0", "1"), {"127.0.0.2:23456"})
    assert "--cpus-per-task=8 " in (tmp_path / "srun.arguments").read_text()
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
def test_real_stages_take_a_gpu_each_and_a_killed_one_comes_back(tmp_path):
    isolation.run(with_real_stages, tmp_path)  # the program listens on every interface
