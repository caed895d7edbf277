"""The digests of a rank's weights, by which adapters are matched with their base model."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from pipeactor.checkpoint.format import digests
from pipeactor.checkpoint.format.records import LeafKey
from pipeactor.checkpoint.format.zarr import LeafRange
from pipeactor.checkpoint.stage.held_arrays import HeldArray
from pipeactor.compute.weights import Weights
from pipeactor.runtime.stage.session import Session


class WeightDigests:
    """A cache of digests. It reads each array once, for as long as that stays in its slot."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}

    def of(self, session: Session, by_slot: Mapping[int, HeldArray]) -> dict[LeafKey, str]:
        """All of a stage's ranks must ask, and only its first gets any."""
        if session.replica:
            return {}
        found = [{held.key: self._digest(slot, held.span)} for slot, held in by_slot.items()]
        return {} if session.shard else digests.add_up(found)

    def _digest(self, slot: int, span: LeafRange | None) -> str:
        array, known = self._weights.arrays[slot], self._known.get(slot)
        if known is not None and known[0]() is array:
            return known[1]
        digest = digests.digest(self._weights.placement.on_host(array), span)
        if type(array).__weakrefoffset__:  # a plain layer may have a NumPy scalar
            self._known[slot] = weakref.ref(array), digest
        return digest
