"""Records what a rank's compute thread is doing, and for how long."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

_BUSY, _COMPILING, _IDLE = range(3)
_ACCOUNTS = {"compile": _COMPILING, "load": _COMPILING, "wait": _IDLE, "reduce": _IDLE}
"""Any other kind of span is work."""


class Times(NamedTuple):
    """The seconds that a rank has spent working, compiling and waiting."""

    busy_s: float
    compile_s: float
    idle_s: float


class Span:
    """A `with` block whose time is recorded."""

    __slots__ = ("account", "detail", "kind", "recorder", "start")

    def __init__(self, recorder: Recorder, kind: str, detail: dict[str, Any]) -> None:
        self.recorder, self.kind, self.detail = recorder, kind, detail
        self.account = _ACCOUNTS.get(kind, _BUSY)

    def __enter__(self) -> Span:
        recorder = self.recorder
        self.start = recorder.switch(self.account)
        recorder.open.append(self)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        recorder = self.recorder
        recorder.open.pop()
        end = recorder.switch(recorder.open[-1].account if recorder.open else _IDLE)
        if self.kind == "load":
            recorder.start_counting()
        if (on_span := recorder.on_span) is not None:
            on_span(self, end)


class Recorder:
    """A rank's open spans, and its totals of time.

    The compute thread opens and closes spans; the loop may look at any time.

    Each moment counts for the innermost open span alone.
    """

    def __init__(self) -> None:
        self.open: list[Span] = []
        self.on_span: Callable[[Span, float], None] | None = None
        # Replaced whole, so that another thread never sees half of a change.
        self._ledger = [0.0, 0.0, 0.0], _IDLE, time.perf_counter()

    def span(self, kind: str, **detail: Any) -> Span:
        return Span(self, kind, detail)

    def switch(self, account: int) -> float:
        """From now on, which is returned, time counts for this account."""
        totals, earlier, since = self._ledger
        now = time.perf_counter()
        if account != earlier:
            totals = totals.copy()
            totals[earlier] += now - since
            self._ledger = totals, account, now
        return now

    def start_counting(self) -> None:
        """Busy and idle time count from the end of start-up."""
        totals, account, since = self._ledger
        self._ledger = [0.0, totals[_COMPILING], 0.0], account, since

    def times(self) -> Times:
        totals, account, since = self._ledger
        totals = totals.copy()
        totals[account] += time.perf_counter() - since
        return Times(*totals)
