"""Keeps a stage's replicas alike: their initial weights, and their state after each step."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.core.signature import is_inexact
from pipeactor.core.trees import Flat, is_numeric
from pipeactor.runtime.stage.session import Session
from pipeactor.transport.collectives import agreement, reduction
from pipeactor.transport.collectives.team import Team, complete


def copy_from_first(session: Session, weights: Weights, layers: Collection[int]) -> None:
    """Give all ranks of this stage the bits that the first one has for these layers' parameters."""
    team = session.team("copies")
    for slot, info in enumerate(weights.infos):
        if team.size > 1 and info.layer in layers:
            ours = weights.placement.on_host(weights.arrays[slot])
            weights.arrays[slot] = weights.place(slot, complete(agreement.broadcast(team, ours, 0)))


def reduce_arrays(team: Team, arrays: Sequence[jax.Array], op: str) -> list[jax.Array]:
    """Each process reduces only the parts that it holds, with its likes in the other replicas."""
    totals = complete(reduction.all_reduce(team, list(map(_parts, arrays)), op))
    return list(map(_assembled, totals, arrays))


def _parts(array: jax.Array) -> Any:
    if array.sharding.num_devices == 1:
        return array
    # By index, so that a part which several devices hold travels once.
    return {str(shard.index): shard.data for shard in array.addressable_shards}


def _assembled(parts: Any, like: jax.Array) -> jax.Array:
    if like.sharding.num_devices == 1:
        return parts
    shards = [jax.device_put(parts[str(s.index)], s.device) for s in like.addressable_shards]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def merge_states(
    team: Team, states: Mapping[int, Flat], weights: Weights, averaged: Collection[int]
) -> dict[int, Flat]:
    """The floating state of the layers `averaged` is that. The rest is replica 0's.

    Dicts may differ in their order.
    """
    places = {index: [(index, path) for path in trees.paths(s)] for index, s in states.items()}
    ours = {
        place: weights.placement.local(leaf)
        for index, state in states.items()
        for place, leaf in zip(places[index], state.leaves, strict=True)
    }
    floating = {
        place: leaf for place, leaf in ours.items() if place[0] in averaged and _is_floating(leaf)
    }
    rest = {place: leaf for place, leaf in ours.items() if place not in floating}
    means = complete(reduction.all_reduce(team, floating, "mean"))
    outlines = {index: (state.skeleton, places[index]) for index, state in states.items()}
    outlines, firsts = complete(agreement.broadcast(team, (outlines, rest), 0))
    leaves = means | firsts
    return {
        index: weights.place_state(
            Flat(skeleton, [leaves[place] for place in order]), weights.layers[index].jit
        )
        for index, (skeleton, order) in outlines.items()
    }


def _is_floating(leaf: Any) -> bool:
    return type(leaf) is float or (is_numeric(leaf) and is_inexact(leaf))
