"""`pipeactor doctor`: check that this machine can run a pipeline, and say how to fix it if not."""

import argparse
import asyncio
import os
import platform
import re

from pipeactor.cli import installation
from pipeactor.core import checks
from pipeactor.errors import PipelineError, StageTimeout
from pipeactor.version import __version__

HELP = "check the versions, the devices and a transfer between two processes"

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
    found = ((name, installation.version(name)) for name in installation.PACKAGES)
    listing = [f"pipeactor {__version__}", f"Python {platform.python_version()}"]
    listing += (f"{name} {version}" for name, version in found if version)
    faults = installation.faults(timeout)
    _report("FAIL" if faults else "ok", "versions", ", ".join(listing))
    for fault in faults:
        _report("FAIL", "package", fault.problem)
        _report("", "fix", fault.remedy)
    return 1 if faults else _check_two_stages(args.platform, timeout)


def _check_two_stages(platform: str | None, timeout: float) -> int:
    try:
        from pipeactor.cli import ping_pong
        from pipeactor.launch import resources
    except Exception as error:
        _report("FAIL", "import", f"pipeactor cannot be imported: {type(error).__name__}: {error}")
        _report("", "fix", "upgrade pipeactor, or install the JAX that its lock file names")
        return 1
    try:
        first, second = asyncio.run(ping_pong.measure(platform, timeout))
    except (PipelineError, OSError, ValueError, TimeoutError) as error:
        _report("FAIL", "two stages", str(error) or f"they did not finish in {timeout:g} s")
        _report("", "fix", _remedy(error))
        return 1
    devices = f"rank 0 has {first['devices']}, rank 1 has {second['devices']}"
    _report("ok", "devices", f"{devices}; {len(resources.cores())} cores")
    if first["platform"] == "cpu" and platform is None and resources.gpus(os.environ):
        _report("", "hint", "there is an NVIDIA GPU; to use it, pip install 'jax[cuda13]'")
    if not first["intact"]:
        _report("FAIL", "transfer", "an array came back changed")
        _report("", "fix", "install a matching pair: pip install --upgrade jax jaxlib")
        return 1
    _report("ok", "latency", f"{1000 * first['latency']:.2f} ms one way, for 1 KiB in a message")
    speed = (size := ping_pong.BULK_MIB) / first["bulk"]
    _report("ok", "bandwidth", f"{speed:.0f} MiB/s, for {size} MiB by the transfer server")
    return 0


def _report(status: str, subject: str, text: str) -> None:
    print(f"{status:<5}{subject:<11}" + text.replace("\n", "\n" + " " * 16), flush=True)


def _remedy(error: Exception) -> str:
    if isinstance(error, (StageTimeout, TimeoutError)):
        return "on a busy machine or a slow file system, allow more time with --timeout"
    known = (fix for pattern, fix in _REMEDIES.items() if re.search(pattern, str(error)))
    return next(known, "check that JAX works by itself: python -c 'import jax; jax.devices()'")
