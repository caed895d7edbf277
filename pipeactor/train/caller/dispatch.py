"""Dealing a step's microbatches out to the replicas, and packing them for each rank."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeactor.core import signature, trees
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import WHOLE_BATCH, RowFraction
from pipeactor.plan.search import schedules_for
from pipeactor.plan.strategy import Strategy
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.train.caller import batches
from pipeactor.train.caller.row_slices import RowSlices
from pipeactor.transport.codec.payload import Payload, pack_tree


class RankBatch(NamedTuple):
    """What one rank is sent of a batch. It owns a copy of its data, so it can be sent again."""

    first_microbatch: int
    fractions: list[RowFraction]
    payload: Payload
    signature: Hashable | None
    """What its microbatches have in common, if they may be stacked."""
    split: m.Split | None
    is_whole: bool
    layout: object
    prelude: str = "with"
    strategy: Strategy | None = None


def routed(deployment: Deployment, batch: batches.Batch, train: bool) -> batches.Routed:
    return batches.Routed(batches.route_each(deployment.route, batch.inputs, train), *batch[1:3])


def by_stage(deployment: Deployment, batch: batches.Routed) -> list[list[Sequence[Any]]]:
    """For each stage: the microbatches on each edge from the caller, and then any targets."""
    partition = deployment.partition
    return [
        [batch.inputs[edge.target] for edge in partition.inputs_on(stage)]
        + [batch.targets] * (stage == partition.chunk_stages[-1])
        for stage in range(deployment.driver.topology.stages)
    ]


def pack(deployment: Deployment, batch: batches.Batch, train: bool) -> list[RankBatch]:
    return deal(deployment, routed(deployment, batch, train), train)


def deal(deployment: Deployment, batch: batches.Routed, train: bool) -> list[RankBatch]:
    """A batch, dealt out to the replicas and packed for each rank."""
    topology, stages, made = deployment.driver.topology, deployment.partition.chunk_stages, {}
    for replica, span in enumerate(batches.even_spans(len(batch.fractions), topology.replicas)):
        inputs = {chunk: each[span] for chunk, each in batch.inputs.items()}
        own = batches.Routed(inputs, batch.targets[span], batch.fractions[span])
        fractions = list(own.fractions)
        alike = train and deployment.may_stack and len(fractions) > 1 and len(set(fractions)) == 1
        for stage, data in enumerate(by_stage(deployment, own)):
            joined = [_stack(column) for column in data] if alike else [None]
            count, layouts = 0, None
            if None not in joined:
                count, data = len(fractions), [each[0] for each in joined if each]
                kind = batch.split.analysis if batch.split else fractions[0] is None
                layouts = (bool(batch.split), kind, *(each[1] for each in joined if each))
            else:
                data = list(map(list, data))
            # The targets go under `CALLER`, which as an index is the last chunk.
            wholes = {at: each for at, each in batch.wholes.items() if stages[at] == stage and each}
            payload = pack_tree([count, data, wholes] if wholes else [count, data])
            is_whole = batch.fractions[0] == WHOLE_BATCH
            made[stage, replica] = RankBatch(
                span.start, fractions, payload, layouts, batch.split, is_whole, batch.layout
            )
    return [made[key] for key in sorted(made) for _ in range(topology.shards)]


def planned(deployment: Deployment, own: RankBatch) -> dict[str, Any]:
    """The fields of a request that its strategy decides. Without one, all runs as it is written."""
    if own.strategy is not None:
        return {"schedule": own.strategy.schedule, "settings": own.strategy.settings}
    config, plan = deployment.train_config, deployment.strategy
    usual = schedules_for(config.schedule, config.chunks)[0] if config else "1f1b"
    return {"schedule": plan.schedule if plan else usual}


async def rehearse(
    deployment: Deployment, by_rank: Sequence[RankBatch], request: m.WarmUp
) -> dict[int, Any]:
    """Send each rank `request`, filled in for its batch."""

    def record(id: int, rank: int) -> m.WarmUp:
        own = by_rank[rank]
        filled = request._replace(id=id, first_microbatch=own.first_microbatch)
        filled = filled._replace(fractions=own.fractions, split=own.split, prelude=own.prelude)
        return filled._replace(**planned(deployment, own))

    return await deployment.driver.ask(record, payload=lambda rank: by_rank[rank].payload)


def _stack(microbatches: Sequence[Any]) -> tuple[Any, Hashable] | None:
    """One tree whose arrays have a new axis 0, and what a program for them depends on.

    None unless the microbatches have the same shapes, and the same scalars and other leaves.
    """
    if isinstance(microbatches, RowSlices):
        arrays = microbatches.stacked()
        return None if arrays is None else (arrays, tuple(array.shape[1:] for array in arrays))
    first, *others = flats = [trees.flatten(each) for each in microbatches]
    if any(each.skeleton != first.skeleton for each in others):
        return None
    leaves = []
    for column in zip(*(flat.leaves for flat in flats), strict=True):
        leaf = column[0]
        if not getattr(leaf, "ndim", 0):
            if not all(batches.is_same(leaf, other) for other in column):
                return None
            leaves.append(leaf)
        elif {(type(a), getattr(a, "shape", ()), getattr(a, "dtype", None)) for a in column} == {
            (np.ndarray, leaf.shape, leaf.dtype)
        } and trees.is_numeric(leaf):
            leaves.append(np.array(column))
        else:
            return None
    try:
        layout = signature.split(first)[0]
    except Exception:  # the stage will say what is wrong
        return None
    return trees.unflatten(Flat(first.skeleton, leaves)), layout
