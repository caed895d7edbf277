"""`Trainer.steps`: one step after another, with each batch read while the one before it runs."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from pipeactor.api.loop_thread import Relay

T = TypeVar("T")
_END = object()


async def stream(
    step: Callable[..., Awaitable[T]], batches: Iterable[Any] | AsyncIterable[Any]
) -> AsyncGenerator[T, None]:
    """A step starts only when the one before it has succeeded, so none follows a failure."""
    items = aiter(batches) if isinstance(batches, AsyncIterable) else _each(batches)
    # An async source may be waiting for the very result that we would hold back.
    waits_for_batch = isinstance(batches, Relay) or not isinstance(batches, AsyncIterable)
    running: asyncio.Task[T] | None = None

    async def read() -> Any:
        return await anext(items, _END)

    async def run(arguments: Any) -> T:
        if not isinstance(arguments, (tuple, list)):
            raise TypeError(
                "batches must yield the arguments of step as tuples, (x, targets) or (batch,), "
                f"not {type(arguments).__name__}"
            )
        return await step(*arguments)

    async def start_next() -> None:
        nonlocal running
        arguments = await reading
        running = None if arguments is _END else asyncio.create_task(run(arguments))
        await asyncio.sleep(0)  # the step copies its batch, and takes its place in the queue

    reading = asyncio.create_task(read())
    try:
        await start_next()
        while running is not None:
            reading = asyncio.create_task(read())
            result = await running
            if waits_for_batch:
                await asyncio.wait([reading])
            if reading.done() and not reading.exception():
                await start_next()
                yield result
            else:
                yield result
                await start_next()
    finally:
        unwanted = [task for task in (reading, running) if task is not None]
        for task in unwanted:
            task.cancel()
        with contextlib.suppress(RuntimeError):  # collected after its loop closed
            await asyncio.gather(*unwanted, return_exceptions=True)


async def _each(batches: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for batch in batches:
        yield batch
