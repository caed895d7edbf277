"""The scheduler of inference calls: which run next at a stage, and how many together. No I/O."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# A size's runs may be slowed by other work, so one that has lost is tried again now and then.
_TRIALS, _RUNS_PER_RETRIAL = 3, 64
_MESSAGE_SECONDS = 5e-4  # what a batch saves for each call besides the program's time
_LEAST_GAIN = 1.1
_LONGEST_SECONDS = 0.15
_LARGEST_WEIGHT = 8
_FORGETTING = 0.125  # of a call in flight, for each call that arrives


class FairQueue(Generic[K, T]):
    """Calls by kind, with weighted fair queueing among the kinds, and in order within each.

    A kind's weight is the number of runs that it has waiting, up to a limit. So a backlog, such as
    many new prompts, is cleared before much time goes to the half-empty batches beside it. Yet a
    short call's wait does not grow with the number of long ones ahead of it.
    """

    def __init__(self) -> None:
        self.waiting: dict[K, deque[T]] = {}
        self._now = 0.0
        """The seconds that a kind would have had, if it had always had calls waiting."""
        self._served: dict[K, float] = {}
        """The same clock for each kind. One that has been idle has saved nothing up."""
        self._weight = 1

    def add(self, kind: K, call: T) -> None:
        if kind not in self.waiting:
            self.waiting[kind] = deque()
            self._served[kind] = max(self._now, self._served.get(kind, 0.0))
        self.waiting[kind].append(call)

    def next_kind(self) -> K:
        return min(self.waiting, key=self._served.__getitem__)

    def take(self, kind: K, count: int) -> list[T]:
        line = self.waiting[kind]
        self._weight = min(math.ceil(len(line) / count), _LARGEST_WEIGHT)
        calls = [line.popleft() for _ in range(min(count, len(line)))]
        if not line:
            del self.waiting[kind]
        return calls

    def charge(self, kind: K, seconds: float) -> None:
        """Count a run of the calls that were taken last."""
        start, seconds = self._served[kind], seconds / self._weight
        self._served[kind] = start + seconds
        self._now = max(self._now, start) + seconds / len({kind, *self.waiting})
        self._served = {
            each: served
            for each, served in self._served.items()
            if served > self._now or each in self.waiting
        }


class Demand:
    """How many calls are in the pipeline, as the recent ones have reported it.

    It falls slowly, since a sequence that is between two calls is in no report.
    """

    def __init__(self, stages: int) -> None:
        self._stages, self.calls = stages, 1.0

    def report(self, calls: int) -> None:
        self.calls = max(float(calls), self.calls - _FORGETTING)

    @property
    def fair_batch(self) -> int:
        """The largest batch that leaves as many calls for each of the other stages."""
        return math.ceil(self.calls / self._stages)


class BatchSizes:
    """The batch sizes of one kind of call: which are ready, and what each has been seen to take.

    Attributes:
        ready: The sizes that have a program.
        most: No larger size is tried. Lower it when one cannot be compiled, or does not fit.
        pads: Whether a program may run on fewer calls than its size.
    """

    def __init__(self, max_batch: int, *, pads: bool) -> None:
        self.ready, self.most, self.pads = {1}, max_batch, pads
        self._sizes = [*(1 << n for n in range((max_batch - 1).bit_length())), max_batch]
        self._seconds: dict[int, float] = {}
        self._runs: Counter[int] = Counter()
        self._choices: dict[tuple[int, frozenset[int], int], int] = {}

    def record(self, size: int, seconds: float, *, disturbed: bool = False) -> None:
        """A `disturbed` run shared its cores, so it can win a size's trial but not lose it."""
        # A batch must make up for the delay of its first call.
        seconds = (seconds + _MESSAGE_SECONDS) * (_LEAST_GAIN if size > 1 else 1)
        if seconds < self._seconds.get(size, math.inf):
            self._seconds[size] = seconds
            self._choices.clear()
        self._runs[size] += not disturbed

    def choose(self, waiting: int) -> int:
        """The ready size that gets through that many calls fastest, or one that is on trial."""
        fitting = self._fitting(waiting)
        largest = max(size for size in self.ready if size <= fitting)
        trials = _TRIALS + self._runs.total() // _RUNS_PER_RETRIAL
        return largest if largest > 1 and self._runs[largest] < trials else self._fastest(waiting)

    def missing(self, waiting: int) -> int | None:
        """The size to compile for that many calls, if one is worth it."""
        if 1 not in self._seconds:
            return None
        # A batch holds up all other calls, so a slow one grows only while growing has paid off.
        best = self._fastest(self.most)
        reach = max(2 * best, int(_LONGEST_SECONDS * best / self._seconds[best]))
        size = min(self._fitting(waiting), max(s for s in self._sizes if s <= reach))
        return None if size in self.ready else size

    def _fitting(self, waiting: int) -> int:
        sizes = [size for size in self._sizes if size <= self.most]
        if self.pads:
            return next((size for size in sizes if size >= waiting), sizes[-1])
        return max(size for size in sizes if size <= waiting)

    def _fastest(self, waiting: int) -> int:
        """The calls that a size leaves over count too, or batches would crumble."""
        usable = frozenset(self.ready & self._seconds.keys())
        if (key := (waiting, usable, self.most)) not in self._choices:
            plans = [(0.0, -1)]  # for each number of calls, the least time and minus its first size
            for count in range(1, waiting + 1):
                fit = (
                    s for s in usable if s <= (self.most if self.pads else min(self.most, count))
                )
                options = [(self._seconds[s] + plans[max(count - s, 0)][0], -s) for s in fit]
                plans.append(min(((round(t, 9), s) for t, s in options), default=plans[0]))
            self._choices[key] = -plans[waiting][1]
        return self._choices[key]
