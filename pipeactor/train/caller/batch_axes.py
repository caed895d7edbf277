"""`batch_axes`: which axis of each leaf holds the rows, as `jax.vmap` reads `in_axes`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jax import tree_util

from pipeactor.core import trees
from pipeactor.core.trees import Flat


def checked_axes(batch_axes: Any, has_targets: bool) -> tuple[Any, Any]:
    """The axes of `x` and of `targets`, from the option as the user gave it."""
    for leaf in trees.flatten(batch_axes).leaves:
        if not _is_axis(leaf):
            raise TypeError(f"batch_axes must hold ints and None, but has {leaf!r}")
    if _is_axis(batch_axes):
        return batch_axes, batch_axes
    if not isinstance(batch_axes, (tuple, list)) or len(batch_axes) != 1 + has_targets:
        form = "(x_axes, targets_axes)" if has_targets else "(axes,)"
        raise ValueError(
            f"batch_axes must be an int, or have one entry for each argument of step, as in "
            f"{form}, but is {batch_axes!r}"
        )
    return batch_axes[0], batch_axes[1] if has_targets else 0


def of_leaves(axes: Any, flat: Flat, name: str) -> list[Any]:
    """The entry of the prefix tree `axes` for each leaf of the argument `name`."""
    found = [axes] * len(flat.leaves)
    if axes is not None and not _is_axis(axes):
        slots = trees.unflatten(Flat(flat.skeleton, list(map(_Slot, range(len(found))))))
        for index, axis in _spread(axes, slots, name):
            found[index] = axis
    return found


class _Slot:
    """A leaf's number. It looks like an array, so a tokenizer's mapping still counts as a tree."""

    shape = dtype = None

    def __init__(self, index: int) -> None:
        self.index = index


def _is_axis(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _spread(axes: Any, node: Any, place: str) -> Iterator[tuple[int, Any]]:
    """The number of each leaf of `node`, with its entry in `axes`."""
    if axes is None or _is_axis(axes):
        yield from ((a.index, axes) for a in trees.flatten(node).leaves if isinstance(a, _Slot))
        return
    if node is None:
        return
    ours, theirs = _children(axes), _children(node)
    if ours.keys() != theirs.keys():
        found = f"the entries {list(theirs)}" if theirs else "no entries"
        raise ValueError(f"batch_axes has the entries {list(ours)} for {place}, which has {found}")
    for key, child in theirs.items():
        yield from _spread(ours[key], child, f"{place}[{key!r}]")


def _children(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    if not tree_util.is_tree_node(type(node)):
        return {}
    return dict(enumerate(tree_util.flatten_one_level(node)[0]))
