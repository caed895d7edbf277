"""Turning a deadline that has passed into an error that says who held the work."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from pipeactor.caller.cluster import Cluster
from pipeactor.errors import StageTimeout

logger = logging.getLogger("pipeactor")

_SLOW_START_SECONDS = 15.0


@contextlib.asynccontextmanager
async def within(cluster: Cluster, seconds: float | None, what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise await _timeout(cluster, f"{what} took longer than {seconds:g} s") from None


@contextlib.asynccontextmanager
async def starting(cluster: Cluster, seconds: float) -> AsyncIterator[None]:
    """`within`, which also logs now and then what it is waiting for."""

    async def report() -> None:
        while True:
            await asyncio.sleep(_SLOW_START_SECONDS)
            logger.warning("still starting: %s", _missing(cluster))

    reporter = cluster.start_task(report())
    try:
        async with within(cluster, seconds, "starting (start_timeout)"):
            yield
    finally:
        reporter.cancel()


def _missing(cluster: Cluster) -> str:
    if missing := cluster.roster.missing():
        return f"ranks {missing} have not joined"
    return f"ranks {cluster.requests.silent_ranks()} are not ready"


async def _timeout(cluster: Cluster, headline: str) -> StageTimeout:
    rank = (cluster.roster.missing() or cluster.requests.silent_ranks() or [0])[0]
    lines = [f"{headline}: {_missing(cluster)}", *cluster.roster.refusals]
    return StageTimeout("\n".join(lines), rank=rank, stage=cluster.topology.coords(rank)[0])
