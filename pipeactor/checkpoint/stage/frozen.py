"""The digests of a rank's weights, by which adapters are matched with their base model."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from pipeactor.checkpoint.format import digests
from pipeactor.checkpoint.format.zarr import LeafRange
from pipeactor.compute.weights import Weights
from pipeactor.runtime.stage.session import Session


class OwnedLeaf(NamedTuple):
    """A parameter, or that `part` of it, of which this stage has the earliest place."""

    layer: int
    name: str
    slot: int
    part: LeafRange | None = None


class WeightDigests:
    """Reads each array once, for as long as it stays in its slot."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}

    def of(self, session: Session, leaves: Iterable[OwnedLeaf]) -> dict[tuple[int, str], str]:
        """By layer and name. All of a stage's ranks must ask, and only its first gets any."""
        if session.replica:
            return {}
        found = [{(leaf.layer, leaf.name): self._digest(leaf)} for leaf in leaves]
        return {} if session.shard else digests.add_up(found)

    def _digest(self, leaf: OwnedLeaf) -> str:
        array, known = self._weights.arrays[leaf.slot], self._known.get(leaf.slot)
        if known is not None and known[0]() is array:
            return known[1]
        digest = digests.digest(self._weights.placement.on_host(array), leaf.part)
        if type(array).__weakrefoffset__:  # a plain layer may have a NumPy scalar
            self._known[leaf.slot] = weakref.ref(array), digest
        return digest
