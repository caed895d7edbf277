"""Which rank holds each part of an optimizer, and what the ranks exchange."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.compute.replica_slices import ReplicaSlice
from pipeactor.ir.regions import Slicing
from pipeactor.optim import ownership
from pipeactor.optim.parts import UpdatePart, divide
from pipeactor.optim.plan import ExchangePlan
from pipeactor.optim.sharding import Divider, Replicas
from pipeactor.optim.slices import in_slices
from pipeactor.optim.state import StateSlice
from pipeactor.optim.tracing import TracedOptimizer


class Holdings(NamedTuple):
    """Where the parameters and the state are. All updates of one optimizer must agree on it.

    Attributes:
        staged: By name, each state leaf that a stage holds, and its parameter or None.
        holders: The holder of each parameter, or of each slice: a stage, or a stage's replica.
        state_homes: For each array of the state, its index in `holders`, or None.
        replica_slices, state_parts: Those of the `Division`, if the replicas divide the optimizer.
    """

    staged: dict[str, tuple[StateSlice, int | None]]
    holders: list[int]
    state_homes: list[int | None]
    replica_slices: list[list[ReplicaSlice]] | None
    state_parts: dict[str, dict[str, ReplicaSlice]]


class UpdateAssignment(NamedTuple):
    """A traced update, and the rank that holds each of its parameters.

    `traced` has a parameter for each of the `holdings.holders`.
    """

    traced: TracedOptimizer
    holdings: Holdings
    init: ExchangePlan
    update: ExchangePlan


def assign(
    traced: TracedOptimizer,
    model: Any,
    owners: Sequence[int],
    slicings: Mapping[int, Slicing] | None,
    replicas: Replicas | None,
) -> UpdateAssignment:
    """The same on every rank. Raises ValueError if the optimizer cannot be split by stage."""
    if slicings:
        traced = in_slices(traced, slicings)
    homes = ownership.state_owners(traced, model)
    staged = {n: (each, home) for (n, each), home in zip(traced.state.items(), homes, strict=True)}
    holdings = Holdings(staged, list(owners), homes, None, {})
    by_stage = UpdateAssignment(traced, holdings, *_plans(traced, holdings))
    if replicas is None:
        return by_stage
    divider = Divider(traced, owners, homes, replicas)
    for way in (divider.evenly, divider.by_whole_leaves):
        with contextlib.suppress(ValueError):
            divided, replica_slices, homes, parts = way()
            pairs = zip(owners, replica_slices, strict=True)
            holders = [stage * replicas.size + each.replica for stage, own in pairs for each in own]
            holdings = Holdings(staged, holders, homes, replica_slices, parts)
            return UpdateAssignment(divided, holdings, *_plans(divided, holdings))
    return by_stage  # its leaves must stay together


def _plans(traced: TracedOptimizer, holdings: Holdings) -> tuple[ExchangePlan, ExchangePlan]:
    """The plans for init and for an update."""
    holders, homes = holdings.holders, holdings.state_homes
    stages = [UpdatePart(holder) for holder in holders]
    init = ExchangePlan(
        traced.init, ownership.init_input_homes(traced), homes, stages, traced.names
    )
    inputs = ownership.update_input_homes(traced, homes)
    outputs = [*range(len(holders)), *homes]
    try:
        parts = divide(traced.params, holders)
        return init, ExchangePlan(traced.update, inputs, outputs, parts, traced.names)
    except ValueError:
        pass  # it may join tensors only within stages
    return init, ExchangePlan(traced.update, inputs, outputs, stages, traced.names)
