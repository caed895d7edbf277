"""What the optimizer sees of a cut model."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from pipeactor.frontend.layout import Layout
from pipeactor.ir.regions import Slicing


class Trained(NamedTuple):
    """The leaves that a `SplitOptimizer` updates.

    Attributes:
        shapes: The user's tree, with None at frozen leaves and at the later places of tied ones.
        slicings: For each of its leaves that is in slices, by index, how.
        owners: For each whole leaf or slice, the chunk that updates it and its place there.
    """

    shapes: Any
    slicings: dict[int, Slicing]
    owners: list[tuple[int, int]]


def trained_leaves(layout: Layout) -> Trained:
    leaves = {i: leaf for i, leaf in layout.leaves.items() if leaf.trainable and leaf.original == i}
    places = [{part: index for index, part in enumerate(parts)} for parts in layout.parts]
    slicings, owners = {}, []
    for index, position in enumerate(leaves):
        parts = layout.parts_of(position)
        if len(parts) > 1 and (axis := parts[0].axis) is not None:
            slicings[index] = Slicing(axis, (0, *(part.stop for part in parts)))
        for part in parts:
            chunk = layout.holders(part)[0]
            owners.append((chunk, places[chunk][part]))
    shapes = {i: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for i, leaf in leaves.items()}
    return Trained(layout.tree(shapes, statics=False), slicings, owners)
