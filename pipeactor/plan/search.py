"""The planner's search for the fastest strategy that fits. It depends on its arguments alone."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipeactor.plan.candidate import Candidate
from pipeactor.plan.estimate import Estimator, Rates
from pipeactor.plan.profile import Device, ModelProfile, joined
from pipeactor.plan.schedules.catalog import HANDICAPS, piece_stages
from pipeactor.plan.strategy import AUTO, USUAL_MICROBATCHES, PlanRequest, Strategy, shardable_count

_OTHER_SIZE = 1.03
_WORTH_SEARCHING_SECONDS = 0.02
"""A shorter step is mostly overhead, which stacking removes."""
_MOST_SLICES = 64


class _Division(NamedTuple):
    """Each replica's batch as that many microbatches, of which a program takes `stack`."""

    microbatches: int
    stack: int = 1


class _Option(NamedTuple):
    schedule: str
    division: _Division
    slices: int = 1


def choose(profile: ModelProfile, devices: Sequence[Device], request: PlanRequest) -> Strategy:
    """The fastest strategy that fits or, if none does, the one that needs the least memory."""
    search = _Search(profile, devices, request)
    if (fastest := search.fastest()) is not None:
        return fastest
    # Every budget is exceeded here, so each cut is the one with the lowest peak.
    starved = _Search(profile, [device._replace(memory=1) for device in devices], request)
    leanest = ((starved.evaluate(option), option) for option in starved.leanest_options())
    least, option = min(leanest, key=lambda pair: pair[0].peak)
    return search.evaluate(option, least.counts)


def schedules_for(schedule: str, chunks: int | None) -> list[str]:
    """Those to choose from, the usual one first. Raises an error if the two do not agree."""
    if not isinstance(schedule, str) or schedule != AUTO:
        piece_stages(schedule, 1, chunks)
        return [schedule]
    if chunks is None:
        return list(HANDICAPS)
    count = len(piece_stages("interleaved", 1, chunks))
    return [n for n in HANDICAPS if n == "interleaved" or len(piece_stages(n, 1)) == count]


