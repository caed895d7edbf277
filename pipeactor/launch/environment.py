"""The environment that a rank's process starts with. No I/O."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pipeactor.transport.sockets import token as tokens

CPU_DEFAULTS = {
    # glibc would give each large buffer back to the kernel, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TRIM_THRESHOLD_": "268435456",
    "MALLOC_TOP_PAD_": "67108864",  # a thread's heaps have this size, and ignore the threshold
    # Aligning a buffer splits off slivers. Cached, they would keep it from being reused when freed.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
ONE_HEAP = {
    # Only the main heap can hold a buffer of more than 64 MiB, such as a stage's logits.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "MALLOC_TOP_PAD_": str(1 << 20),
}
_MOST_THREADS_ON_ONE_HEAP = 4  # more would wait for its lock

# The CPU backend stays available, for callbacks. JAX's alias "gpu" would demand ROCm as well.
_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_THREAD_COUNTS = ("NPROC", "OMP_NUM_THREADS")  # XLA's pools, and NumPy's
_MEGASCALE = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")
# Other names of a rank's chips and bounds, which Ray and GKE set.
_TPU_ALIASES = ("TPU_VISIBLE_DEVICES", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")
# jaxlib refuses to start with both. The second is the older name.
_MEMORY_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_SHARED_MEMORY = 0.9  # each process's CUDA context lies outside its fraction
_DEVICE_COUNT_FLAG = "xla_force_host_platform_device_count"


class Slice(NamedTuple):
    """A rank's TPU slice, among those of its stage replica. `leader` is the host of shard 0."""

    leader: str
    total: int
    number: int


class Assignment(NamedTuple):
    """What a launcher gives one rank.

    Attributes:
        gpus, chips: Its GPUs or TPU chips. Without any, it sees those that it inherits.
        stage_gpus: The GPUs of all its stage replica's shards on this host, if it has shards.
        gpu_share: Its part of each of its GPUs, which is below 1 if other ranks use them too.
        chip_bounds, chip_port: The shape that its chips form, and the port for their runtime.
        threads: Its share of the cores, if it computes on them.
    """

    devices: int = 1
    gpus: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    stage_gpus: tuple[str, ...] = ()
    gpu_share: float = 1.0
    chip_bounds: str | None = None
    chip_port: int = 0
    threads: int | None = None
    slice: Slice | None = None


def worker_environment(
    inherited: Mapping[str, str],
    given: Mapping[str, str],
    platform: str | None,
    assignment: Assignment,
    token: str,
    import_path: Iterable[str] = (),
) -> dict[str, str]:
    """`given` overrides `inherited`. Defaults yield to both, and the assignment to neither."""
    env = {name: value for name, value in inherited.items() if name not in _MEGASCALE}
    # An inherited count was meant for the caller's own process.
    env["JAX_NUM_CPU_DEVICES"] = str(assignment.devices)
    if _DEVICE_COUNT_FLAG in given.get("XLA_FLAGS", ""):
        del env["JAX_NUM_CPU_DEVICES"]
    if any(map(given.get, _MEMORY_FRACTIONS)):
        env = {name: value for name, value in env.items() if name not in _MEMORY_FRACTIONS}
    if assignment.gpu_share < 1 and not any(map({**env, **given}.get, _MEMORY_FRACTIONS)):
        env[_MEMORY_FRACTIONS[0]] = f"{_SHARED_MEMORY * assignment.gpu_share:.4g}"
    if assignment.chip_bounds is not None:  # inherited bounds describe the whole host or slice
        env = {name: value for name, value in env.items() if name not in _TPU_ALIASES}
        env["TPU_CHIPS_PER_PROCESS_BOUNDS"] = assignment.chip_bounds
        env |= {"TPU_PROCESS_BOUNDS": "1,1,1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    env |= given
    if platform is not None and not env.get("JAX_PLATFORMS"):
        env["JAX_PLATFORMS"] = _JAX_PLATFORMS[platform]
    folders = [given.get("PYTHONPATH"), *import_path, inherited.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    is_tuned = any(name.startswith("MALLOC_") for name in env)  # one heap would undo that
    return {
        **_defaults(assignment, is_tuned),
        **env,
        **_assigned(assignment),
        tokens.VARIABLE: token,
    }


def _defaults(assignment: Assignment, is_tuned: bool) -> dict[str, str]:
    env = {"PYTHONHASHSEED": "0"}  # each rank traces init, so all must order a set alike
    if assignment.threads is not None:
        env |= CPU_DEFAULTS | dict.fromkeys(_THREAD_COUNTS, str(assignment.threads))
        if assignment.threads <= _MOST_THREADS_ON_ONE_HEAP and not is_tuned:
            env |= ONE_HEAP
    if assignment.gpu_share < 1:
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if assignment.slice is not None:
        env["MEGASCALE_PORT"] = "8081"
    return env


def _assigned(assignment: Assignment) -> dict[str, str]:
    env = {}
    if assignment.gpus:
        # NCCL reaches a neighbour's GPU directly only if CUDA shows it. JAX takes just its own.
        visible = assignment.stage_gpus or assignment.gpus
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
        env["JAX_LOCAL_DEVICE_IDS"] = ",".join(str(visible.index(gpu)) for gpu in assignment.gpus)
    if assignment.chips:
        env["TPU_VISIBLE_CHIPS"] = ",".join(assignment.chips)
        env["TPU_PROCESS_PORT"] = str(assignment.chip_port)
        env["TPU_PROCESS_ADDRESSES"] = f"localhost:{assignment.chip_port}"
        env |= {"CLOUD_TPU_TASK_ID": "0", "TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
    if assignment.slice is not None:
        env |= zip(_MEGASCALE, map(str, assignment.slice), strict=True)
    return env


def chosen_platform(env: Mapping[str, str], platform: str | None) -> str | None:
    """What a rank with this environment computes on, or None if that is left to JAX."""
    first = env.get("JAX_PLATFORMS", "").partition(",")[0].strip()
    return "gpu" if first == "cuda" else first or platform


def check_platform(platform: Any) -> None:
    if platform is not None and not isinstance(platform, str):
        raise TypeError(f"platform must be a str, not {type(platform).__name__}")
    if platform is not None and platform not in _JAX_PLATFORMS:
        raise ValueError(f"platform must be 'cpu', 'gpu', 'tpu' or None, not {platform!r}")


def checked_env(env: Any) -> dict[str, str] | None:
    """A copy of a launcher's `env`."""
    if env is None:
        return None
    if not isinstance(env, Mapping):
        raise TypeError(f"env must be a dict of strings, not {type(env).__name__}")
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"env must map str to str, but {name!r} has a {type(value).__name__}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env[{name!r}] cannot be an environment variable")
    return dict(env)
