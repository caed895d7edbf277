"""What a rank is doing, how long it has been busy, and, while tracing, what it did when."""

from __future__ import annotations

import time
from typing import Any

WORK = frozenset(
    {"forward", "backward", "input gradient", "weight gradient", "compile", "update", "load"}
)
"""The kinds of span that count as busy. In the others the rank waits for somebody."""


class Span:
    __slots__ = ("detail", "kind", "recorder", "start")

    def __init__(self, recorder: Recorder, kind: str, detail: dict[str, Any]) -> None:
        self.recorder, self.kind, self.detail = recorder, kind, detail

    def __enter__(self) -> None:
        self.start = time.perf_counter()
        self.recorder.open.append(self)

    def __exit__(self, *_: object) -> None:
        recorder, end = self.recorder, time.perf_counter()
        recorder.open.pop()
        if self.kind in WORK and not any(span.kind in WORK for span in recorder.open):
            recorder.busy_s += end - self.start
        if recorder.trace is not None:
            recorder.trace.append((self.kind, self.start, end, self.detail))


class Recorder:
    """The compute thread opens and closes spans; the loop may look at any time."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.busy_s = 0.0
        self.open: list[Span] = []
        self.trace: list[tuple[str, float, float, dict[str, Any]]] | None = None

    def span(self, kind: str, **detail: Any) -> Span:
        return Span(self, kind, detail)
