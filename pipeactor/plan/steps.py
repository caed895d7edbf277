"""The passes from a partition and a schedule's name to the plan of a training step."""

import functools

from pipeactor.plan.instructions import Plan
from pipeactor.plan.lower import lower
from pipeactor.plan.partition import Partition
from pipeactor.plan.schedules.catalog import build
from pipeactor.plan.validate import validate_plan


@functools.lru_cache(maxsize=128)
def plan_step(partition: Partition, schedule: str, microbatches: int, stack: int = 1) -> Plan:
    """The validated plan. It depends on the arguments alone, so every rank makes the same one.

    Each instruction takes `stack` microbatches, which must divide their number.
    """
    stages = max(partition.chunk_stages) + 1
    if not microbatches:  # a replica may get no rows
        return Plan(schedule, partition, ((),) * stages)
    groups = [tuple(range(first, first + stack)) for first in range(0, microbatches, stack)]
    plan = lower(
        build(schedule, stages, len(groups), partition.chunks // stages), partition, groups
    )
    validate_plan(plan)
    return plan
