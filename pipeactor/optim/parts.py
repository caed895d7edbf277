"""Divides a large stage's leaves into parts, which are updated one after another.

XLA's CPU backend keeps the temporaries of all of a program's leaves alive at once. One program
for a large stage would therefore need one to three more copies of its parameters.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

SMALL_PART = 2**21
"""So many entries always fit in one part."""

PARTS_PER_STAGE = 16
"""About how many parts a stage has at most."""


class UpdatePart(NamedTuple):
    """Some of a stage's leaves. Only scalars pass between parts, as between stages."""

    stage: int
    number: int = 0


def divide(params: Sequence[Any], stages: Sequence[int]) -> list[UpdatePart]:
    """The part of each parameter."""
    totals: Counter[int] = Counter()
    for param, stage in zip(params, stages, strict=True):
        totals[stage] += param.size
    current = {stage: UpdatePart(stage) for stage in totals}
    filled: Counter[UpdatePart] = Counter()
    parts = []
    for param, stage in zip(params, stages, strict=True):
        part = current[stage]
        limit = max(SMALL_PART, totals[stage] // PARTS_PER_STAGE)
        # A few small leaves, such as a bias, join the next large one rather than form a part.
        if filled[part] > limit // 8 and filled[part] + param.size > limit:
            part = current[stage] = UpdatePart(stage, part.number + 1)
        filled[part] += param.size
        parts.append(part)
    return parts
