"""The training options that every stage is sent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeactor.core.layer import Layer
from pipeactor.core.topology import Topology
from pipeactor.frontend.objective import Objective
from pipeactor.plan.strategy import AUTO, PlanRequest


class TrainConfig(NamedTuple):
    """What a `Trainer` adds to a `Pipeline`."""

    objective: Objective
    optimizer: Any
    schedule: str
    chunks: int | None
    stack: int | None = None
    shard_optimizer: bool = False

    def may_stack(self, topology: Topology, layers: Sequence[Layer]) -> bool:
        """Whether the stages could run several microbatches in one program."""
        return self.stack != 1 and topology.shards == 1 and all(layer.jit for layer in layers)

    def request(self, rows: int, topology: Topology, layers: Sequence[Layer]) -> PlanRequest:
        """For a batch of that many rows.

        With shards, several chunks on a stage would keep calls from overlapping.
        """
        return PlanRequest(
            rows,
            topology.replicas,
            self.schedule,
            self.chunks or (1 if self.schedule == AUTO and topology.shards > 1 else None),
            stack=self.stack,
            may_stack=self.may_stack(topology, layers),
            shard_optimizer=self.shard_optimizer,
        )
