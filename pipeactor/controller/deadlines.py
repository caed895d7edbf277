"""Turning a deadline that has passed into an error that says who held the work."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator

from pipeactor.controller.driver import Cluster
from pipeactor.controller.polling import poll
from pipeactor.errors import StageLost, StageTimeout
from pipeactor.observe import activity
from pipeactor.observe.activity import Activities, Activity
from pipeactor.protocol import messages as m

logger = logging.getLogger("pipeactor")

_SLOW_START_SECONDS = 15.0
_ANSWER_SECONDS = 0.5

Inquiry = asyncio.Future[dict[int, Activity]]
_inquiries: weakref.WeakKeyDictionary[Cluster, Inquiry] = weakref.WeakKeyDictionary()
"""Those under way. Many calls that time out together share one."""


@contextlib.asynccontextmanager
async def within(
    cluster: Cluster, seconds: float | None, what: str, call: int | None = None
) -> AsyncIterator[None]:
    """`call` is the number of the inference call, if the block is one."""
    if seconds is None:
        yield
        return
    loop, inquiry = asyncio.get_running_loop(), None

    def expire() -> None:
        # Ask first: a cancelled step tells the ranks to drop it, and they would be found idle.
        nonlocal inquiry
        inquiry = _inquire(cluster)
        deadline.reschedule(loop.time())

    timer = loop.call_later(seconds, expire)
    try:
        async with asyncio.timeout(None) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        headline = f"{what} took longer than {seconds:g} s"
        raise _timeout(cluster, headline, await _answers(cluster, inquiry), call) from None
    finally:
        timer.cancel()


@contextlib.asynccontextmanager
async def starting(cluster: Cluster, seconds: float) -> AsyncIterator[None]:
    """`within`, which also logs now and then what it is waiting for."""

    async def report() -> None:
        while True:
            await asyncio.sleep(_SLOW_START_SECONDS)
            answers = await _answers(cluster, _inquire(cluster))
            occupied = {rank: a for rank, a in answers.items() if a is None or a.doing}
            state = _missing(cluster) or "; ".join(_lines(cluster, occupied))
            logger.warning("still starting: %s", state or "the layers are on their way")

    reporter = cluster.start_task(report())
    try:
        async with within(cluster, seconds, "starting (start_timeout)"):
            yield
    finally:
        reporter.cancel()


def _inquire(cluster: Cluster) -> Inquiry | None:
    """Ask every rank what it is doing. They cannot be asked until all have been introduced."""
    if cluster.error is not None or cluster.roster.missing():
        return None
    if (inquiry := _inquiries.get(cluster)) is not None and not inquiry.done():
        return inquiry
    inquiry = _inquiries[cluster] = poll(cluster, lambda id: m.Inspect(id, True), _ANSWER_SECONDS)
    inquiry.add_done_callback(lambda _: _inquiries.pop(cluster, None))
    return inquiry


async def _answers(cluster: Cluster, inquiry: Inquiry | None) -> Activities:
    if inquiry is None:
        return {}
    answers = await asyncio.shield(inquiry)
    return {rank: answers.get(rank) for rank in cluster.ranks}


def _missing(cluster: Cluster) -> str:
    missing = cluster.roster.missing()
    return f"ranks {missing} have not joined" if missing else ""


def _lines(cluster: Cluster, answers: Activities) -> list[str]:
    describe = cluster.topology.describe
    return [f"{describe(rank)} {activity.describe(answer)}" for rank, answer in answers.items()]


def _timeout(
    cluster: Cluster, headline: str, answers: Activities, call: int | None
) -> StageTimeout:
    rank: int | None
    if missing := _missing(cluster):
        rank, lines = cluster.roster.missing()[0], [f"{headline}: {missing}"]
        lines += cluster.roster.refusals
    elif isinstance(cluster.error, StageLost):
        rank, lines = cluster.error.rank, [f"{headline}: {cluster.error}"]
    elif not answers:
        rank, lines = None, [headline]
    else:
        rank = activity.holder(answers, call)
        lines = [f"{headline}: {cluster.topology.describe(rank)} held the work"]
        lines += [f"  {line}" for line in _lines(cluster, answers)]
        if (answer := answers[rank]) is None:
            member = cluster.roster.members[rank]
            lines += ["", f"For its stack, run on {member.host}: py-spy dump --pid {member.pid}"]
        elif answer.stack:
            lines += ["", f"The stack of rank {rank} (most recent call last):", answer.stack]
    stage = None if rank is None else cluster.topology.coords(rank)[0]
    return StageTimeout("\n".join(lines), rank=rank, stage=stage)
