"""An event loop in a thread of its own, on which any other thread can run a call and wait."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import inspect
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from typing import Any

from pipeactor.core import settings
from pipeactor.errors import PipelineClosed, PipelineError

# A wait does not wake for a Ctrl-C that the kernel hands to another thread.
_WAKE_SECONDS = 0.1

Jobs = queue.SimpleQueue[Callable[[], None]]
"""What the loop asks a waiting thread to do."""

_END = object()
_open: set[LoopThread] = set()


class LoopThread:
    """An event loop in its own thread, which runs coroutines for the blocking API.

    The loop runs under the JAX settings of the thread that makes it, and ends with `cleanup`.
    """

    def __init__(self, cleanup: Callable[[], Awaitable[None]] | None = None) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._error: Exception | None = None
        # As a daemon it lets the interpreter reach `_close_all`.
        self._thread = threading.Thread(
            target=self._run, args=(cleanup, settings.current()), name="pipeactor-loop", daemon=True
        )
        self._ended = threading.Event()
        _open.add(self)
        self._thread.start()

    def _run(self, cleanup: Callable[[], Awaitable[None]] | None, values: dict[str, Any]) -> None:
        async def serve() -> None:
            await self._stopping.wait()
            if cleanup is not None:
                await cleanup()

        try:
            with settings.applied_to_thread(values):
                with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                    runner.run(serve())
        except Exception as error:
            self._error = error
        finally:
            _open.discard(self)
            self._ended.set()

    def call(self, function: Callable[[], Any], jobs: Jobs | None = None) -> Any:
        """Run `function()` on the loop, await its result if that is awaitable, and return it.

        If the wait is interrupted, as by Ctrl-C, the call is cancelled, and the interruption is
        raised once the cancellation is complete. A second interruption does not wait.
        """
        if threading.current_thread() is self._thread:
            raise PipelineError("a blocking call cannot be made from the pipeline's own event loop")
        inbox = Jobs() if jobs is None else jobs
        tasks: list[asyncio.Task[Any]] = []
        over: list[bool] = []

        async def run() -> Any:
            result = function()
            return await result if inspect.isawaitable(result) else result

        def begin() -> None:
            tasks.append(self._loop.create_task(run()))
            tasks[0].add_done_callback(end)

        def cancel() -> None:
            if not tasks:  # the interruption came before `begin` was posted
                end()
            elif not tasks[0].done():
                tasks[0].cancel()

        def end(task: asyncio.Task[Any] | None = None) -> None:
            if task is not None and not task.cancelled():
                task.exception()  # or asyncio would log the error of an interrupted call
            over.append(True)
            inbox.put(lambda: None)

        def wait(do_jobs: bool) -> None:
            while not over and self._is_running():
                with contextlib.suppress(queue.Empty):
                    job = inbox.get(timeout=_WAKE_SECONDS)
                    if do_jobs:
                        job()

        try:
            self.post(begin)
            wait(do_jobs=True)
            for _ in range(inbox.qsize()):  # or a slow consumer would never read ahead
                inbox.get()()
        except BaseException:
            self.post(cancel)
            wait(do_jobs=False)
            raise
        if not over or tasks[0].cancelled():
            raise PipelineClosed("the pipeline is closed")
        return tasks[0].result()

    def iterate(
        self, method: Callable[[Any], AsyncGenerator[Any, None]], items: Any
    ) -> Generator[Any, None, None]:
        """The results of `method(items)`. The thread that asks for them also reads `items`."""
        jobs = Jobs()
        source = Relay(items, jobs, self) if isinstance(items, Iterable) else items
        results = self.call(lambda: method(source))

        def generate() -> Generator[Any, None, None]:
            try:
                while (result := self.call(lambda: anext(results, _END), jobs)) is not _END:
                    yield result
            finally:
                if self._is_running():
                    # It may be closing, or still be cancelling after a second interruption.
                    with contextlib.suppress(PipelineError, RuntimeError):
                        self.call(results.aclose)

        return generate()

    def post(self, callback: Callable[[], object]) -> None:
        """Have the loop call `callback`, unless it has ended."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        """Begin to close. It does not wait, so the garbage collector may call it."""
        self.post(self._stopping.set)

    def close(self) -> None:
        """Run `cleanup`, and end the thread. Closing twice is harmless."""
        self.stop()
        if threading.current_thread() is self._thread:
            return
        while self._is_running():
            self._ended.wait(_WAKE_SECONDS)
        self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _is_running(self) -> bool:
        return not self._ended.is_set() and self._thread.is_alive()  # a fork has no such thread


class Relay:
    """An iterable made async by reading it in the waiting thread.

    There it may be slow, use what is local to that thread, and make blocking calls of its own.
    """

    def __init__(self, items: Iterable[Any], jobs: Jobs, loop_thread: LoopThread) -> None:
        self._items, self._jobs, self._loop_thread = iter(items), jobs, loop_thread

    def __aiter__(self) -> Relay:
        return self

    async def __anext__(self) -> Any:
        answers: asyncio.Queue[tuple[Any, Exception | None]] = asyncio.Queue()

        def read() -> None:
            answer: tuple[Any, Exception | None]
            try:
                answer = next(self._items, _END), None
            except Exception as error:
                answer = None, error
            self._loop_thread.post(lambda: answers.put_nowait(answer))

        self._jobs.put(read)
        item, error = await answers.get()
        if error is not None:
            raise error
        if item is _END:
            raise StopAsyncIteration
        return item


@atexit.register
def _close_all() -> None:
    loop_threads = list(_open)
    for loop_thread in loop_threads:
        loop_thread.stop()
    for loop_thread in loop_threads:
        with contextlib.suppress(RuntimeError):  # no thread can start now; the stages end with us
            loop_thread.close()
