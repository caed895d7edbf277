"""Timeouts, with errors that say which rank was holding the work up."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator

from pipeactor.errors import StageLost, StageTimeout
from pipeactor.protocol import activity
from pipeactor.protocol import messages as m
from pipeactor.protocol.activity import Activities, Activity
from pipeactor.runtime.caller.driver import Driver

logger = logging.getLogger("pipeactor")

_SLOW_START_SECONDS = 15.0
_ANSWER_SECONDS = 0.5

Inquiry = asyncio.Future[dict[int, Activity]]
_inquiries: weakref.WeakKeyDictionary[Driver, Inquiry] = weakref.WeakKeyDictionary()
"""Those under way. Many calls that time out together share one."""


@contextlib.asynccontextmanager
async def within(
    driver: Driver, seconds: float | None, what: str, call: int | None = None
) -> AsyncIterator[None]:
    """Bound a block by `seconds`. `call` is the number of the inference call, if it is one."""
    if seconds is None:
        yield
        return
    loop, inquiry = asyncio.get_running_loop(), None

    def expire() -> None:
        # Ask first: a cancelled step tells the ranks to drop it, and they would be found idle.
        nonlocal inquiry
        inquiry = _inquire(driver)
        deadline.reschedule(loop.time())

    timer = loop.call_later(seconds, expire)
    try:
        async with asyncio.timeout(None) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        headline = f"{what} took longer than {seconds:g} s"
        raise _timeout(driver, headline, await _answers(driver, inquiry), call) from None
    finally:
        timer.cancel()


@contextlib.asynccontextmanager
async def starting(driver: Driver, seconds: float) -> AsyncIterator[None]:
    """`within`, which also logs now and then what it is waiting for."""

    async def report() -> None:
        while True:
            await asyncio.sleep(_SLOW_START_SECONDS)
            answers = await _answers(driver, _inquire(driver))
            occupied = {rank: a for rank, a in answers.items() if a is None or a.doing}
            state = _missing(driver) or "; ".join(_lines(driver, occupied))
            logger.warning("still starting: %s", state or "the layers are on their way")

    reporter = driver.start_task(report())
    try:
        async with within(driver, seconds, "starting (start_timeout)"):
            yield
    finally:
        reporter.cancel()


def _inquire(driver: Driver) -> Inquiry | None:
    """Ask every rank what it is doing. They cannot be asked until all have been introduced."""
    if driver.error is not None or driver.controller.roster.missing():
        return None
    if (inquiry := _inquiries.get(driver)) is not None and not inquiry.done():
        return inquiry
    inquiry = _inquiries[driver] = driver.poll(lambda id, _: m.Inspect(id, True), _ANSWER_SECONDS)
    inquiry.add_done_callback(lambda _: _inquiries.pop(driver, None))
    return inquiry


async def _answers(driver: Driver, inquiry: Inquiry | None) -> Activities:
    if inquiry is None:
        return {}
    answers = await asyncio.shield(inquiry)
    return {rank: answers.get(rank) for rank in driver.ranks}


def _missing(driver: Driver) -> str:
    missing = driver.controller.roster.missing()
    return f"ranks {missing} have not joined" if missing else ""


def _lines(driver: Driver, answers: Activities) -> list[str]:
    describe = driver.topology.describe
    return [f"{describe(rank)} {activity.describe(answer)}" for rank, answer in answers.items()]


def _timeout(driver: Driver, headline: str, answers: Activities, call: int | None) -> StageTimeout:
    rank: int | None
    if missing := _missing(driver):
        rank, lines = driver.controller.roster.missing()[0], [f"{headline}: {missing}"]
        lines += driver.controller.roster.refusals
    elif isinstance(driver.error, StageLost):
        rank, lines = driver.error.rank, [f"{headline}: {driver.error}"]
    elif not answers:
        rank, lines = None, [headline]
    else:
        rank = activity.holder(answers, call)
        lines = [f"{headline}: {driver.topology.describe(rank)} held the work"]
        lines += [f"  {line}" for line in _lines(driver, answers)]
        if (answer := answers[rank]) is None:
            member = driver.controller.roster.members[rank]
            lines += ["", f"For its stack, run on {member.host}: py-spy dump --pid {member.pid}"]
        elif answer.stack:
            lines += ["", f"The stack of rank {rank} (most recent call last):", answer.stack]
    stage = None if rank is None else driver.topology.coords(rank)[0]
    return StageTimeout("\n".join(lines), rank=rank, stage=stage)
