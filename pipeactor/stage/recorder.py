"""What a rank is doing, and how long it has been busy."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

_BUSY, _COMPILING, _IDLE = range(3)
_ACCOUNTS = {"compile": _COMPILING, "load": _COMPILING, "wait": _IDLE, "reduce": _IDLE}
"""Any other kind of span is work."""


class Times(NamedTuple):
    busy_s: float
    compile_s: float
    idle_s: float


class Span:
    __slots__ = ("detail", "kind", "recorder", "start")

    def __init__(self, recorder: Recorder, kind: str, detail: dict[str, Any]) -> None:
        self.recorder, self.kind, self.detail = recorder, kind, detail

    def __enter__(self) -> None:
        recorder = self.recorder
        self.start = recorder.switch(self.kind)
        recorder.open.append(self)

    def __exit__(self, *_: object) -> None:
        recorder = self.recorder
        recorder.open.pop()
        end = recorder.switch(recorder.open[-1].kind if recorder.open else "wait")
        if self.kind == "load":
            recorder.start_counting()
        if (on_span := recorder.on_span) is not None:
            on_span(self, end)


class Recorder:
    """The compute thread opens and closes spans; the loop may look at any time.

    Each moment counts for the innermost open span alone.
    """

    def __init__(self) -> None:
        self.open: list[Span] = []
        self.on_span: Callable[[Span, float], None] | None = None
        # Replaced whole, so that another thread never sees half of a change.
        self._ledger = [0.0, 0.0, 0.0], _IDLE, time.perf_counter()

    def span(self, kind: str, **detail: Any) -> Span:
        return Span(self, kind, detail)

    def switch(self, kind: str) -> float:
        """From now on, which is returned, time counts for this kind of span."""
        totals, now = self._totals()
        self._ledger = totals, _ACCOUNTS.get(kind, _BUSY), now
        return now

    def start_counting(self) -> None:
        """Busy and idle time count from the end of start-up."""
        totals, account, since = self._ledger
        self._ledger = [0.0, totals[_COMPILING], 0.0], account, since

    def times(self) -> Times:
        return Times(*self._totals()[0])

    def _totals(self) -> tuple[list[float], float]:
        totals, account, since = self._ledger
        totals, now = totals.copy(), time.perf_counter()
        totals[account] += now - since
        return totals, now
