"""Values from a checkpoint, which wait in host memory until every rank has read its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeactor.compute.placement import Placement
from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.core.trees import as_kind, kind_of


class Replacement(NamedTuple):
    """`make()` is to take the place of `holder[key]`."""

    holder: Any
    key: Any
    make: Callable[[], Any]


def put_in_place(changes: list[Replacement]) -> None:
    """It empties the list as it goes, which frees the host memory."""
    while changes:
        holder, key, make = changes.pop()
        holder[key] = make()


def replace_array(weights: Weights, holder: Any, key: Any, value: Any) -> Replacement:
    """For `holder[key]`, which is a parameter or a leaf of the optimizer's state."""
    make: Callable[[], Any]
    if holder is weights.arrays and weights.shardings[key] is None:  # a plain layer's
        make = functools.partial(weights.place, key, as_kind(value, kind_of(holder[key])))
    else:
        make = _on_devices(weights.placement, value, holder[key])
    return Replacement(holder, key, make)


def replace_state(weights: Weights, layer: int, state: Any) -> Replacement:
    make = functools.partial(weights.place_state, trees.flatten(state), weights.layers[layer].jit)
    return Replacement(weights.states, layer, make)


def _on_devices(placement: Placement, value: Any, like: Any) -> Callable[[], Any]:
    shape, sharding = like.shape, like.sharding
    if trees.is_key(like) or like.weak_type:
        value = as_kind(value, "weak" if getattr(like, "weak_type", False) else "jax")
        return lambda: placement.copy(placement.put(value, sharding))
    # Only this process's parts are kept, each in memory of its own, which may be donated.
    indices = sharding.addressable_devices_indices_map(shape)
    parts = {device: np.array(value[index]) for device, index in indices.items()}
    return lambda: jax.make_array_from_single_device_arrays(
        shape, sharding, [jax.device_put(part, device) for device, part in parts.items()]
    )
