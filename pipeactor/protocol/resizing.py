"""Renumbers the surviving ranks when the number of stages changes. No I/O."""

from __future__ import annotations

from collections.abc import Collection

from pipeactor.core.topology import Topology


def left(topology: Topology, gone: Collection[int]) -> list[int]:
    """The first rank of each stage replica that has all its shards. These only work together."""
    firsts = range(0, topology.size, topology.shards)
    return [rank for rank in firsts if set(topology.peers(rank, "shards")).isdisjoint(gone)]


def moves(old: Topology, new: Topology, gone: Collection[int]) -> dict[int, int]:
    """From old ranks to new. Those within the new grid stay, and the others fill its gaps.

    So a process that has yet to hear of the change either has a valid number or is out of range.
    """
    kept = left(old, gone)
    gaps = [rank for rank in range(0, new.size, new.shards) if rank not in kept]
    firsts = {rank: rank for rank in kept if rank < new.size}
    firsts.update(zip((rank for rank in kept if rank >= new.size), gaps, strict=False))
    return {rank + i: to + i for rank, to in firsts.items() for i in range(new.shards)}
