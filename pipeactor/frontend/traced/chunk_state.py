"""The state of a `Model`'s chunk, which is a dict of "arrays" and "types".

The arrays are the chunk's parts of the user's state. The types are the shapes and dtypes of all
its whole leaves, which training may change, and on which the chunk's graph depends. In a sequence
whose state has moved among the chunks, a second line says which parts each of them has.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.frontend.cut.cut import PartsByChunk
from pipeactor.frontend.layout import ParamLayout, Part


def make(
    arrays: list[Any], whole_leaves: Iterable[Any], moved: PartsByChunk | None = None
) -> dict[str, Any]:
    places = "" if moved is None else "\n" + json.dumps(moved)
    return {"arrays": arrays, "types": write_types(whole_leaves) + places}


def write_types(whole_leaves: Iterable[Any]) -> str:
    """As text, which is a static leaf that is cheap to compare."""
    return json.dumps(
        [(x.shape, x.dtype.name, getattr(x, "weak_type", False)) for x in whole_leaves]
    )


def read_types(layout: ParamLayout, types: str) -> dict[int, jax.ShapeDtypeStruct]:
    """The type of each whole leaf, by its number in `layout`."""
    found, stored = {}, json.loads(types.partition("\n")[0])
    for (number, leaf), (shape, name, weak) in zip(layout.leaves.items(), stored, strict=True):
        dtype = leaf.dtype if name == leaf.dtype.name else jnp.dtype(name)
        found[number] = jax.ShapeDtypeStruct(tuple(shape), dtype, weak_type=weak)
    return found


def read_moved(types: str | None) -> PartsByChunk | None:
    if not types or not (places := types.partition("\n")[2]):
        return None
    return tuple(tuple(Part(*part) for part in parts) for parts in json.loads(places))
