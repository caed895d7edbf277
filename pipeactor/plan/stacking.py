"""Choosing how many microbatches to stack in each program."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeactor.plan.partition import Partition
from pipeactor.plan.schedules.actions import Kind
from pipeactor.plan.simulate import Simulation, simulate
from pipeactor.plan.steps import plan_step

BUDGET_BYTES = 64 << 20
"""The most that stacking may add to what a rank holds."""

_LEAST_GAIN = 1.05
_MESSAGE_SECONDS = 1e-4


class ChunkWork(NamedTuple):
    """A chunk's forward pass, counted from its trace, on a nominal device.

    Attributes:
        launch_seconds, weight_seconds: Paid once per program, to start it and to read the weights.
        microbatch_seconds: Paid for each microbatch in it.
        activation_bytes: All that it computes for one microbatch, which bounds what it keeps.
        spare_bytes: The room for activations on its rank.
    """

    launch_seconds: float
    weight_seconds: float
    microbatch_seconds: float
    activation_bytes: int
    spare_bytes: int


def possible_stacks(counts: Sequence[int]) -> list[int]:
    """The sizes that divide every replica's number of microbatches, smallest first."""
    common = math.gcd(*counts)
    return [size for size in range(1, common + 1) if common % size == 0]


def choose_stack(
    partition: Partition, schedule: str, counts: Sequence[int], work: Mapping[int, ChunkWork]
) -> int:
    """The size with the shortest simulated step, among those within the memory budget."""

    def simulated(size: int) -> Simulation:
        plan = plan_step(partition, schedule, max(counts) // size)
        return simulate(plan, _costs(work, size), transfer=_MESSAGE_SECONDS)

    def held(size: int, simulation: Simulation) -> list[float]:
        """By stage. One stack more than its peak stands for a backward pass's own values."""
        return [
            size * (peak + 1) * sum(work[c].activation_bytes for c in partition.chunks_on(stage))
            for stage, peak in enumerate(simulation.peak_activations)
        ]

    plain = simulated(1)
    limits = [
        min(before + BUDGET_BYTES, work[partition.chunks_on(stage)[0]].spare_bytes)
        for stage, before in enumerate(held(1, plain))
    ]
    best, seconds = 1, plain.makespan
    for size in possible_stacks(counts)[1:]:
        simulation = simulated(size)
        fits = all(
            need <= limit for need, limit in zip(held(size, simulation), limits, strict=True)
        )
        if fits and simulation.makespan * _LEAST_GAIN <= seconds:
            best, seconds = size, simulation.makespan
    return best


def _costs(work: Mapping[int, ChunkWork], size: int) -> dict[tuple[Kind, int], float]:
    costs = {}
    for chunk, each in work.items():
        once = each.launch_seconds + each.weight_seconds + size * each.microbatch_seconds
        costs[Kind.FORWARD, chunk] = costs[Kind.INPUT_GRAD, chunk] = once
        # It writes a gradient, and then reads and writes the accumulator.
        costs[Kind.WEIGHT_GRAD, chunk] = once + 2 * each.weight_seconds
    return costs
