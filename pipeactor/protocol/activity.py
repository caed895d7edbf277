"""What each rank is doing, and which of them holds the others up. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Activity(NamedTuple):
    """A rank's answer to "what are you doing?".

    Attributes:
        doing: In words, such as "running the forward pass of microbatch 3". Empty if idle.
        seconds: For how long.
        awaited: The ranks that it is waiting for. Empty if it is at work, or idle.
        calls: The numbers of the calls that it runs or has queued.
    """

    doing: str
    seconds: float
    awaited: list[int]
    calls: list[int]
    busy_s: float
    stack: str

    @property
    def at_work(self) -> bool:
        return bool(self.doing) and not self.awaited


Activities = Mapping[int, Activity | None]
"""By rank. None stands for a rank that did not answer."""


def describe(activity: Activity | None) -> str:
    if activity is None:
        return "does not answer: it holds the GIL, or is frozen"
    if not activity.doing:
        return "is idle"
    return f"has been {activity.doing} for {activity.seconds:.1f} s"


def holder(activities: Activities, call: int | None = None) -> int:
    """The rank that holds the work: that of `call`, if it is known where that is."""
    answers = {rank: activity for rank, activity in activities.items() if activity is not None}
    suspects = {rank for rank, activity in answers.items() if call in activity.calls}
    for _ in activities:
        suspects |= {peer for rank in suspects & answers.keys() for peer in answers[rank].awaited}
    suspects = (suspects & activities.keys()) or set(activities)
    if silent := suspects - answers.keys():
        return min(silent)
    if working := [rank for rank in sorted(suspects) if answers[rank].at_work]:
        return max(working, key=lambda rank: answers[rank].seconds)
    return max(sorted(suspects), key=lambda rank: answers[rank].busy_s)
