"""The caller's requests to save and to restore, each of which is a transaction."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.driver import Driver


class Restored(NamedTuple):
    """What a restore has found.

    Attributes:
        is_whole: False for a checkpoint of the trainable leaves alone.
        lacking: The names of the leaves that it should have had, and which keep their values.
    """

    revision: str
    step: int
    extra: Any
    is_whole: bool
    lacking: list[str]


async def save(
    driver: Driver, request: m.Save, on_commit: Callable[[], None] = lambda: None
) -> None:
    """Write a checkpoint. Without `wait`, it only copies the state into host memory."""
    await driver.transaction(lambda id, _: request._replace(id=id), None, lambda _: on_commit())


async def restore(
    driver: Driver, request: m.Restore, on_commit: Callable[[Restored], None] = lambda found: None
) -> Restored | None:
    """Load a checkpoint. Gives None if there is none, and the request allows that."""

    def found(answers: dict[int, Any]) -> Restored:
        revision, step, extra, is_whole, _ = answers[0]
        lacking = dict.fromkeys(name for answer in answers.values() for name in answer[-1])
        return Restored(revision, step, json.loads(extra), is_whole, list(lacking))

    answers = await driver.transaction(
        lambda id, _: request._replace(id=id), on_commit=lambda answers: on_commit(found(answers))
    )
    return answers[0] and found(answers)
