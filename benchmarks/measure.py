"""A contender's side of a run: its settings, its clocks and its result."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace

# The section's workload and the contender's options, and from the runner: `rank`, `scratch`
# (a folder for this run), `port` (a free one), `runner` (a socket's descriptor) and `launched`.
# `main` adds `imported`. Both times are on the monotonic clock, which processes share.
Settings = SimpleNamespace


@dataclass
class Result:
    metrics: dict[str, float] = field(default_factory=dict)
    # What was computed. All contenders on one workload must agree on it.
    answer: list[float] = field(default_factory=list)


def pause(settings: Settings) -> None:
    """Leave the cores to the other contenders until this one's next turn. Every rank calls it."""
    os.write(settings.runner, b".")
    os.read(settings.runner, 1)


class Laps:
    """Times the body of a `for` loop, after `warmup` passes that do not count."""

    def __init__(self, count: int, warmup: int = 0) -> None:
        self.count, self.warmup = count, warmup
        self.seconds: list[float] = []

    def __iter__(self) -> Iterator[None]:
        for lap in range(-self.warmup, self.count):
            started = time.perf_counter()
            yield
            if lap >= 0:
                self.seconds.append(time.perf_counter() - started)

    @property
    def median_ms(self) -> float:
        return 1000 * statistics.median(self.seconds)

    @property
    def mean_ms(self) -> float:
        return 1000 * statistics.fmean(self.seconds)


class TrainingLog(Laps):
    """Laps of training steps, with their losses and the time to the first one.

    Each turn has its own warm-up, since a step may leave its update to the start of the next.
    """

    # Later losses drift apart by rounding alone.
    COMPARED_LOSSES = 3

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.count, settings.warmup)
        self.settings = settings
        self.losses: list[float] = []
        self.first_loss_at = 0.0

    def __iter__(self) -> Iterator[None]:
        for turn in range(self.settings.turns):
            if turn:
                pause(self.settings)
            yield from super().__iter__()

    def record(self, loss: float) -> None:
        if not self.losses:
            self.first_loss_at = time.monotonic()
        self.losses.append(loss)

    def result(self, peak_mib: float | None = None) -> Result:
        metrics = {
            "step": self.mean_ms,  # not the median, which would hide periodic work
            "fastest step": 1000 * min(self.seconds),
            "from launch": self.first_loss_at - self.settings.launched,
            "after imports": self.first_loss_at - self.settings.imported,
        }
        if peak_mib is not None:
            metrics["largest process"] = peak_mib
        return Result(metrics, self.losses[: self.COMPARED_LOSSES])


def stream_metrics(started: float, ends: list[float]) -> dict[str, float]:
    """From the times at which calls ended. A stretch is a quarter of them."""
    length = max(1, len(ends) // 4)
    shortest = min(last - first for first, last in zip(ends, ends[length:], strict=False))
    return {"throughput": len(ends) / (ends[-1] - started), "fastest stretch": length / shortest}


def main(run: Callable[[Settings], Result]) -> None:
    settings = Settings(**json.loads(sys.argv[1]), imported=time.monotonic())
    result = run(settings)
    if settings.rank == 0:
        Path(settings.scratch, "result.json").write_text(json.dumps(asdict(result)))
