"""`Pipeline.map`: many calls at once, with results in order."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import Any

from pipeactor.inference.caller import Inference


async def stream(
    inference: Inference, xs: Iterable[Any] | AsyncIterable[Any], key: Any
) -> AsyncGenerator[Any, None]:
    """A task of its own reads `xs`, so results flow even while the next item is slow to come."""
    driver = inference.driver
    ahead, taken = 0, asyncio.Event()
    calls: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()

    def start(x: Any) -> None:
        # Packing copies the item, which the iterable may overwrite once it is asked for the next.
        call = asyncio.create_task(inference.call(inference.pack(x, keep=True), key))
        call.add_done_callback(_see_outcome)
        calls.put_nowait(call)

    async def room() -> None:
        nonlocal ahead
        while ahead >= inference.admission.capacity:
            taken.clear()
            await taken.wait()
        ahead += 1

    async def feed() -> None:
        await room()
        if isinstance(xs, AsyncIterable):
            async for x in xs:
                start(x)
                await room()
        else:
            for x in xs:
                start(x)
                await asyncio.sleep(0)  # send it before waiting for a slow iterable
                await room()

    feeder = driver.start_task(feed())
    feeder.add_done_callback(_see_outcome)
    feeder.add_done_callback(calls.put_nowait)
    try:
        while (call := await calls.get()) is not feeder:
            yield await call
            ahead -= 1
            taken.set()
        if feeder.cancelled():
            driver.check()
        feeder.result()
    finally:
        unwanted = [feeder, *(calls.get_nowait() for _ in range(calls.qsize()))]
        for task in unwanted:
            task.cancel()
        with contextlib.suppress(RuntimeError):  # collected after its loop closed
            await asyncio.wait(unwanted)


def _see_outcome(task: asyncio.Task[Any]) -> None:
    """Keeps asyncio from logging the error of a call whose result nobody asks for."""
    if not task.cancelled():
        task.exception()
