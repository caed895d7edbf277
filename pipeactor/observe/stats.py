"""What the ranks have done so far, as numbers and as a table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_ENOUGH_SECONDS, _LAGGING = 0.1, 1.2
_HEADINGS = (
    *("rank", "stage", "layers", "busy s", "idle s", "busy", "compile s"),
    *("pulled", "inline", "pinned", "sequences", "calls", "batch"),
)


@dataclass(frozen=True)
class RankStats:
    """One rank's totals since its process loaded its layers.

    Attributes:
        busy_s: Running layers and updates.
        idle_s: Waiting: for work, for a neighbour, or in a reduction.
        compile_s: Loading, tracing and compiling, which is neither busy nor idle. Batches compile
            beside the work, and that time counts here as well.
        bytes_pulled, bytes_inline: Received from other ranks, by pulls and inside messages.
        bytes_pinned: Offered to other ranks, and not yet pulled.
        sequences: How many sequences have state here.
        calls, programs: The inference calls that it has run, and in how many batches.
    """

    rank: int
    stage: int
    layers: list[int]
    busy_s: float
    compile_s: float
    idle_s: float
    bytes_pulled: int
    bytes_inline: int
    bytes_pinned: int
    sequences: int
    calls: int = 0
    programs: int = 0

    @property
    def busy_fraction(self) -> float:
        return self.busy_s / (self.busy_s + self.idle_s) if self.busy_s else 0.0


class Stats(list[RankStats]):
    """A list by rank, which prints as a table. `work` is what the plan has given each stage."""

    def __init__(self, ranks: Iterable[RankStats] = (), work: Sequence[float] = ()) -> None:
        super().__init__(ranks)
        self._work = work

    @property
    def speeds(self) -> list[float] | None:
        """If a stage lags, the `speeds=` under which the stages would be about equally busy."""
        stages = range(len(self._work))
        busy = [max(rank.busy_s for rank in self if rank.stage == stage) for stage in stages]
        if len(busy) < 2 or min(busy) < _ENOUGH_SECONDS or min(self._work) <= 0:
            return None
        rates = [work / seconds for work, seconds in zip(self._work, busy, strict=True)]
        if max(busy) < _LAGGING * min(busy) or max(rates) < _LAGGING * min(rates):
            return None
        return [float(f"{rate / max(rates):.2g}") for rate in rates]

    @property
    def bottleneck(self) -> RankStats | None:
        """The busiest rank, or None before any work."""
        return max((rank for rank in self if rank.busy_s), key=lambda r: r.busy_s, default=None)

    def __str__(self) -> str:
        rows = [_HEADINGS, *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        advice = [f"a stage lags; try speeds={speeds}"] if (speeds := self.speeds) else []
        return "\n".join([*lines, self._verdict(), *advice])

    __repr__ = __str__

    def _verdict(self) -> str:
        if (worst := self.bottleneck) is None:
            return "bottleneck: none yet, since no stage has run anything"
        mean = sum(rank.busy_s for rank in self) / len(self)
        return (
            f"bottleneck: stage {worst.stage} (rank {worst.rank}), "
            f"with {worst.busy_s / mean:.2f} times the mean busy time"
        )


def _cells(rank: RankStats) -> tuple[str, ...]:
    return (
        *(str(rank.rank), str(rank.stage), _ranges(rank.layers)),
        *(f"{rank.busy_s:.3f}", f"{rank.idle_s:.3f}", f"{rank.busy_fraction:.0%}"),
        f"{rank.compile_s:.2f}",
        *map(_size, (rank.bytes_pulled, rank.bytes_inline, rank.bytes_pinned)),
        *(str(rank.sequences), str(rank.calls), f"{rank.calls / max(rank.programs, 1):.1f}"),
    )


def _ranges(indices: list[int]) -> str:
    firsts = [i for i in indices if i - 1 not in indices]
    lasts = [i for i in indices if i + 1 not in indices]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"
