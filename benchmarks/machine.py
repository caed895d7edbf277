"""The cores and GPUs that the contenders share."""

import contextlib
import os
import platform
import shutil
import subprocess


def processor() -> str:
    """The CPU's name. A virtual machine may name no model, so its numbers are given too."""
    with open("/proc/cpuinfo") as lines:
        facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if not {"model name", "cpu family", "model"} <= facts.keys():
        return platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def core_share(rank: int, size: int) -> list[int]:
    """The cores of one of `size` processes that split this process's cores evenly."""
    cores = sorted(os.sched_getaffinity(0))
    each = len(cores) // size
    return cores[rank * each : (rank + 1) * each] or [cores[rank % len(cores)]]


def pin(cores: list[int]) -> None:
    """Confine every thread of this process, and those it starts later."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def visible_gpus() -> list[str]:
    """The runner always sets the variable, so a contender never waits for nvidia-smi."""
    return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]


def find_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return visible_gpus()
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True)
    return listing.stdout.split() if listing.returncode == 0 else []


def gpu_share(rank: int) -> dict[str, str]:
    """The environment that gives a JAX process one GPU, shared if there are too few."""
    gpus = visible_gpus()
    if not gpus:
        return {}
    return {
        "CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)],
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def peak_mib(pid: int) -> float:
    """The most memory that a live process has had resident."""
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def reset_peak(pid: int) -> float:
    """Make a live process's peak what it has resident now, and return that."""
    with open(f"/proc/{pid}/clear_refs", "w") as request:
        request.write("5")
    return peak_mib(pid)
