"""Choosing how many microbatches to stack in each program."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from pipeactor.plan.partition import Partition
from pipeactor.plan.profile import ChunkProfile, Device
from pipeactor.plan.schedules.actions import Kind
from pipeactor.plan.simulate import Simulation, simulate
from pipeactor.plan.steps import plan_step

BUDGET_BYTES = 64 << 20
"""The most that stacking may add to what a rank holds."""

_LEAST_GAIN = 1.05
_MESSAGE_SECONDS, _LAUNCH_SECONDS, _OPERATION_SECONDS = 1e-4, 6e-5, 1e-6
_WEIGHT_TRAFFIC = 8  # weights come from main memory, and a product first packs or transposes them

Profiles = Mapping[int, tuple[ChunkProfile, Device]]
"""By chunk, its forward pass on one microbatch, and the device that runs it."""


def possible_stacks(counts: Sequence[int]) -> list[int]:
    """The sizes that divide every replica's number of microbatches, smallest first."""
    common = math.gcd(*counts)
    return [size for size in range(1, common + 1) if common % size == 0]


def choose_stack(
    partition: Partition, schedule: str, counts: Sequence[int], profiles: Profiles
) -> int:
    """The size with the shortest simulated step, among those within the memory budget."""

    def simulated(size: int) -> Simulation:
        plan = plan_step(partition, schedule, max(counts) // size)
        return simulate(plan, _costs(profiles, size), transfer=_MESSAGE_SECONDS)

    def held(size: int, simulation: Simulation) -> list[float]:
        """By stage. One stack more than its peak stands for a backward pass's own values."""
        return [
            size
            * (peak + 1)
            * sum(profiles[c][0].activation_bytes for c in partition.chunks_on(stage))
            for stage, peak in enumerate(simulation.peak_activations)
        ]

    plain = simulated(1)
    limits = [
        min(before + BUDGET_BYTES, profiles[partition.chunks_on(stage)[0]][1].spare_bytes)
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


def _costs(profiles: Profiles, size: int) -> dict[tuple[Kind, int], float]:
    costs = {}
    for chunk, (profile, device) in profiles.items():
        launch = _LAUNCH_SECONDS + _OPERATION_SECONDS * profile.operations
        weights = _WEIGHT_TRAFFIC * profile.weight_bytes / device.bytes
        once = launch + weights + size * profile.forward_seconds(device)
        costs[Kind.FORWARD, chunk] = costs[Kind.INPUT_GRAD, chunk] = once
        # It writes a gradient, and then reads and writes the accumulator.
        costs[Kind.WEIGHT_GRAD, chunk] = once + 2 * weights
    return costs
