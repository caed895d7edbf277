"""Running the self-test's parts, each whatever became of those before it."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import jax

from pipeactor import Topology
from pipeactor.cli import report
from pipeactor.launch import assignment, caller
from pipeactor.launch.resources import Hardware


class WrongResultError(Exception):
    """A part ran to its end, but did not give what it should."""


class Check(NamedTuple):
    """One part, and one line of the report. `run` says what it found, or raises.

    It is skipped on hardware that has no room for `topology`, with `devices` for each rank.
    """

    subject: str
    title: str
    run: Callable[[], Awaitable[str]]
    topology: Topology
    devices: int = 1


def run(parts: Iterable[Check], hardware: Hardware, timeout: float) -> int:
    """Print a line for each part and a summary, and give the exit status."""
    started = time.monotonic()
    # By default GPUs and TPUs multiply with fewer bits than the CPU, where the reference runs.
    with caller.on_cpu(), jax.default_matmul_precision("highest"):
        counts = Counter(_run_part(part, hardware, timeout) for part in parts)
    summary = f"{counts['ok']} passed, {counts['FAIL']} failed, {counts['skip']} skipped"
    summary += f", in {time.monotonic() - started:.0f} s"
    report.line("FAIL" if counts["FAIL"] else "ok", "self-test", summary)
    return 1 if counts["FAIL"] else 0


def why_skipped(part: Check, hardware: Hardware) -> str | None:
    try:
        assignment.assign(hardware, part.topology, part.devices)
    except ValueError as error:
        return str(error)
    return None


def _run_part(part: Check, hardware: Hardware, timeout: float) -> str:
    status, text, fix = "skip", why_skipped(part, hardware), None
    if text is None:
        try:
            status, text = "ok", asyncio.run(asyncio.wait_for(part.run(), timeout))
        except WrongResultError as error:
            status, text = "FAIL", str(error)
        except Exception as error:
            status, fix = "FAIL", report.remedy(error)
            late = type(error) is TimeoutError
            text = f"no result in {timeout:g} s" if late else f"{type(error).__name__}: {error}"
    report.line(status, part.subject, f"{part.title}: {text.rstrip()}")
    if fix is not None:
        report.line("", "fix", fix)
    return status
