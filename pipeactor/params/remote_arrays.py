"""Fetching the parameters' tree without its arrays, and then any slices of those arrays."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.compute import memory
from pipeactor.compute.placement import Placement
from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.ir.regions import AxisRange
from pipeactor.protocol import messages as m
from pipeactor.protocol.events import Outgoing
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.runtime.stage.session import Session, done

_SLICE = jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=(2, 3))


@dataclasses.dataclass(frozen=True)
class RemoteArray:
    """An array that a stage holds: the weight in the slot `index`, or a leaf of a layer's state."""

    stage: int
    state_of: int | None
    index: int
    shape: tuple[int, ...]
    dtype: Any


async def fetch_outline(deployment: Deployment) -> tuple[list[Any], list[Any]]:
    """The arguments of `join_params`, with a `RemoteArray` in the place of each array."""
    with_state = deployment.model.variables is not None
    ranks = [worker.rank for worker in deployment.workers if worker.replica == 0]
    answers = await deployment.driver.ask(lambda id, _: m.Outline(id, with_state), ranks)
    params, states = zip(*answers.values(), strict=True)
    return deployment.by_layer(params), deployment.by_layer(states) if with_state else []


async def fetch_slices(
    deployment: Deployment, wanted: Sequence[tuple[RemoteArray, AxisRange | None]]
) -> list[Any]:
    """These arrays or spans of them, from the first replica."""
    topology = deployment.driver.topology
    asked = defaultdict(list)
    for array, span in wanted:
        asked[array.stage].append((array.state_of, array.index, span and tuple(span)))
    firsts = {stage: topology.rank(stage) for stage in asked}
    answers = await deployment.driver.ask(
        lambda id, rank: m.FetchSlices(id, asked[topology.coords(rank)[0]]),
        [rank for first in firsts.values() for rank in topology.peers(first, "shards")],
    )
    arrived = {stage: iter(answers[first]) for stage, first in firsts.items()}
    return [next(arrived[array.stage]) for array, _ in wanted]


def send_outline(session: Session, request: m.Outline, weights: Weights) -> Outgoing:
    def remote(layer: int | None, arrays: Sequence[Any]) -> list[Any]:
        return [
            RemoteArray(session.stage, layer, i, a.shape, a.dtype) if trees.is_numeric(a) else a
            for i, a in enumerate(arrays)
        ]

    memory.trim()  # the slices that follow should not add to what the steps have left
    slots = remote(None, weights.arrays)
    params = {index: loaded.params(slots) for index, loaded in weights.layers.items()}
    states = {
        index: trees.unflatten(trees.Flat(skeleton, remote(index, leaves)))
        for index, (skeleton, leaves) in (weights.states.items() if request.state else ())
    }
    return done(request, (params, states))


def send_slices(session: Session, request: m.FetchSlices, weights: Weights) -> Outgoing:
    found = []
    for layer, index, span in request.slices:
        array = (weights.arrays if layer is None else weights.states[layer].leaves)[index]
        part = array if span is None else _take(weights.placement, array, AxisRange(*span))
        found.append(weights.placement.on_host(part))
    return done(request, found if session.shard == 0 else None)


def _take(placement: Placement, array: Any, span: AxisRange) -> Any:
    if not isinstance(array, jax.Array):
        return span.take(array)
    placement.before_launch()
    # The start is an argument, so that one program serves every layer of a stacked leaf.
    return _SLICE(array, np.int32(span.start), span.stop - span.start, span.axis)
