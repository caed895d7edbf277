"""Asking the ranks what they do and did."""

from __future__ import annotations

from pipeactor.controller.deployment import Deployment
from pipeactor.controller.tracing import trace
from pipeactor.observe.stats import RankStats, Stats
from pipeactor.protocol import messages as m

__all__ = ["Stats", "stats", "trace"]


async def stats(deployment: Deployment) -> Stats:
    answers = await deployment.cluster.ask(lambda id, _: m.Inspect(id, False))
    return Stats(
        RankStats(worker.rank, worker.stage, list(worker.layers), **answers[worker.rank])
        for worker in deployment.workers
    )
