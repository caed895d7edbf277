"""The training options that every stage is sent."""

from __future__ import annotations

from typing import Any, NamedTuple

from pipeactor.frontend.objective import Objective


class TrainConfig(NamedTuple):
    """What a `Trainer` adds to a `Pipeline`."""

    objective: Objective
    optimizer: Any
    schedule: str
    chunks: int | None
    stack: int | None = None
    shard_optimizer: bool = False
