"""The options `memory` and `speeds`: what each rank may use, and how fast it is."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pipeactor.core import sizes
from pipeactor.core.topology import Topology
from pipeactor.plan.profile import Device

T = TypeVar("T")


class Budgets(NamedTuple):
    """By rank. A `memory` of None is left to the rank, which knows its device."""

    memory: tuple[int | None, ...]
    speeds: tuple[float, ...]

    @staticmethod
    def of(memory: Any, speeds: Any, topology: Topology) -> Budgets:
        """From the user's options, which are by stage."""
        if speeds is not None and not is_list(speeds):
            raise TypeError(f"speeds must be a list with a number for each stage, not {speeds!r}")
        return Budgets(
            _by_rank("memory", memory, sizes.as_bytes, None, topology),
            _by_rank("speeds", speeds, _speed, 1.0, topology),
        )

    def moved(self, moves: Mapping[int, int] | None, topology: Topology) -> Budgets:
        """After ranks have moved, or else kept their numbers. A new one counts as the weakest."""
        moves = {rank: rank for rank in range(len(self.speeds))} if moves is None else moves
        old = {new: rank for rank, new in moves.items()}

        def follow(values: Sequence[Any]) -> tuple[Any, ...]:
            weakest = None if None in values else min(values)
            return tuple(values[old[r]] if r in old else weakest for r in range(topology.size))

        return Budgets(follow(self.memory), follow(self.speeds))

    def devices(
        self, found: Callable[[int], tuple[float, str]], topology: Topology, mesh_size: int
    ) -> list[Device]:
        """By stage, its weakest rank. `found` gives a rank's own size and its platform."""
        each, fastest = topology.size // topology.stages, max(self.speeds)
        return [
            Device(
                min(self.memory[rank] or found(rank)[0] for rank in ranks),
                min(self.speeds[rank] for rank in ranks) / fastest,
                found(ranks[0])[1],
                mesh_size,
            )
            for ranks in (range(first, first + each) for first in range(0, topology.size, each))
        ]


def is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _by_rank(
    name: str, given: Any, check: Callable[[str, Any], T], default: Any, topology: Topology
) -> tuple[Any, ...]:
    if not is_list(given):
        return (default if given is None else check(name, given),) * topology.size
    if len(given) != topology.stages:
        raise ValueError(
            f"{name} has {len(given)} entries, but needs one for each of {topology.stages} stages"
        )
    values = [check(f"{name}[{i}]", each) for i, each in enumerate(given)]
    return tuple(values[topology.coords(rank)[0]] for rank in range(topology.size))


def _speed(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 1e-9 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)
