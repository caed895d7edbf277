"""Dividing one machine among its ranks. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pipeactor.core.topology import Topology
from pipeactor.launch.environment import Assignment
from pipeactor.launch.resources import Hardware


def assign(hardware: Hardware, topology: Topology, devices: int) -> list[Assignment]:
    """By rank. GPUs are dealt in order, and from the first again when they run out."""
    _check(hardware, topology, devices)
    ranks = range(topology.size)
    gpus = [_dealt(hardware.gpus, rank, devices) for rank in ranks]
    users = Counter(gpu for hand in gpus for gpu in hand)
    chips = hardware.tpu.chips_for(devices)
    return [
        Assignment(
            devices,
            gpus=gpus[rank],
            chips=_dealt(hardware.chips, rank, chips),
            stage_gpus=_dealt(hardware.gpus, rank // topology.shards, topology.shards * devices),
            gpu_share=1 / max((users[gpu] for gpu in gpus[rank]), default=1),
            chip_bounds=hardware.tpu.bounds(chips) if hardware.chips else None,
            threads=_threads(hardware, rank, topology.size),
        )
        for rank in ranks
    ]


def without(hardware: Hardware, assignments: Sequence[Assignment], gone: Sequence[int]) -> Hardware:
    """The hardware without the accelerators that only the ranks `gone` had, which may be broken."""
    lost: set[str] = set()
    kept: set[str] = set()
    for rank, each in enumerate(assignments):
        (lost if rank in gone else kept).update(each.gpus, each.chips)
    gpus, chips = (
        [n for n in names if n not in lost - kept] for names in (hardware.gpus, hardware.chips)
    )
    return hardware._replace(gpus=gpus or hardware.gpus, chips=chips or hardware.chips)


def cores_of(hardware: Hardware, rank: int, size: int) -> list[int]:
    """The cores to pin a rank to. None are, if ranks outnumber them: the kernel balances better."""
    if hardware.platform != "cpu" or len(hardware.cores) < size:
        return []
    return hardware.cores[_share(len(hardware.cores), rank, size)]


def _threads(hardware: Hardware, rank: int, size: int) -> int | None:
    share = _share(hardware.threads, rank, size)
    return max(1, share.stop - share.start) if hardware.platform == "cpu" else None


def _share(count: int, rank: int, size: int) -> slice:
    return slice(rank * count // size, (rank + 1) * count // size)


def _dealt(names: list[str], rank: int, count: int) -> tuple[str, ...]:
    places = range(rank * count, (rank + 1) * count) if names else ()
    return tuple(dict.fromkeys(names[place % len(names)] for place in places))


def _check(hardware: Hardware, topology: Topology, devices: int) -> None:
    mesh, gpus, chips = topology.shards * devices, hardware.gpus, hardware.chips
    if hardware.platform == "gpu" and 0 < len(gpus) < mesh:
        raise ValueError(
            f"shards={topology.shards} with devices={devices} needs {mesh} different GPUs for a "
            f"stage, but only {len(gpus)} are visible: {','.join(gpus)}"
        )
    if chips and topology.shards > 1:
        raise ValueError("on one TPU host, give a stage several chips by devices=, not shards=")
    each = hardware.tpu.chips_for(devices)
    if 0 < len(chips) < topology.size * each:
        raise ValueError(
            f"{topology.size} ranks with devices={devices} need {topology.size * each} TPU chips, "
            f"{each} each, which processes cannot share, but only {len(chips)} are visible"
        )
