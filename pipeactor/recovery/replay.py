"""The log of steps and other changes since a snapshot, which a recovery makes again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pipeactor.checkpoint import transactions
from pipeactor.errors import CheckpointError, PipelineError, StageError
from pipeactor.params import set_params
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.transport.codec.payload import Payload

_ATTEMPTS = 3

Pack = Callable[[Deployment, Any], Awaitable[list[Payload]]]
"""Deals a tree of new values out to the ranks."""


class Change(NamedTuple):
    """An entry of the replay log.

    `redo()` makes it again. It keeps `nbytes` of the caller's memory.
    """

    redo: Callable[[], Awaitable[None]]
    nbytes: int = 0
    steps: int = 0


def step(run: Callable[[], Awaitable[list[Any]]], number: int, nbytes: int) -> Change:
    async def attempt() -> None:
        (result,) = await run()
        if reason := result["skip_reason"]:
            raise _SkippedError(
                f"step {number + 1} was applied, but is skipped when it is replayed: {reason}"
            )

    return Change(functools.partial(_insisting, attempt), nbytes, 1)


def assignment(deployment: Deployment, pack: Pack, tree: Any, nbytes: int) -> Change:
    """A `set_params` or a `set_optimizer_state`."""

    async def attempt() -> None:
        await set_params.assign(deployment.driver, await pack(deployment, tree))

    return Change(functools.partial(_insisting, attempt), nbytes)


def restore(deployment: Deployment, request: m.Restore, revision: str) -> Change:
    """Of a part of the state."""

    async def redo() -> None:
        found = await transactions.restore(deployment.driver, request)
        if found is None or found.revision != revision:
            raise replaced(request.folder)

    return Change(redo)


def replaced(folder: str) -> CheckpointError:
    return CheckpointError(f"the checkpoint in {folder} has been replaced by another")


class _SkippedError(PipelineError):
    pass


async def _insisting(attempt: Callable[[], Awaitable[None]]) -> None:
    """It worked once, so the cause of a failure may pass."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(StageError, _SkippedError):
            return await attempt()
    return await attempt()
