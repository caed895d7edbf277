"""Asynchronous dispatch: launches programs on an accelerator without waiting for each."""

from __future__ import annotations

import os
from collections import deque
from typing import Any

from pipeactor.compute.placement import Placement
from pipeactor.core.failure import blame

_PROGRAMS_AHEAD = 2


def is_ahead(placement: Placement) -> bool:
    """On a CPU the host's work and the device's share the cores, so nothing would be gained."""
    default = "0" if placement.device.platform == "cpu" else "1"
    return os.environ.get("PIPEACTOR_DISPATCH_AHEAD", default) == "1"


class InFlight:
    """The programs that have been launched and not yet awaited, oldest first.

    There are few, since each holds the memory of its results from its launch on.
    """

    def __init__(self) -> None:
        self._launched: deque[tuple[Any, blame]] = deque()

    def add(self, result: Any, culprit: blame) -> None:
        self._launched.append((result, culprit))
        self.wait(_PROGRAMS_AHEAD)

    def wait(self, keep: int = 0) -> None:
        """Raises the error of the oldest program that has failed."""
        while len(self._launched) > keep:
            result, culprit = self._launched.popleft()
            try:
                with culprit:
                    if not result.is_deleted():  # else a later program has it, and its error too
                        result.block_until_ready()
            except BaseException:
                self._launched.clear()  # these fail because that one has
                raise
