"""Warns of steps that were skipped, and raises after too many in a row."""

from __future__ import annotations

import logging

from pipeactor.core import checks

logger = logging.getLogger("pipeactor")


class SkippedSteps:
    """Counts the steps that were skipped in a row, of which `most` are allowed."""

    def __init__(self, most: int | None) -> None:
        self._most = None if most is None else checks.integer("max_skipped", most, 0)
        self._in_a_row = 0

    def count(self, step: int, reason: str | None) -> None:
        """`reason` is why the step was skipped, or None if it was applied."""
        self._in_a_row = 0 if reason is None else self._in_a_row + 1
        if self._most is not None and self._in_a_row > self._most:
            raise FloatingPointError(
                f"step {step} is skipped, because {reason}. That makes {self._in_a_row} in a row, "
                f"and max_skipped is {self._most}"
            )
        if reason is not None:
            logger.warning("step %d is skipped, because %s", step, reason)
