"""Asking the ranks what they do and did."""

from __future__ import annotations

from pipeactor.caller.deployment import Deployment
from pipeactor.caller.tracing import trace
from pipeactor.comm import messages as m
from pipeactor.observe.stats import RankStats, Stats

__all__ = ["Stats", "stats", "trace"]


async def stats(deployment: Deployment) -> Stats:
    answers = await deployment.cluster.ask(lambda id, _: m.Inspect(id, False))
    return Stats(
        RankStats(worker.rank, worker.stage, list(worker.layers), **answers[worker.rank])
        for worker in deployment.workers
    )
