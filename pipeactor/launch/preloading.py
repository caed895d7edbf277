"""Starts the ranks' processes early, so that they import JAX while the caller cuts a model."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from pipeactor.launch import process
from pipeactor.transport.sockets import token

_lock = threading.RLock()  # a finalizer may run while it is held


class Preloaded:
    """One process for each pair of an environment and its cores.

    They hold no device and no socket. Making a new set ends the one before, so that many
    pipelines that have yet to start cost no more than one.
    """

    _latest: Preloaded | None = None

    def __init__(self, places: Iterable[tuple[Mapping[str, str], Sequence[int]]]) -> None:
        self._owner = os.getpid()
        # Well before the processes give up, so that none does while it is being taken.
        self._expiry = time.monotonic() + process.IDLE_SECONDS * 0.8
        self._waiting: list[tuple[object, subprocess.Popen[bytes]]] = []
        with _lock:
            if Preloaded._latest is not None:
                Preloaded._latest.close()
            Preloaded._latest = self
            for env, cores in places:
                self._waiting.append((_inheritance(env, cores), process.spawn(env, cores)))

    @classmethod
    def take(cls, env: Mapping[str, str], cores: Sequence[int]) -> subprocess.Popen[bytes] | None:
        """A process that is just what starting one now would give, if there is one."""
        with _lock:
            if (self := cls._latest) is None or time.monotonic() > self._expiry:
                return None
            wanted = _inheritance(env, cores)
            for index, (inherited, child) in enumerate(self._waiting):
                if inherited == wanted and child.poll() is None:
                    return self._waiting.pop(index)[1]
        return None

    def close(self) -> None:
        """End those that have not been taken."""
        with _lock:
            waiting, self._waiting = self._waiting, []
        for _, child in waiting if os.getpid() == self._owner else ():
            with child:
                child.kill()


def _inheritance(env: Mapping[str, str], cores: Sequence[int]) -> object:
    folder = os.stat(os.curdir)
    ours = os.getpid(), os.geteuid(), folder.st_dev, folder.st_ino
    return {**env, token.VARIABLE: ""}, tuple(cores), ours
