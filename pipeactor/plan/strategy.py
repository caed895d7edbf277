"""What the planner is asked, and what it answers."""

from __future__ import annotations

import math
from typing import NamedTuple

from pipeactor.core.sizes import in_units
from pipeactor.plan.estimate import Memory
from pipeactor.plan.profile import Device

AUTO = "auto"
USUAL_MICROBATCHES = 8


class NoPlanFits(ValueError):
    """Every plan needs more memory than a stage has."""


class PlanRequest(NamedTuple):
    """A batch of `rows`, and what has been decided already. None leaves a choice to the planner.

    Attributes:
        microbatches: For each replica.
        may_stack: Whether the microbatches are alike, and the stages could run several as one.
        counts: The number of the profile's parts in each chunk.
        chunk_stages: With `counts`, the stage of each chunk.
    """

    rows: int = 1
    replicas: int = 1
    schedule: str = AUTO
    chunks: int | None = None
    microbatches: int | None = None
    stack: int | None = None
    may_stack: bool = False
    shard_optimizer: bool = False
    counts: tuple[int, ...] | None = None
    chunk_stages: tuple[int, ...] | None = None


class ChunkSettings(NamedTuple):
    """How a chunk trades time for memory.

    Attributes:
        rewritten: Whether the next two apply. Otherwise it is differentiated as it was written.
        recomputed: The share that `blocks_to_recompute` takes.
        loss_slices: In how many slices the head and the loss run.
        hoists: Whether work on the weights alone is done once in a step, and kept.
        frugal: Whether its stage's allocator must give back at once what is freed.
    """

    rewritten: bool = False
    recomputed: float = 0.0
    loss_slices: int = 1
    hoists: bool = True
    frugal: bool = False


class StageEstimate(NamedTuple):
    """A stage under a strategy. It is busy for `seconds` of a step, at its device's speed.

    Attributes:
        work: Those seconds at the speed 1, without what it takes to launch programs and to send.
        recomputed: The share of the activations that it could recompute, and does.
        sent_bytes: What it sends on to other stages for the whole batch.
    """

    device: Device
    memory: Memory
    seconds: float
    work: float
    recomputed: float
    sent_bytes: float

    @property
    def fits(self) -> bool:
        return self.memory.total <= self.device.memory


class Strategy(NamedTuple):
    """Where a model is cut and how a step runs. `counts` are the parts of each chunk.

    Attributes:
        seconds: Of a step, on nominal devices.
        bubble: The share of that in which the average stage is idle.
    """

    counts: tuple[int, ...]
    chunk_stages: tuple[int, ...]
    schedule: str
    microbatches: int
    stack: int
    settings: tuple[ChunkSettings, ...]
    stages: tuple[StageEstimate, ...]
    seconds: float
    bubble: float

    @property
    def fits(self) -> bool:
        return all(stage.fits for stage in self.stages)

    @property
    def is_tight(self) -> bool:
        """Whether memory may have shaped it."""
        return any(2 * stage.memory.total > stage.device.memory for stage in self.stages)

    @property
    def peak(self) -> float:
        return max(stage.memory.total for stage in self.stages)

    def require_fit(self, what: str = "the model", advice: str = "") -> Strategy:
        """Raises an error with the least `memory` that would do, and with what fills it."""
        if self.fits:
            return self
        number, worst = max(
            enumerate(self.stages), key=lambda pair: pair[1].memory.total / pair[1].device.memory
        )
        sizes = sorted(worst.memory._asdict().items(), key=lambda pair: -pair[1])
        contents = ", ".join(f"{kind} {in_units(size)}" for kind, size in sizes if size >= 1)
        raise NoPlanFits(
            f"no plan fits {what} into memory: stage {number} has {in_units(worst.device.memory)} "
            f"on a device and needs {in_units(worst.memory.total)} ({contents}). The least that "
            f"would do is memory='{math.ceil(self.peak / 2**20)}MiB'{advice}"
        )


def shardable_count(count: int, rows: int, row_multiple: int, replicas: int = 1) -> int:
    """`count` microbatches, or fewer if a mesh could not otherwise divide their rows evenly."""
    even = (n for n in range(count, 0, -replicas) if rows % (n * row_multiple) == 0)
    return next(even, count) if row_multiple > 1 else count
