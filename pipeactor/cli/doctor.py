"""`pipeactor doctor`: check that this machine can run a pipeline, and say how to fix it if not."""

import argparse
import asyncio
import importlib
import math
import os
import platform
from collections.abc import Callable

from pipeactor.cli import installation, report
from pipeactor.core import checks
from pipeactor.errors import PipelineError
from pipeactor.version import __version__

HELP = "check the versions, the devices and a transfer between two processes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--platform", choices=("cpu", "gpu", "tpu"), help="default: the one that JAX chooses")
    add("--full", action="store_true", help="run a self-test of about two minutes on the devices")
    add("--timeout", type=float, default=120.0, help="seconds for each part (default: %(default)g)")


def run(args: argparse.Namespace) -> int:
    timeout = checks.seconds("--timeout", args.timeout)
    found = ((name, installation.version(name)) for name in installation.PACKAGES)
    listing = [f"pipeactor {__version__}", f"Python {platform.python_version()}"]
    listing += (f"{name} {version}" for name, version in found if version)
    faults = installation.faults(timeout)
    report.line("FAIL" if faults else "ok", "versions", ", ".join(listing))
    for fault in faults:
        report.line("FAIL", "package", fault.problem)
        report.line("", "fix", fault.remedy)
    if faults:
        return 1
    try:
        check = _load(full=args.full)
    except Exception as error:
        report.line(
            "FAIL", "import", f"pipeactor cannot be imported: {type(error).__name__}: {error}"
        )
        report.line("", "fix", "upgrade pipeactor, or install the JAX that its lock file names")
        return 1
    return check(args.platform, timeout)


def _load(*, full: bool) -> Callable[[str | None, float], int]:
    """Import what the check needs, which may fail with a JAX that is too new."""
    if full:
        return importlib.import_module("pipeactor.cli.selftest.parts").main
    importlib.import_module("pipeactor.cli.ping_pong")
    return _check_two_stages


def _check_two_stages(platform: str | None, timeout: float) -> int:
    from pipeactor import Local
    from pipeactor.cli import ping_pong
    from pipeactor.launch import resources

    try:
        # A slow start has its own, more telling, error.
        trial = asyncio.wait_for(ping_pong.measure(Local(platform), timeout), timeout + 1)
        first, second = asyncio.run(trial)
    except (PipelineError, OSError, ValueError, TimeoutError) as error:
        report.line("FAIL", "two stages", str(error) or f"they did not finish in {timeout:g} s")
        alone = "check that JAX works by itself: python -c 'import jax; jax.devices()'"
        report.line("", "fix", report.remedy(error) or alone)
        return 1
    devices = f"rank 0 has {first['devices']}, rank 1 has {second['devices']}"
    report.line("ok", "devices", f"{devices}; {len(resources.cores())} cores")
    if first["platform"] == "cpu" and platform is None and resources.gpus(os.environ):
        report.line("", "hint", "there is an NVIDIA GPU; to use it, pip install 'jax[cuda13]'")
    if not first["intact"]:
        report.line("FAIL", "transfer", "an array came back changed")
        report.line("", "fix", "install a matching pair: pip install --upgrade jax jaxlib")
        return 1
    report.line(
        "ok", "latency", f"{1000 * first['latency']:.2f} ms one way, for 1 KiB in a message"
    )
    speed = (size := ping_pong.BULK_MIB) / first["bulk"]
    report.line("ok", "bandwidth", f"{speed:.0f} MiB/s, for {size} MiB by the transfer server")
    _report_memlock(on_cpu=first["platform"] == "cpu")
    return 0


def _report_memlock(*, on_cpu: bool) -> None:
    from pipeactor.transport.pulls import window

    limit = window.memlock_limit()
    ours, unlimited = (window.choose(each, 0, on_cpu) for each in (limit, math.inf))
    stated = "no limit" if limit == math.inf else f"ulimit -l is {limit // 1024:.0f} KiB"
    if ours == unlimited:
        cost = "pulls run at full speed"
    elif ours is None:
        cost = "no pull fits, so large arrays go in messages, which is slower"
    else:
        share = ours.chunks * ours.chunk_bytes
        slower = "a little slower" if share >= 1 << 20 else "up to four times slower"
        cost = f"a pull is copied and sent {share // 1024} KiB at a time, which is {slower}"
    report.line("ok", "memlock", f"{stated}; {cost}")
    if ours != unlimited:
        report.line("", "hint", "raise `ulimit -l`; for Docker, pass --ulimit memlock=-1")
