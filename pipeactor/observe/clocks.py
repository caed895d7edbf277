"""Estimates the offset of each rank's clock from the caller's. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Reading(NamedTuple):
    """A rank's clock showed `theirs` at some moment between our `asked` and `answered`."""

    asked: float
    theirs: float
    answered: float

    @property
    def round_trip(self) -> float:
        return self.answered - self.asked

    @property
    def offset(self) -> float:
        if self.asked <= self.theirs <= self.answered:
            return 0.0  # as on one host, where the clock is the same
        return (self.asked + self.answered) / 2 - self.theirs


def to_ours(times: Sequence[float], readings: Sequence[Reading]) -> list[float]:
    """Convert a rank's times. Its clock is taken to drift evenly between the `readings`."""
    offsets = np.interp(times, [r.theirs for r in readings], [r.offset for r in readings])
    return (offsets + np.asarray(times, float)).tolist()


def causal_shifts(least_delays: Mapping[tuple[int, int], float]) -> dict[int, float]:
    """By rank, the least to add to its times so that nothing arrives before it was sent.

    `least_delays` has, by (sender, receiver), the least time that a message seemed to take.
    """
    shifts = {rank: 0.0 for pair in least_delays for rank in pair}
    for _ in list(shifts):
        for (sender, receiver), delay in least_delays.items():
            shifts[receiver] = max(shifts[receiver], shifts[sender] - delay)
    return shifts
