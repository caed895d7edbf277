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
}

# The CPU backend stays available, for callbacks. JAX's alias "gpu" would demand ROCm as well.
_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_THREAD_COUNTS = ("NPROC", "OMP_NUM_THREADS")  # XLA's pools, and NumPy's
_MEGASCALE = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")
_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}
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
        shared: Whether another rank uses one of those GPUs too.
        threads: Its share of the cores, if it computes on them.
    """

    devices: int = 1
    gpus: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    shared: bool = False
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
    env |= given
    if platform is not None and not env.get("JAX_PLATFORMS"):
        env["JAX_PLATFORMS"] = _JAX_PLATFORMS[platform]
    folders = [given.get("PYTHONPATH"), *import_path, inherited.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return {**_defaults(assignment), **env, **_assigned(assignment), tokens.VARIABLE: token}


def _defaults(assignment: Assignment) -> dict[str, str]:
    env: dict[str, str] = {}
    if assignment.threads is not None:
        env |= CPU_DEFAULTS | dict.fromkeys(_THREAD_COUNTS, str(assignment.threads))
    if assignment.shared:
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if bounds := _TPU_BOUNDS.get(len(assignment.chips)):
        env |= {"TPU_CHIPS_PER_PROCESS_BOUNDS": bounds, "TPU_PROCESS_BOUNDS": "1,1,1"}
    if assignment.slice is not None:
        env["MEGASCALE_PORT"] = "8081"
    return env


def _assigned(assignment: Assignment) -> dict[str, str]:
    env = {}
    if assignment.gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(assignment.gpus)
    if assignment.chips:
        env["TPU_VISIBLE_CHIPS"] = ",".join(assignment.chips)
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
