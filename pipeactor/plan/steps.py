"""Makes the plan of a training step from a partition and a schedule's name."""

import dataclasses
import functools

from pipeactor.plan.instructions import Plan
from pipeactor.plan.lower import lower, plan_in_order
from pipeactor.plan.partition import Partition
from pipeactor.plan.schedules.actions import Action, Kind
from pipeactor.plan.schedules.catalog import build
from pipeactor.plan.validate import validate_plan

ALL_ROWS = -1
"""In place of a microbatch's number. Any below zero stands for the whole batch."""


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


@functools.lru_cache(maxsize=128)
def plan_once(partition: Partition, backward: bool = False, microbatch: int = 0) -> Plan:
    """One forward pass through all chunks, and maybe one backward pass."""
    chunks = range(partition.chunks)
    actions = [Action(Kind.FORWARD, chunk, 0) for chunk in chunks]
    actions += [Action(Kind.BACKWARD, chunk, 0) for chunk in reversed(chunks) if backward]
    return plan_in_order("once", partition, actions, [(microbatch,)])


@functools.lru_cache(maxsize=128)
def plan_prelude(partition: Partition, last: int, microbatches: int) -> Plan:
    """The forward passes of the chunks up to `last`, which sends nothing on."""
    edges = tuple(edge for edge in partition.edges if edge.target <= last)
    actions = [Action(Kind.FORWARD, c, i) for i in range(microbatches) for c in range(last + 1)]
    groups = [(i,) for i in range(microbatches)]
    return plan_in_order("prelude", dataclasses.replace(partition, edges=edges), actions, groups)
