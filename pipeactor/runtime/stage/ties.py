"""Keeping weights equal that several stages hold, such as a tied embedding table.

The earliest holder gives the weight its initial value. The last one sums the gradients, updates it
and sends it to the others, since a head's gradient is dense and an embedding's has few rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pipeactor.compute.weights import Weights
from pipeactor.frontend.layout import ParamLayout
from pipeactor.runtime.stage import sparse_rows
from pipeactor.runtime.stage.session import Session
from pipeactor.transport.collectives.team import complete

_ADD, _MAXIMUM = (jax.jit(each, donate_argnums=0) for each in (jnp.add, jnp.maximum))


class Tie(NamedTuple):
    """The weight in this rank's `slot`, which the stage `owner` and the `others` all hold.

    Its `number` is the same on all of them.
    """

    number: int
    slot: int
    owner: int
    others: list[int]


def find(
    layout: ParamLayout, layer_stages: Sequence[int], stage: int, weights: Weights, place: int = 0
) -> list[Tie]:
    """The ties between `stage` and other stages. Each is owned by that one of its places."""
    ties = []
    for number, (part, locations) in enumerate(layout.on_stages(layer_stages).items()):
        owner = layer_stages[layout.locations(part)[place].layer]
        others = [other for other in locations if other != owner]
        if others and stage in locations:
            ties.append(Tie(number, weights.slot_at(*locations[stage]), owner, others))
    return ties


def spread(session: Session, ties: Sequence[Tie], owned: Callable[[int], Any]) -> dict[int, Any]:
    """Send `owned(slot)` to the other holders of each tie. Gives what came here, by slot."""
    team, received = session.team("stages"), {}
    for tie in ties:
        if tie.owner == session.stage:
            value = owned(tie.slot)
            for stage in tie.others:
                # It is next overwritten after an agreement, which the receiver joins later.
                complete(team.send(value, stage, ("value", tie.number), borrow=True, whole=False))
    for tie in ties:
        if tie.owner != session.stage:
            received[tie.slot] = complete(team.recv(tie.owner, ("value", tie.number)))
    return received


def share_values(session: Session, ties: Sequence[Tie], weights: Weights) -> None:
    """Give every holder the owner's bits."""
    for slot, value in spread(session, ties, weights.arrays.__getitem__).items():
        # Only an owner donates its leaf, so what has arrived need not be copied.
        sharding = weights.shardings[slot]
        plain = sharding is None or not isinstance(value, jax.Array)
        if plain:
            weights.arrays[slot] = weights.place(slot, weights.placement.local(value))
        else:
            weights.arrays[slot] = weights.placement.move(value, sharding)


def collect_gradients(
    session: Session, ties: Sequence[Tie], weights: Weights, accumulators: dict[int, Any]
) -> None:
    """Add every holder's accumulator to the owner's."""
    team, placement = session.team("stages"), weights.placement
    for tie in ties:
        if tie.owner != session.stage:
            ours = accumulators[tie.slot]
            if not weights.infos[tie.slot].takes_maximum:
                ours = sparse_rows.compressed(ours)
            complete(team.send(ours, tie.owner, ("gradient", tie.number), borrow=True, whole=False))
    for tie in ties:
        for stage in tie.others if tie.owner == session.stage else ():
            theirs = complete(team.recv(stage, ("gradient", tie.number)))
            combine = _MAXIMUM if weights.infos[tie.slot].takes_maximum else _ADD
            ours = accumulators[tie.slot]
            if isinstance(theirs, sparse_rows.SparseRows):
                accumulators[tie.slot] = sparse_rows.add(ours, *map(placement.move, theirs))
            else:
                accumulators[tie.slot] = combine(ours, placement.move(theirs, ours.sharding))
            del theirs
