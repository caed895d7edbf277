"""Run one contender once, turn by turn, in fresh processes, and leave none behind."""

import contextlib
import functools
import importlib.util
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

from benchmarks.machine import core_share
from benchmarks.measure import Result
from benchmarks.plan import Contender
from scripts.privileges import WITHOUT, privileged

ROOT = Path(__file__).resolve().parent.parent
_NEW_NETWORK = ["unshare", *(["--user", "--map-root-user"] if os.geteuid() else []), "--net"]
# A network with loopback alone, and a PID namespace that takes every descendant down with it.
ISOLATE = [
    *_NEW_NETWORK,
    *("--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"', "sh"),
    *WITHOUT,
]


def over_link(megabits: int) -> list[str]:
    """Runs a command in a network of its own, whose loopback carries that much a second in all."""
    script = (
        "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && "
        f'tc qdisc add dev lo root tbf rate {megabits:d}mbit burst 1mb latency 100ms && exec "$@"'
    )
    return [*_NEW_NETWORK, "sh", "-c", script, "sh"]


class ContenderFailed(Exception):
    pass


@functools.cache
def isolation_problem() -> str | None:
    try:
        trial = privileged(
            subprocess.run, [*ISOLATE, "true"], capture_output=True, text=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


def reason_to_skip(contender: Contender, gpus: list[str]) -> str | None:
    if contender.needs and not importlib.util.find_spec(contender.needs):
        return f"{contender.needs} is not installed"
    if 0 < len(gpus) < contender.devices:
        return f"it needs {contender.devices} GPUs"
    if contender.exempt and os.geteuid():
        return "it needs root"
    if contender.isolated and (problem := isolation_problem()):
        return f"it may probe outside addresses, and cannot be confined to loopback here: {problem}"
    return None


def launch(
    contender: Contender, workload: dict[str, Any], gpus: list[str], timeout: float
) -> Generator[Result | None]:
    """None after each of its turns but the last, and then its result."""
    source = contender.source or ROOT
    env = {
        **os.environ,
        **contender.env,
        "PYTHONPATH": os.pathsep.join(map(str, [source, source / "examples", ROOT])),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "PYTHONDONTWRITEBYTECODE": "",  # or only pipeactor, installed editable, lacks bytecode
    }
    env.pop("JAX_COMPILATION_CACHE_DIR", None)  # every start compiles anew
    if not gpus:
        env["JAX_PLATFORMS"] = "cpu"
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench")))
        log = stack.enter_context(open(scratch / "log", "ab"))
        settings = workload | contender.options
        with socket.create_server(("127.0.0.1", 0)) as probe:
            settings["port"] = probe.getsockname()[1]
        settings |= {"scratch": str(scratch), "launched": time.monotonic()}
        start = subprocess.Popen
        if contender.isolated or contender.exempt:
            start = functools.partial(privileged, start)
        processes, sockets = [], []
        for rank in range(contender.ranks):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            sockets.append(ours)
            command = [
                *_placement(contender, rank, gpus),
                *(sys.executable, "-m", f"benchmarks.contenders.{contender.module}"),
                json.dumps(settings | {"rank": rank, "runner": theirs.fileno()}),
            ]
            processes.append(
                start(
                    command,
                    cwd=source,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    pass_fds=[theirs.fileno()],
                )
            )
            stack.callback(_end_group, processes[-1])
        try:
            while _wait_for_pause(processes, sockets, timeout):
                yield None
                for each in sockets:
                    each.send(each.recv(1))
        except ContenderFailed as problem:
            tail = (scratch / "log").read_text(errors="replace").splitlines()[-30:]
            raise ContenderFailed("\n".join([str(problem), *tail])) from None
        result = Result(**json.loads((scratch / "result.json").read_text()))
    yield result


def _placement(contender: Contender, rank: int, gpus: list[str]) -> list[str]:
    """The commands that put a process on its cores and its network."""
    if contender.isolated:
        return ISOLATE
    if contender.ranks > 1:
        # Without batch scheduling, gloo's threads keep preempting the one that computes.
        cores = ",".join(map(str, core_share(rank, contender.ranks)))
        return ["chrt", "--batch", "0", "taskset", "--cpu-list", cores]
    if contender.one_core and not gpus:
        return ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    return []


def _wait_for_pause(
    processes: list[subprocess.Popen], sockets: list[socket.socket], timeout: float
) -> bool:
    """False if all ranks end instead. It raises at once, since one may wait for a failed one."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if failure := next(filter(None, statuses), None):
            raise ContenderFailed(f"exited with status {failure}")
        if None not in statuses:
            return False
        if len(select.select(sockets, [], [], 0)[0]) == len(sockets):
            return True
        time.sleep(0.1)
    raise ContenderFailed(f"no result after {timeout:g} s")


def _end_group(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
