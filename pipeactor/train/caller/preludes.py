"""Joins the outputs of the plain layers, which ran on each microbatch, into a batch again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pipeactor.core import trees
from pipeactor.core.trees import Flat
from pipeactor.train.caller import batches


def join(outputs: Sequence[Any], bounds: Sequence[int]) -> tuple[Any] | None:
    """None unless each leaf has the microbatch's rows on axis 0, or is the same in all."""
    first, *others = flats = list(map(trees.flatten, outputs))
    if any(each.skeleton != first.skeleton for each in others):
        return None
    sizes, leaves = [stop - start for start, stop in itertools.pairwise(bounds)], []
    for column in zip(*(flat.leaves for flat in flats), strict=True):
        shapes = [leaf.shape if isinstance(leaf, trees.ARRAYS) else () for leaf in column]
        if shapes == [(size, *shapes[0][1:]) for size in sizes]:
            leaves.append((jnp if trees.is_key(column[0]) else np).concatenate(column))
        elif all(batches.is_same(column[0], leaf) for leaf in column):
            # One that is as long as several microbatches may have their rows, merged with more.
            if shapes[0] and len({*sizes}) == 1 and shapes[0][0] % sizes[0] == 0:
                return None
            leaves.append(column[0])
        else:
            return None
    return (trees.unflatten(Flat(first.skeleton, leaves)),)
