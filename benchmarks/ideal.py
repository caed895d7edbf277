"""The most that a schedule can gain over one core."""

from typing import Any

from benchmarks.plan import Contender
from benchmarks.workloads import STAGES
from pipeactor import schedules


def ideal_speedup(contender: Contender, workload: dict[str, Any]) -> float:
    """With equal stages, passes F, I and W of equal length, and no time between them."""
    name = contender.options.get("schedule")
    if name is None:  # inference, which never drains
        return STAGES
    if name == "interleaved-zb":  # it too has two chunks per stage, and idles only while it fills
        name = "zb-v"
    step = schedules.simulate(schedules.build(name, STAGES, workload["microbatches"]))
    return STAGES * (1 - step.idle_fraction)
