"""Fitting ranks onto nodes. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from pipeactor.core.topology import Topology

Resources = Mapping[str, float]

_ROUNDING = 1e-6


def room(node: Resources, demand: Resources) -> int:
    """How many ranks fit on a node."""
    return min(_fitting(name, node.get(name, 0), need) for name, need in demand.items())


def _fitting(name: str, total: float, need: float) -> int:
    if name in ("GPU", "TPU") and need < 1:  # a fraction cannot span two devices
        return math.floor(total) * math.floor(1 / need + _ROUNDING)
    return math.floor(total / need + _ROUNDING)


def check_possible(nodes: Sequence[Resources], demand: Resources, ranks: int) -> None:
    """`nodes` holds their totals: what others use now may come free."""
    fitting = sum(room(node, demand) for node in nodes)
    if fitting < ranks:
        totals = {name: sum(node.get(name, 0) for node in nodes) for name in demand}
        raise ValueError(
            f"the Ray cluster can never meet these resources: {ranks} ranks need "
            f"{_describe(demand)} each, but only {fitting} fit on its {len(nodes)} nodes, which "
            f"have {_describe(totals)} in all. Add nodes, or lower Ray(resources=...)"
        )


def ranks_per_bundle(nodes: Sequence[Resources], demand: Resources, topology: Topology) -> int:
    """A bundle lies on one node, so it takes as many of a stage replica's shards as nodes allow."""
    rooms = [room(node, demand) for node in nodes]
    counts = (count for count in range(topology.shards, 1, -1) if topology.shards % count == 0)
    return next((n for n in counts if sum(r // n for r in rooms) * n >= topology.size), 1)


def _describe(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
