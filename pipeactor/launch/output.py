"""Prefixes each line that a rank prints with the rank's number."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TextIO

STDOUT, STDERR = 1, 2


def show(rank: int, stream: int, line: str, file: TextIO | None = None) -> None:
    file = file or (sys.stdout if stream == STDOUT else sys.stderr)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or cannot encode
        file.write(f"[rank {rank}] {line}\n")
        file.flush()


def output_files() -> list[str]:
    """Tells whether two processes write to the same terminal or file."""
    names = []
    for stream in (STDOUT, STDERR):
        try:
            status = os.fstat(stream)
            names.append(f"{socket.gethostname()}:{status.st_dev}:{status.st_ino}")
        except OSError:
            names.append("")
    return names


class _Relay:
    """Stands in for `sys.stdout` or `sys.stderr`, and hands on whole lines."""

    def __init__(self, original: TextIO, on_line: Callable[[str], None]) -> None:
        self._original, self._on_line = original, on_line
        self._rest = ""
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._rest = (self._rest + text).split("\n")
        for line in lines:
            self._on_line(line)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Echo:
    """Shows each line here and in the caller, for a stage whose output nobody captures."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._files = {STDOUT: sys.stdout, STDERR: sys.stderr}
        self._forward: Callable[[int, str, bool], None] = lambda stream, line, show: None
        self._shared = {STDOUT: False, STDERR: False}
        sys.stdout = _Relay(sys.stdout, lambda line: self._echo(STDOUT, line))
        sys.stderr = _Relay(sys.stderr, lambda line: self._echo(STDERR, line))

    def forward_to(
        self, forward: Callable[[int, str, bool], None], callers_files: Sequence[str]
    ) -> None:
        self._forward = forward
        pairs = zip((STDOUT, STDERR), output_files(), callers_files, strict=True)
        self._shared = {stream: ours == theirs for stream, ours, theirs in pairs}

    def _echo(self, stream: int, line: str) -> None:
        line = line.encode(errors="backslashreplace").decode()
        show(self._rank, stream, line, self._files[stream])
        self._forward(stream, line[: 1 << 20], not self._shared[stream])
