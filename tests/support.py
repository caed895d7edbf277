"""What many tests need. None of it computes a number that a test compares against."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import pipeactor as pa

ROOT = Path(__file__).parent.parent


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol, equal_nan=False)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tobytes() == theirs.tobytes()


async def eventually(condition, seconds=60.0):
    """Wait for a condition that another process brings about."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition did not hold within {seconds} s"
        await asyncio.sleep(0.01)


class Signal:
    """An event that works across processes, and can be pickled into a layer."""

    def __init__(self, path):
        self.path = Path(path)

    def set(self):
        self.path.touch()

    def is_set(self):
        return self.path.exists()

    def wait(self, seconds=60.0):
        deadline = time.monotonic() + seconds
        while not self.is_set():
            assert time.monotonic() < deadline, f"{self.path.name} was never set"
            time.sleep(0.005)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def reserved_port(host="127.0.0.1"):
    """A port that nobody else is given, but that a listener with SO_REUSEADDR can still bind."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # only Linux lets two sockets share a port in this way
            holder.close()
        yield port


@contextlib.contextmanager
def python(*args, env=None, **options):
    """A Python process with its output captured, killed when the block ends."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *map(str, args)], env=env, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


async def finished(process, seconds=120):
    """Its (exit code, stdout, stderr), awaited without blocking the loop."""
    out, err = await asyncio.to_thread(process.communicate, timeout=seconds)
    return process.returncode, out, err


async def exit_of(command):
    """Run a command that can import the checkout. Gives its exit code and stderr."""
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            code, _, err = await finished(process)
        finally:
            process.kill()
    return code, err


def download_model_of(module):
    """An example's default model. It takes another process: the hub's client stays connected."""
    program = f"import {module} as m; print(m.download(m.DEFAULT_MODEL))"
    with python("-c", program, cwd=ROOT / "examples") as process:
        out, err = process.communicate(timeout=170)
    if "the hub did not give it" in err:
        pytest.skip(err.splitlines()[-1])
    assert process.returncode == 0, err
    return out.strip()


def script(folder, text, name="program.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(text))
    return path


class Losable(pa.InProcess):
    """Ranks in this process, of which `lose` reports one dead, as a launcher does after a crash."""

    def __init__(self):
        object.__setattr__(self, "fleets", [])

    async def _open(self, topology, devices):
        self.fleets.append(await super()._open(topology, devices))
        return self.fleets[-1]

    async def lose(self, rank=0, fleet=-1):
        self.fleets[fleet].on_exit(rank)
        await asyncio.sleep(0)  # the report takes one turn of the loop
