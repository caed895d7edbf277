"""What the replicas of a stage do together, once per step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from pipeactor.comm import collectives, reduction
from pipeactor.comm.team import Team, complete
from pipeactor.compute.signature import is_inexact, is_numeric
from pipeactor.compute.weights import Weights
from pipeactor.trees import Flat


def sum_arrays(team: Team, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Each process adds only the parts that it holds, with its likes in the other replicas."""
    # By index, so that a part which several devices hold travels once.
    parts = [{str(s.index): s.data for s in array.addressable_shards} for array in arrays]
    totals = complete(reduction.all_reduce(team, parts, "sum"))
    return [
        jax.make_array_from_single_device_arrays(
            array.shape,
            array.sharding,
            [jax.device_put(total[str(s.index)], s.device) for s in array.addressable_shards],
        )
        for array, total in zip(arrays, totals, strict=True)
    ]


def merge_states(team: Team, states: Mapping[int, Flat], weights: Weights) -> dict[int, Flat]:
    """Floating state is averaged. The rest is replica 0's."""
    ours = {index: [weights.placement.local(x) for x in s.leaves] for index, s in states.items()}
    floating = {index: [x for x in leaves if _is_floating(x)] for index, leaves in ours.items()}
    means = complete(reduction.all_reduce(team, floating, "mean"))
    rest = {index: [x for x in leaves if not _is_floating(x)] for index, leaves in ours.items()}
    firsts = complete(collectives.broadcast(team, rest, 0))
    merged = {}
    for index, leaves in ours.items():
        sources = {True: iter(means[index]), False: iter(firsts[index])}
        state = Flat(states[index].skeleton, [next(sources[_is_floating(x)]) for x in leaves])
        merged[index] = weights.place_state(state, weights.residents[index].jit)
    return merged


def _is_floating(leaf: Any) -> bool:
    return type(leaf) is float or (is_numeric(leaf) and is_inexact(leaf))
