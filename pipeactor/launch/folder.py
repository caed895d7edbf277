"""A private temporary folder, with a path short enough for ipc sockets."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path

_PREFIX = "pipeactor-run-"
_LOCK = "lock"
_LONGEST_PARENT = 60  # a socket's whole path is limited to about 100 bytes


class PrivateFolder:
    """A temporary folder for one pipeline's sockets.

    Mode 0700. One that a killed program left behind is removed by the next that starts.
    """

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > _LONGEST_PARENT:
            parent = "/tmp"
        _sweep(Path(parent))
        self.path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        lock, name = tempfile.mkstemp(dir=self.path)
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(name, os.path.join(self.path, _LOCK))  # it is never seen unlocked
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())


def _remove(path: str, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(path, ignore_errors=True)
        os.close(lock)


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with open(folder / _LOCK) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
