"""One training step, as the caller runs it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from pipeactor.controller import batches
from pipeactor.controller.deployment import Deployment
from pipeactor.protocol import messages as m
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload


class Order(NamedTuple):
    """What one rank is sent for a step. It owns a copy of its data, so it can be sent again."""

    first_microbatch: int
    shares: list[float | None]
    payload: Payload


def orders(deployment: Deployment, batch: batches.Batch) -> list[Order]:
    """By rank. Inputs go to the first chunk, and targets straight to the last."""
    topology = deployment.cluster.topology
    first, last = deployment.chunk_stages[0], deployment.chunk_stages[-1]
    spans = batches.even_spans(len(batch.shares), topology.replicas)
    made = []
    for stage in range(topology.stages):
        for span in spans:
            inputs = list(batch.inputs[span]) if stage == first else None
            targets = list(batch.targets[span]) if stage == last else None
            order = Order(
                span.start, list(batch.shares[span]), payloads.pack_tree((inputs, targets))
            )
            made += [order] * topology.shards
    return made


async def run(
    deployment: Deployment,
    mode: str,
    step: int,
    orders: list[Order],
    on_commit: Callable[[], None] = lambda: None,
) -> list[Any]:
    """The answering ranks' results. The update applies if, and only if, `on_commit` is called."""
    cluster = deployment.cluster
    cluster.check()
    id, commit = next(cluster.requests.ids), False
    answering = cluster.topology.peers(0, "stages") if mode == "grad" else [0]
    generation = cluster.channel.generation
    cluster.channel.send_all(
        (rank, m.Step(id, mode, step, order.first_microbatch, order.shares), order.payload)
        for rank, order in enumerate(orders)
    )
    try:
        answers = [cluster.requests.expect(id, rank) for rank in answering]
        replies = [await answers[0]] if len(answers) == 1 else await asyncio.gather(*answers)
        results = [payloads.unpack_tree(reply) for reply in replies if reply is not None]
        commit = mode == "step" and not results[0]["skipped"]
        if commit:
            on_commit()
        return results
    finally:
        if cluster.channel.generation == generation:
            cluster.tell_all(m.Verdict(id, commit))
