"""Fitting ranks onto nodes. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from pipeactor.core.topology import Topology
from pipeactor.launch.tpu import Host

Resources = Mapping[str, float]

_ROUNDING = 1e-6
# The generations that have two devices on a chip, by the resource that marks their nodes.
_TPU_KINDS = {
    "accelerator_type:TPU-V2": "v3",
    "accelerator_type:TPU-V3": "v3",
    "accelerator_type:TPU-V7X": "7x",
}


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


def tpus_for(nodes: Sequence[Resources], devices: int) -> int:
    """The whole chips that have `devices` devices, in units of Ray's "TPU"."""

    def on(node: Resources) -> int:
        kinds = (generation for kind, generation in _TPU_KINDS.items() if kind in node)
        host = Host(next(kinds, ""))
        # A 7x host has four chips, and Ray may count each of their devices.
        per_chip = 2 if host.generation == "7x" and node["TPU"] > 4 else 1
        return host.chips_for(devices) * per_chip

    return max((on(node) for node in nodes if node.get("TPU")), default=devices)


def ranks_per_bundle(nodes: Sequence[Resources], demand: Resources, topology: Topology) -> int:
    """A bundle lies on one node, so it takes as many of a stage replica's shards as nodes allow."""
    rooms = [room(node, demand) for node in nodes]
    counts = (count for count in range(topology.shards, 1, -1) if topology.shards % count == 0)
    return next((n for n in counts if sum(r // n for r in rooms) * n >= topology.size), 1)


def _describe(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
