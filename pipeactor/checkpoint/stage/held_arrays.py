"""Which leaf of a checkpoint, or which slice of one, each array of a layer is."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pipeactor.checkpoint.format.records import LeafKey, leaf_names
from pipeactor.checkpoint.format.zarr import LeafRange
from pipeactor.frontend.layout import Location, ParamLayout, Part


class HeldArray(NamedTuple):
    """The array at `location`, which is the leaf `key` or that `span` of it. Its owner saves it."""

    key: LeafKey
    span: LeafRange | None
    part: Part
    location: Location
    is_owner: bool


def leaf_keys(kind: str, layout: ParamLayout) -> dict[int, LeafKey]:
    """The key of each leaf, by its number. `kind` is "params" or "state"."""
    paths: dict[int, dict[int, str]] = collections.defaultdict(dict)
    for leaf in layout.leaves.values():
        paths[leaf.layer or 0][leaf.position] = leaf.path
    names = {layer: leaf_names(kind, own) for layer, own in paths.items()}
    return {
        number: LeafKey(leaf.layer or 0, names[leaf.layer or 0][leaf.position])
        for number, leaf in layout.leaves.items()
    }


def held_by(layers: Collection[int], kind: str, layout: ParamLayout) -> Iterator[HeldArray]:
    """Every array of these layers."""
    keys = leaf_keys(kind, layout)
    for layer in layers:
        for index, part in enumerate(layout.parts[layer]):
            span, location = None, Location(layer, index)
            if part.axis is not None:
                span = LeafRange(part.axis, part.start, part.stop, layout.bounds(part.leaf))
            is_owner = layout.locations(part)[0] == location
            yield HeldArray(keys[part.leaf], span, part, location, is_owner)
