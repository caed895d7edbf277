"""Runs the scheduler's steps on a pipeline, and hands each text its logits."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import deque
from typing import Any, Protocol

import numpy as np

from pipeactor.api.pipeline import Pipeline
from pipeactor.core import checks
from pipeactor.errors import PipelineClosed, PipelineError, StageError, StageLost
from pipeactor.inference.sequence import Sequence
from pipeactor.plan.strategy import NoPlanFits
from pipeactor.serving.engine.paged_model import PagedModel
from pipeactor.serving.engine.scheduler import DECODE_SIZES, Generation, Scheduler, TokenBatch
from pipeactor.serving.engine.sizing import CacheSize
from pipeactor.serving.language_model import LanguageModel

logger = logging.getLogger("pipeactor")


class Owner(Protocol):
    """Whoever writes a sequence."""

    def take(self, logits: np.ndarray) -> bool:
        """Use the logits at the sequence's `wanted` position, and say whether it goes on."""

    def fail(self, error: Exception) -> None: ...


class _ServingPipeline(Pipeline):
    _compiles_example = False  # its cache has one page, so no step would use the program

    async def until_unready(self) -> None:
        with contextlib.suppress(PipelineError):
            await self._deployment.driver.wait_until(lambda: not self.is_ready)


class Engine:
    """A model on its stages. The whole KV cache is the state of one sequence of the pipeline.

    The constructor traces the model, which takes a while. Further options are the `Pipeline`'s.

    Attributes:
        error: What has ended it for good.
    """

    scheduler: Scheduler
    context: int

    def __init__(
        self,
        model: LanguageModel,
        *,
        context: int | None = None,
        page_size: int = 16,
        max_sequences: int = 32,
        cache_memory: int | str | None = None,
        memory: Any = None,
        restarts: int = 100,
        **options: Any,
    ) -> None:
        if options.get("replicas", 1) != 1:
            raise ValueError("a server has one replica; start several behind a load balancer")
        self.max_sequences = checks.integer("max_sequences", max_sequences)
        page_size = min(checks.integer("page_size", page_size), context or model.max_length)
        self._paged = paged = PagedModel(model, max(page_size, 1))
        self._size = size = CacheSize(paged, model.max_length, context, cache_memory, max_sequences)
        self._memory, self.vocabulary = memory, paged.vocabulary
        example = paged.padding(DECODE_SIZES[-1], False, size.context())
        options |= {"memory": size.for_weights(memory), "restarts": restarts, "max_batch": 1}
        try:
            self.pipe = _ServingPipeline(paged.model, example=example, **options)
        except NoPlanFits as error:
            if memory is None:
                raise
            share = f"{size.weights_share:.0%} of the memory that was given"
            raise ValueError(
                f"{error}. Those sizes are the {share}; the rest is the cache's"
            ) from error
        self.error: Exception | None = None
        self.recoveries = 0
        self._owners: dict[Generation, Owner] = {}
        self._has_cache, self._changed = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_ready(self) -> bool:
        return self.error is None and self._has_cache.is_set() and self.pipe.is_ready

    async def start(self) -> None:
        """Start the stages, and compile every shape of step, so that no request waits for that."""
        await self.pipe.start()
        plan = self.pipe.plan
        assert plan is not None
        pages, stages = self._size.pages(plan, self._memory), len(plan.stages)
        self.context, self._stages = self._size.context(pages), stages
        self.scheduler = Scheduler(pages, self._paged.page_size, self.max_sequences, stages)
        self._task = asyncio.create_task(self._run())
        await self._has_cache.wait()
        if self.error is not None:
            raise self.error

    async def aclose(self) -> None:
        self._end(PipelineClosed("the server is closed"))
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self.pipe.aclose()

    def add(self, sequence: Generation, owner: Owner) -> None:
        if self.error is not None:
            owner.fail(self.error)
            return
        self._owners[sequence] = owner
        self.scheduler.add(sequence)
        self._changed.set()

    def remove(self, sequence: Generation) -> None:
        """Free its pages. Removing it twice is harmless."""
        if self._owners.pop(sequence, None) is not None:
            self.scheduler.remove(sequence)
            self._changed.set()

    def _fail(self, sequence: Generation, error: Exception) -> None:
        if (owner := self._owners.get(sequence)) is not None:
            self.remove(sequence)
            owner.fail(error)

    def _end(self, error: Exception) -> None:
        self.error = self.error or error
        for sequence in list(self._owners):
            self._fail(sequence, self.error)
        self._has_cache.set()

    async def _run(self) -> None:
        try:
            while True:
                with contextlib.suppress(StageLost):
                    async with self.pipe.sequence() as cache:
                        await self._prepare(cache)
                        await self._run_steps(cache)
                self._has_cache.clear()
                self.scheduler.forget_cache()
                # This waits for a replacement or raises, and until the old cache has been freed.
                while any(rank.sequences for rank in await self.pipe.stats()):
                    await asyncio.sleep(0.01)
                self.recoveries += 1
        except Exception as error:
            logger.error("the model cannot be served: %s", error)
            self._end(error)

    async def _prepare(self, cache: Sequence) -> None:
        await cache(self._paged.allocation(self.scheduler.pool.size))
        calls = map(cache, self._paged.every_shape(self.context))
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        self._has_cache.set()

    async def _run_steps(self, cache: Sequence) -> None:
        """It returns, or raises `StageLost`, when the cache can no longer be trusted."""
        flying: deque[tuple[TokenBatch, asyncio.Task[Any]]] = deque()
        loss = asyncio.create_task(self.pipe.until_unready())  # it may come while all is idle
        loss.add_done_callback(lambda _: self._changed.set())
        try:
            while self.pipe.is_ready and not loss.done():
                while len(flying) < self._stages and (step := self.scheduler.schedule()):
                    call = asyncio.create_task(cache(self._paged.input_of(step, self.context)))
                    call.add_done_callback(lambda _: self._changed.set())
                    flying.append((step, call))
                if flying and flying[0][1].done():
                    step, call = flying.popleft()
                    self._deliver(step, call.result())
                    continue
                self._changed.clear()
                await self._changed.wait()
        except StageError as error:
            logger.error("a step failed: %s", error)
            for sequence, _ in step.tokens if step else ():
                self._fail(sequence, error)
        finally:
            for task in (tasks := [loss, *(call for _, call in flying)]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _deliver(self, step: TokenBatch, logits: Any) -> None:
        for row, (sequence, position) in enumerate([] if step.is_prefill else step.tokens):
            # After a preemption, a position may run again.
            if position != sequence.wanted or (owner := self._owners.get(sequence)) is None:
                continue
            try:
                if not np.isfinite(logits[row].max()):
                    raise FloatingPointError(f"the logits at position {position} are not finite")
                goes_on = owner.take(logits[row])
            except Exception as error:  # it is this text's alone
                self._fail(sequence, error)
                continue
            sequence.wanted += 1
            if not goes_on:
                self.remove(sequence)
