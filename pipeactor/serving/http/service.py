"""Answers requests from a running engine, and refuses those for which the queue has no room."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from pipeactor.errors import PipelineError
from pipeactor.serving.choice import ChoiceWriter, Delta
from pipeactor.serving.engine.engine import Engine
from pipeactor.serving.http.jobs import JobMaker
from pipeactor.serving.http.metrics import Metrics
from pipeactor.serving.http.replies import Reply
from pipeactor.serving.http.requests import ApiError, Json, Options

logger = logging.getLogger("pipeactor")


class Service:
    """The queue counts a request's choices, from when its body is parsed until it is answered."""

    def __init__(self, engine: Engine, jobs: JobMaker, metrics: Metrics, max_waiting: int) -> None:
        self.engine, self._jobs, self._metrics = engine, jobs, metrics
        self._room = self._capacity = engine.max_sequences + max_waiting

    @contextlib.asynccontextmanager
    async def answering(
        self, request: Options
    ) -> AsyncIterator[tuple[Reply, AsyncIterator[Delta]]]:
        """Leaving the block stops the choices that have not ended, and frees their pages."""
        arrived, count = time.perf_counter(), request.choices
        if self.engine.error is not None:
            raise as_api_error(self.engine.error)
        if count > self._capacity:
            raise ApiError(f"that makes {count} choices, and {self._capacity} is the most", "n")
        if count > self._room:
            raise ApiError("too many requests are waiting", code="rate_limit_exceeded", status=429)
        self._room -= count
        choices: list[ChoiceWriter] = []
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        def send(delta: Delta | Exception) -> None:
            # A turn later, so that the engine's next step leaves before the text is written.
            asyncio.get_running_loop().call_soon(queue.put_nowait, delta)

        def usage() -> Json:
            read, written = sum(len(p.tokens) for p in prompts), sum(c.written for c in choices)
            cached = sum(choice.sequence.reused or 0 for choice in choices[:: request.n])
            return {
                "prompt_tokens": read,
                "completion_tokens": written,
                "total_tokens": read + written,
                "prompt_tokens_details": {"cached_tokens": cached},
            }

        try:
            job, prompts = await asyncio.to_thread(self._jobs.make, request)
            self._metrics.prompt_tokens.inc(usage()["prompt_tokens"])
            for index in range(count):
                (tokens, most, echoed), sample = prompts[index // request.n], index % request.n
                choices.append(ChoiceWriter(job, tokens, most, index, sample, send))
                if choices[-1].begin(echoed):
                    self.engine.add(choices[-1].sequence, choices[-1])
            reply = Reply(request, self._jobs.vocabulary.bytes_of, usage)
            yield reply, self._deltas(queue, count, arrived)
        finally:
            self._room += count
            for choice in choices:
                self.engine.remove(choice.sequence)
                self._metrics.generated_tokens.inc(choice.written)

    async def _deltas(
        self, queue: asyncio.Queue[Delta | Exception], unfinished: int, arrived: float
    ) -> AsyncIterator[Delta]:
        delta = await queue.get()
        self._metrics.first_token.observe(time.perf_counter() - arrived)
        while not isinstance(delta, Exception):
            yield delta
            if not (unfinished := unfinished - (delta.finish_reason is not None)):
                return
            delta = await queue.get()
        if not isinstance(delta, PipelineError):
            logger.error("a reply failed: %r", delta)
        raise as_api_error(delta) from delta


def as_api_error(error: Exception) -> ApiError:
    """The first line says who failed and why. The rest may quote a stage's log."""
    status = 503 if isinstance(error, PipelineError) else 500
    return ApiError(str(error).partition("\n")[0], code=type(error).__name__, status=status)
