"""The requests that the ranks have yet to answer."""

from __future__ import annotations

import asyncio
import copy
import itertools
from collections.abc import Callable

from pipeactor.errors import PipelineError
from pipeactor.transport.codec.payload import Payload

Key = tuple[int, int | None]
"""A request's id, and the rank whose answer is meant, or None for any."""


class Requests:
    """A request stays open until the ranks answer it, even if nobody waits for it any more."""

    def __init__(self) -> None:
        self.ids = itertools.count()
        self._loop = asyncio.get_running_loop()
        self._open: dict[Key, asyncio.Future[Payload | None]] = {}
        self._afterwards: dict[Key, Callable[[], None]] = {}

    def expect(self, id: int, source: int | None = None) -> asyncio.Future[Payload | None]:
        future = self._open[id, source] = self._loop.create_future()
        return future

    def forget(self, id: int, source: int | None = None) -> None:
        self._open.pop((id, source), None)

    def when_answered(self, id: int, callback: Callable[[], None]) -> None:
        if (id, None) in self._open:
            self._afterwards[id, None] = callback
        else:
            callback()

    def silent_ranks(self) -> list[int]:
        return sorted({source for _, source in self._open if source is not None})

    def answer(self, id: int, source: int, outcome: Payload | BaseException | None) -> None:
        key: Key = (id, source) if (id, source) in self._open else (id, None)
        self._settle(key, outcome)

    def fail_all(self, error: PipelineError) -> None:
        for key in list(self._open):
            self._settle(key, fresh(error))

    def _settle(self, key: Key, outcome: Payload | BaseException | None) -> None:
        future = self._open.pop(key, None)
        if future is not None and not future.done():
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
                future.exception()  # whoever waited for several ranks needs only the first error
            else:
                future.set_result(outcome)
        if callback := self._afterwards.pop(key, None):
            callback()


def fresh(error: PipelineError) -> PipelineError:
    """A copy to raise, so that the tracebacks of many callers do not pile up on one object."""
    duplicate = copy.copy(error)
    duplicate.__cause__ = error.__cause__
    return duplicate
