"""Running a scenario in namespaces of its own: a network with only loopback, and private mounts.

Every process in there ends with the scenario, and nothing in there can reach outside. The
scenario has no privileges, except for what it sets up by `shell` or `privileged`.
"""

import asyncio
import functools
import importlib
import os
import subprocess
import sys

import psutil
import pytest

from scripts.privileges import drop, privileged
from tests.support import ROOT

_UNSHARE = [
    *("unshare", *(["--user", "--map-root-user"] if os.geteuid() else [])),
    *("--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"),
]
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

allowed = False
"""Whether the test that is running has the marker `privileged`."""


@functools.cache
def _problem(trial):
    try:
        command = [*_UNSHARE, "sh", "-c", trial]
        done = privileged(
            subprocess.run, command, env={"PATH": _PATH}, capture_output=True, timeout=30
        )
    except OSError as error:
        return str(error)
    return done.stderr.decode().strip() or "it failed" if done.returncode else None


def run(scenario, *args, needs="ip link set lo up", seconds=170):
    """Await `scenario(*args)` in there, and give its output. It skips if `needs` fails there."""
    assert allowed, "a test that makes namespaces must say so, by @pytest.mark.privileged"
    if problem := _problem(needs):
        pytest.skip(f"it needs root or user namespaces: {problem}")
    python = [
        sys.executable,
        "-u",
        "-Xfaulthandler",
        "-m",
        __name__,
        scenario.__module__,
        scenario.__name__,
    ]
    # The shell stays as process 1, to reap orphans. Without a session of its own, its process group
    # would read as 0 in there, which to `killpg` means the test runner's.
    command = [*_UNSHARE, "setsid", "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", *python]
    done = privileged(
        subprocess.run,
        [*command, *map(str, args)],
        cwd=ROOT,
        env={**os.environ, "PATH": _PATH},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=seconds,
    )
    assert done.returncode == 0, f"{done.stdout}\nIt ended with status {done.returncode}."
    return done.stdout


def shell(*lines):
    """Set something up from within a scenario, as its administrator."""
    privileged(subprocess.run, ["sh", "-ec", "\n".join(lines)], check=True)


if __name__ == "__main__":
    drop()
    module, name, *arguments = sys.argv[1:]
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    asyncio.run(getattr(importlib.import_module(module), name)(*arguments))
