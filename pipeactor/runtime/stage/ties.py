"""Leaves that are tied across stages. The earliest place owns the leaf and its optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.compute.catalog import Catalog
from pipeactor.compute.weights import Weights
from pipeactor.runtime.stage.session import Session
from pipeactor.transport.collectives.team import complete


def spread(
    session: Session,
    catalog: Catalog,
    weights: Weights,
    names: Iterable[str],
    owned: Callable[[int], Any],
) -> dict[int, Any]:
    """Send `owned(slot)` to the other holders of each tie. Gives what came here, by slot."""
    team, received = session.team("stages"), {}
    held = _held(catalog, weights, names)
    for name, slot, (owner, *others) in held:
        if owner == session.stage and others:
            value = owned(slot)
            for stage in others:
                # It is next overwritten after an agreement, which the receiver joins later.
                complete(team.send(value, stage, ("value", name), borrow=True, whole=False))
    for name, slot, (owner, *_) in held:
        if owner != session.stage:
            received[slot] = complete(team.recv(owner, ("value", name)))
    return received


def share_values(
    session: Session, catalog: Catalog, weights: Weights, names: Iterable[str]
) -> None:
    """Give every holder the owner's bits."""
    for slot, value in spread(session, catalog, weights, names, weights.arrays.__getitem__).items():
        # Only an owner donates its leaf, so what has arrived need not be copied.
        sharding = weights.shardings[slot]
        plain = sharding is None or not isinstance(value, jax.Array)
        if plain:
            weights.arrays[slot] = weights.place(slot, weights.placement.local(value))
        else:
            weights.arrays[slot] = weights.placement.move(value, sharding)


def collect_gradients(
    session: Session,
    catalog: Catalog,
    weights: Weights,
    names: Iterable[str],
    accumulators: dict[int, Any],
) -> None:
    """Add every holder's accumulator to the owner's."""
    team, placement = session.team("stages"), weights.placement
    held = _held(catalog, weights, names)
    for name, slot, (owner, *_) in held:
        if owner != session.stage:
            ours = accumulators[slot]
            complete(team.send(ours, owner, ("gradient", name), borrow=True, whole=False))
    for name, slot, (owner, *others) in held:
        for stage in others if owner == session.stage else ():
            theirs = complete(team.recv(stage, ("gradient", name)))
            combine = jnp.maximum if weights.infos[slot].takes_maximum else jnp.add
            ours = accumulators[slot]
            accumulators[slot] = combine(ours, placement.move(theirs, ours.sharding))


def _held(
    catalog: Catalog, weights: Weights, names: Iterable[str]
) -> list[tuple[str, int, list[int]]]:
    slots = weights.tie_slots
    return [(name, slots[name], catalog.holders(name)) for name in names if name in slots]
