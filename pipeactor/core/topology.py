"""The numbering of ranks by stage, replica and shard."""

from __future__ import annotations

from dataclasses import dataclass

from pipeactor.core import checks

AXES = ("stages", "replicas", "shards")

CALLER = -1
"""Stands for the program that started the ranks, in place of a rank, a stage or a chunk."""


@dataclass(frozen=True)
class Topology:
    """A grid of stages x replicas x shards. One rank is one process.

    >>> Topology(stages=2, replicas=2).peers(1, "stages")
    [1, 3]
    """

    stages: int = 1
    replicas: int = 1
    shards: int = 1

    def __post_init__(self) -> None:
        for axis in AXES:
            object.__setattr__(self, axis, checks.integer(axis, getattr(self, axis)))

    @property
    def size(self) -> int:
        return self.stages * self.replicas * self.shards

    def rank(self, stage: int, replica: int = 0, shard: int = 0) -> int:
        stage = checks.integer("stage", stage, 0, self.stages)
        replica = checks.integer("replica", replica, 0, self.replicas)
        shard = checks.integer("shard", shard, 0, self.shards)
        return (stage * self.replicas + replica) * self.shards + shard

    def coords(self, rank: int) -> tuple[int, int, int]:
        """The rank's (stage, replica, shard)."""
        rest, shard = divmod(checks.integer("rank", rank, 0, self.size), self.shards)
        return (*divmod(rest, self.replicas), shard)

    def peers(self, rank: int, axis: str) -> list[int]:
        """The ranks that differ from `rank` only along `axis`, itself included, in order."""
        if axis not in AXES:
            raise ValueError(f"axis must be one of {', '.join(map(repr, AXES))}, not {axis!r}")
        at = AXES.index(axis)
        stride = (self.replicas * self.shards, self.shards, 1)[at]
        first = -self.coords(rank)[at] * stride + int(rank)
        return [first + i * stride for i in range(getattr(self, axis))]

    def describe(self, rank: int) -> str:
        stage, replica, shard = self.coords(rank)
        place = f"stage {stage}"
        if self.replicas > 1:
            place += f", replica {replica}"
        if self.shards > 1:
            place += f", shard {shard}"
        return f"rank {rank} ({place})"
