"""`pipeactor doctor`: check that this machine can run a pipeline, and say how to fix it if not."""

import argparse
import asyncio
import os
import platform
import re
import statistics
import time
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np

from pipeactor import checks
from pipeactor.comm.group import Group
from pipeactor.errors import PipelineError, StageTimeout
from pipeactor.launch import resources
from pipeactor.launch.local import Local
from pipeactor.spawning import spawn
from pipeactor.topology import Topology
from pipeactor.version import __version__

HELP = "check the versions, the devices and a transfer between two processes"

_ROUND_TRIPS, _BULK_ROUND_TRIPS = 200, 5
_BULK_MIB = 16
_REMEDIES = {
    r"initialize backend|known backends|JAX_PLATFORMS": (
        "JAX cannot start this platform. Install its plugin (pip install 'jax[cuda13]' or "
        "'jax[tpu]'), or try --platform cpu with JAX_PLATFORMS unset"
    ),
    r"XLA_FLAGS": "correct or unset XLA_FLAGS",
    r"ImportError|ModuleNotFoundError": (
        "a stage cannot import what this process can. Reinstall pipeactor in a fresh environment"
    ),
    r"RESOURCE_EXHAUSTED|[Oo]ut of memory|signal 9": (
        "memory ran out. End other jobs, or lower XLA_PYTHON_CLIENT_MEM_FRACTION"
    ),
    r"pull|transfer server": (
        "JAX's transfer server needs TCP connections to ephemeral ports of 127.0.0.1. Bring "
        "loopback up, and let the firewall pass them"
    ),
    r"cannot listen|Permission denied|Read-only|No space": (
        "the stages' sockets need a writable folder. Set TMPDIR to one"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--platform", choices=("cpu", "gpu", "tpu"), help="default: the one that JAX chooses")
    add("--timeout", type=float, default=120.0, help="in seconds (default: %(default)g)")


def run(args: argparse.Namespace) -> int:
    timeout = checks.seconds("--timeout", args.timeout)
    names = [name for name, _ in _requirements()]
    found = {name: _version(name) for name in names}
    listing = ", ".join(f"{name} {version}" for name, version in found.items() if version)
    faults = list(version_faults(found))
    python = f"pipeactor {__version__}, Python {platform.python_version()}"
    _report("FAIL" if faults else "ok", "versions", f"{python}, {listing}")
    for fault in faults:
        _report("", "fix", fault)
    try:
        first, second = asyncio.run(_two_ranks(args.platform, timeout))
    except (PipelineError, OSError, ValueError, TimeoutError) as error:
        _report("FAIL", "two stages", str(error) or f"they did not finish in {timeout:g} s")
        _report("", "fix", _remedy(error))
        return 1
    devices = f"rank 0 has {first['devices']}, rank 1 has {second['devices']}"
    _report("ok", "devices", f"{devices}; {len(resources.cores())} cores")
    if first["platform"] == "cpu" and args.platform is None and resources.gpus(os.environ):
        _report("", "hint", "there is an NVIDIA GPU; to use it, pip install 'jax[cuda13]'")
    if not first["intact"]:
        _report("FAIL", "transfer", "an array came back changed")
        _report("", "fix", "install a matching pair: pip install --upgrade jax jaxlib")
        return 1
    _report("ok", "latency", f"{1000 * first['latency']:.2f} ms one way, for 1 KiB in a message")
    speed = _BULK_MIB / first["bulk"]
    _report("ok", "bandwidth", f"{speed:.0f} MiB/s, for {_BULK_MIB} MiB by the transfer server")
    return 1 if faults else 0


def _report(status: str, subject: str, text: str) -> None:
    print(f"{status:<5}{subject:<11}" + text.replace("\n", "\n" + " " * 16), flush=True)


def _requirements() -> list[tuple[str, str]]:
    """Each package that pipeactor needs, and its least version."""
    try:
        lines = metadata.requires("pipeactor") or []
    except metadata.PackageNotFoundError:  # run from a source tree
        lines = ["jax>=0", "jaxlib>=0"]
    matches = (re.fullmatch(r"([\w.-]+)\s*>=\s*([\d.]+)", line) for line in lines)
    return [(match[1], match[2]) for match in matches if match]


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def version_faults(found: dict[str, str | None]) -> Iterator[str]:
    def release(version: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", version)[:3]))

    for name, least in _requirements():
        if (version := found[name]) is None or release(version) < release(least):
            state = "is missing" if version is None else f"{version} is too old"
            yield f"{name} {state}: pip install '{name}>={least}'"


def _remedy(error: Exception) -> str:
    if isinstance(error, (StageTimeout, TimeoutError)):
        return "on a busy machine or a slow file system, allow more time with --timeout"
    known = (fix for pattern, fix in _REMEDIES.items() if re.search(pattern, str(error)))
    return next(known, "check that JAX works by itself: python -c 'import jax; jax.devices()'")


async def _two_ranks(platform: str | None, timeout: float) -> list[dict[str, Any]]:
    async with asyncio.timeout(timeout + 1):  # a slow start has its own, more telling, error
        return await spawn(_ping_pong, Topology(2), Local(platform), start_timeout=timeout)


async def _ping_pong(group: Group) -> dict[str, Any]:
    import jax

    async def one_way_seconds(array: Any, count: int) -> tuple[float, bool]:
        laps, peer = [], 1 - group.rank
        for _ in range(count + 1):
            started = time.perf_counter()
            if group.is_first:
                await group.send(array, peer)
            back = await group.recv(peer)
            if not group.is_first:
                await group.send(back, peer)
            laps.append(time.perf_counter() - started)
        return statistics.median(laps[1:]) / 2, np.array_equal(back, array)

    data = np.arange(_BULK_MIB << 18, dtype=np.int32)
    latency, small_intact = await one_way_seconds(data[:256], _ROUND_TRIPS)
    bulk, large_intact = await one_way_seconds(jax.device_put(data), _BULK_ROUND_TRIPS)
    devices = jax.local_devices()
    return {
        "platform": devices[0].platform,
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "latency": latency,
        "bulk": bulk,
        "intact": small_intact and large_intact,
    }