class _Search:
    def __init__(
        self, profile: ModelProfile, devices: Sequence[Device], request: PlanRequest
    ) -> None:
        self._profile, self._devices, self._request = profile, devices, request
        self._whole = joined([*profile.parts[:-1], profile.parts[-1].with_tail(1)])
        self._rows = -(-request.rows // request.replicas)
        self._usual = request.microbatches or shardable_count(
            min(USUAL_MICROBATCHES, self._rows), self._rows, self._whole.row_multiple
        )
        self._placements = {
            name: piece_stages(name, len(devices), request.chunks)
            for name in schedules_for(request.schedule, request.chunks)
        }
        self._schedules = [
            name
            for name, placement in self._placements.items()
            if len(placement) <= len(profile.parts) and request.chunk_stages in (None, placement)
        ][: None if profile.train and len(devices) > 1 else 1]
        self._estimator = functools.cache(self._new_estimator)
        self._best: tuple[float, Strategy, _Option] | None = None

    def fastest(self) -> Strategy | None:
        """It finds the size of microbatch for one schedule, and tries the others near that size."""
        first, *others = self._schedules
        stacks = self._divisions([self._usual])
        self._try(_Option(first, division) for division in stacks)
        if self._best is not None and self._best[0] < _WORTH_SEARCHING_SECONDS:
            return self._best[1]
        divisions = stacks
        # What draws or prints for each microbatch keeps its results wherever it can.
        keeps_count = self._best is not None and self._whole.counts_microbatches
        if self._request.microbatches is None and not keeps_count:
            divisions = self._divisions(self._counts())
        self._try(_Option(first, division) for division in divisions if division not in stacks)
        if self._best is None or self._best[1].is_tight:  # smaller logits may then be faster
            self._try(o for d in divisions for o in self._sliced(_Option(first, d)))
        divisions.sort(key=self._programs)
        found = self._best[2] if self._best else self.leanest_options()[0]
        at = divisions.index(found.division)
        near = divisions[max(at - 1, 0) : at + 2]
        self._try(
            _Option(name, d, min(found.slices, self._most_slices(d)))
            for name in others
            for d in near
        )
        return self._best and self._best[1]

    def leanest_options(self) -> list[_Option]:
        counts = [self._usual] if self._request.microbatches else self._counts()
        division = max(self._divisions(counts), key=self._programs)
        options = [_Option(name, division) for name in self._schedules]
        return [each for option in options for each in (*self._sliced(option)[-1:], option)]

    def _try(self, options: Iterable[_Option]) -> None:
        for option in sorted(options, key=self._lower_bound):
            if self._best is not None and self._lower_bound(option) >= self._best[0]:
                break
            strategy = self.evaluate(option)
            score = strategy.seconds * self._handicap(option)
            if strategy.fits and (self._best is None or score < self._best[0]):
                self._best = score, strategy, option

    def evaluate(self, option: _Option, counts: Sequence[int] | None = None) -> Strategy:
        schedule, division, slices = option
        placement, programs = self._placements[schedule], self._programs(division)
        estimator = self._estimator(programs, slices)
        candidate = Candidate(estimator, self._devices, schedule, placement, programs)
        counts = counts or self._request.counts
        bounds = [0, *itertools.accumulate(counts)] if counts else candidate.best_bounds()
        return candidate.strategy(bounds, slices)._replace(**division._asdict())

    def _counts(self) -> list[int]:
        """Numbers of microbatches, of which each is well above the one before it."""
        request, multiple = self._request, self._whole.row_multiple
        even = [n for n in range(1, self._rows + 1) if request.rows % (n * request.replicas) == 0]
        if whole_shards := [n for n in even if self._rows // n % multiple == 0] * (multiple > 1):
            even = whole_shards
        else:
            even += [1 << power for power in range(self._rows.bit_length())]
            even.append(self._rows)
        counts = [self._usual]
        for count in [max(even), *even]:
            if all(max(count / other, other / count) > 1.3 for other in counts) or (
                count == max(even) and count not in counts
            ):
                counts.append(count)
        return counts

    def _divisions(self, counts: Sequence[int]) -> list[_Division]:
        """One for each size of program. Stacking the usual microbatches goes before fewer ones."""
        request, found = self._request, dict[int, _Division]()
        for count in counts:
            total = min(count * request.replicas, request.rows)
            even = request.rows % total == 0 and total % request.replicas == 0
            each = total // request.replicas
            sizes = [1]
            if even and request.may_stack and self._whole.stackable:
                sizes = [size for size in range(1, each + 1) if each % size == 0]
            if request.stack is not None:
                sizes = [max(size for size in sizes if size <= request.stack)]
            elif count != self._usual:
                sizes = [1]
            for size in sizes:
                found.setdefault(self._programs(_Division(count, size)), _Division(count, size))
        return list(found.values())

    def _programs(self, division: _Division) -> int:
        return min(division.microbatches, self._rows) // division.stack

    def _most_slices(self, division: _Division) -> int:
        if (tail := self._profile.parts[-1].tail) is None or division.stack > 1:
            return 1
        rows, tokens = tail.lengths
        return max(
            min(max(int(rows * self._scale(self._programs(division))), tokens), _MOST_SLICES), 1
        )

    def _sliced(self, option: _Option) -> list[_Option]:
        """With logits no larger than the head, and with logits as small as they get."""
        if (most := self._most_slices(option.division)) == 1:
            return []
        tail = self._profile.parts[-1].tail
        assert tail is not None
        logits = self._scale(self._programs(option.division)) * (
            tail.saved_bytes + tail.scratch_bytes
        )
        enough = 2 ** math.ceil(math.log2(max(logits / (tail.read_bytes or 1), 2)))
        return [option._replace(slices=count) for count in sorted({min(enough, most), most})]

    def _scale(self, programs: int) -> float:
        return -(-self._rows // programs) / self._profile.rows

    def _new_estimator(self, programs: int, slices: int) -> Estimator:
        request, rates = self._request, Rates.of(self._devices[0])
        scales = self._scale(programs), self._rows / programs / self._profile.rows
        sharing = request.replicas, request.shard_optimizer
        return Estimator(self._profile, rates, *scales, slices, *sharing)

    def _handicap(self, option: _Option) -> float:
        size = -(-self._rows // min(option.division.microbatches, self._rows))
        idle_devices = self._whole.row_multiple / math.gcd(size, self._whole.row_multiple)
        other = _OTHER_SIZE if option.division != (self._usual, 1) else 1
        uncached = self._estimator(self._programs(option.division), option.slices).cache_slowdown
        return HANDICAPS.get(option.schedule, 1) * other * idle_devices * uncached

    def _lower_bound(self, option: _Option) -> float:
        """The work, shared out perfectly, after the first microbatch has reached the last stage."""
        programs, stages = self._programs(option.division), len(self._devices)
        cost = self._estimator(programs, option.slices).passes((0, len(self._profile.parts)))
        each = cost.forward + cost.input_grad + cost.weight_grad
        speed = sum(device.speed for device in self._devices)
        filling = cost.forward * (stages - 1) / len(self._placements[option.schedule])
        return (programs * each + filling) / speed * self._handicap(option)
