"""The parameters as the optimizer sees them."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from pipeactor.frontend.layout import ParamLayout, Part
from pipeactor.ir.regions import Slicing


class TrainedLeaves(NamedTuple):
    """The leaves that a `SplitOptimizer` updates.

    Attributes:
        shapes: The user's tree, with None at frozen leaves and at the later places of tied ones.
        slicings: How the sliced ones among its leaves are sliced, by their index.
        parts: Each whole leaf or slice, in the optimizer's order.
    """

    shapes: Any
    slicings: dict[int, Slicing]
    parts: list[Part]


def trained_leaves(layout: ParamLayout) -> TrainedLeaves:
    leaves = {i: leaf for i, leaf in layout.leaves.items() if leaf.trainable and leaf.original == i}
    slicings, all_parts = {}, []
    for index, number in enumerate(sorted(leaves)):
        parts = layout.parts_of(number)
        if len(parts) > 1 and (axis := parts[0].axis) is not None:
            slicings[index] = Slicing(axis, layout.bounds(number))
        all_parts += parts
    shapes = {i: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for i, leaf in leaves.items()}
    return TrainedLeaves(layout.tree(shapes, statics=False), slicings, all_parts)
