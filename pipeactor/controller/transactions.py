"""The three transactions, as the caller begins them."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pipeactor.checkpoint import revisions
from pipeactor.controller.deployment import RankBatch
from pipeactor.controller.driver import Driver
from pipeactor.protocol import messages as m


class Restored(NamedTuple):
    revision: str
    step: int
    extra: Any


async def step(
    driver: Driver,
    mode: str,
    number: int,
    batches: Sequence[RankBatch],
    stack: int,
    on_commit: Callable[[], None] = lambda: None,
) -> list[dict[str, Any]]:
    """The results of the ranks that report one. Rank 0's comes first."""

    def record(id: int, rank: int) -> m.Step:
        batch = batches[rank]
        return m.Step(id, mode, number, batch.first_microbatch, batch.shares, stack)

    answers = await driver.transaction(record, lambda r: batches[r].payload, lambda _: on_commit())
    return [answer for answer in answers.values() if answer is not None]


async def save(driver: Driver, folder: str, step: int, extra: str = "null") -> str:
    """Gives the new revision. `extra` is JSON."""
    revision = revisions.new_name()
    await driver.transaction(lambda id, _: m.Save(id, folder, revision, step, extra))
    return revision


async def restore(
    driver: Driver, folder: str, on_commit: Callable[[Restored], None] = lambda found: None
) -> Restored:
    def found(answers: dict[int, Any]) -> Restored:
        revision, step, extra = answers[0]
        return Restored(revision, step, json.loads(extra))

    return found(
        await driver.transaction(
            lambda id, _: m.Restore(id, folder), on_commit=lambda answers: on_commit(found(answers))
        )
    )
