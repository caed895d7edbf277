"""A stage as a child process whose output is read, line by line, whatever the parent does."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from pipeactor.launch.base import ExitInfo
from pipeactor.launch.output import STDERR, STDOUT
from pipeactor.transport.sockets import token

STDERR_LINES = 40
_LONGEST_LINE = 1 << 20
_POLL_SECONDS = 0.1
IDLE_SECONDS = 120
"""How long a process waits to be told its rank."""
# `-m pipeactor.stage`, but importing JAX is faster without the collector, which `main` turns on.
_PROGRAM = (
    "import gc; gc.disable(); from pipeactor.stage.main import main_when_told; "
    f"main_when_told({IDLE_SECONDS})"
)


def spawn(env: Mapping[str, str], cores: Sequence[int]) -> subprocess.Popen[bytes]:
    """A child that imports what a rank needs, and then reads its arguments from its input."""
    child = subprocess.Popen(
        [sys.executable, "-u", "-P", "-c", _PROGRAM],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,  # Ctrl-C and Ctrl-Z in the terminal are for the caller alone
    )
    if cores and hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(child.pid, cores)
    return child


class StageProcess:
    """A child process that serves one rank.

    `on_line(stream, line)` and `on_exit()` are called from a thread of its own.

    If `tied`, the kernel kills the process when the thread that started it ends. `child` is
    one that `spawn` has already started with this environment.
    """

    def __init__(
        self,
        rank: int,
        coordinator: str,
        env: Mapping[str, str],
        on_line: Callable[[int, str], None],
        on_exit: Callable[[], None],
        cores: Sequence[int] = (),
        *,
        tied: bool = False,
        child: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self._on_line, self._on_exit = on_line, on_exit
        self._stderr: deque[str] = deque(maxlen=STDERR_LINES)
        options = ["--rank", str(rank), "--coordinator", coordinator, "--parent", str(os.getpid())]
        options += ["--tied"] if tied else []
        self._process = child = child or spawn(env, cores)
        self.pid = child.pid
        assert child.stdin
        with contextlib.suppress(BrokenPipeError), child.stdin:  # the reader reports its end
            child.stdin.write(json.dumps([options, env[token.VARIABLE]]).encode() + b"\n")
        self._reader = threading.Thread(target=self._read, name="pipeactor-output", daemon=True)
        self._reader.start()

    @property
    def running(self) -> bool:
        """False once the process has ended and all that it wrote has been handed on."""
        return self._reader.is_alive()

    def exit_info(self) -> ExitInfo:
        return ExitInfo(self._process.returncode, list(self._stderr))

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _read(self) -> None:
        process = self._process
        rest = {STDOUT: b"", STDERR: b""}
        with process, selectors.DefaultSelector() as selector:
            assert process.stdout and process.stderr
            selector.register(process.stdout, selectors.EVENT_READ, STDOUT)
            selector.register(process.stderr, selectors.EVENT_READ, STDERR)
            while selector.get_map():
                ready = selector.select(_POLL_SECONDS)
                if not ready and process.poll() is not None:
                    break  # a child of its own keeps the pipes open
                for key, _ in ready:
                    if not (data := os.read(key.fd, 1 << 16)):
                        selector.unregister(key.fileobj)
                    *lines, rest[key.data] = (rest[key.data] + data).split(b"\n")
                    if len(rest[key.data]) > _LONGEST_LINE:
                        lines, rest[key.data] = [*lines, rest[key.data]], b""
                    self._hand_on(key.data, lines)
            for stream, line in rest.items():
                self._hand_on(stream, [line] if line else [])
        self._kill_group()  # whatever its layers have started
        self._on_exit()

    def _hand_on(self, stream: int, lines: Sequence[bytes]) -> None:
        for raw in lines:
            line = raw.decode(errors="replace")
            if stream == STDERR:
                self._stderr.append(line)
            self._on_line(stream, line)
