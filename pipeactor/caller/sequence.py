"""Calls that share a private copy of the layers' state."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from pipeactor.caller.requests import fresh
from pipeactor.errors import PipelineClosed, PipelineError, StageLost

if TYPE_CHECKING:
    from pipeactor.caller.inference import Inference


class Sequence:
    """What `Pipeline.sequence()` gives.

    >>> async with pipe.sequence() as seq:
    ...     for token in tokens:
    ...         logits = await seq(token)
    """

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._open = False
        self._broken: BaseException | None = None
        self._previous: asyncio.Event | None = None
        self._losses: int | None = None

    async def __aenter__(self) -> Sequence:
        if hasattr(self, "_id"):
            raise PipelineError("a sequence can be entered only once")
        self._id, self._replica = self._inference.open_sequence()
        self._open = True
        return self

    async def __aexit__(self, kind: type | None, *_: object) -> None:
        self._open = False
        release = self._inference.release_sequence(self._id, self._replica, self._previous)
        # After a failure a stage may be stuck, and the caller has waited long enough.
        if release is not None and kind is None and self._broken is None:
            await asyncio.wait([release], timeout=self._inference.timeout)

    async def __call__(self, x: Any, *, key: Any = None) -> Any:
        if not self._open:
            raise PipelineClosed("a sequence can be used only inside its `async with` block")
        self._check_unbroken()
        previous, over = self._previous, asyncio.Event()
        self._previous = over
        try:
            try:
                y = await self._inference.call(
                    x, key, (self._id, self._replica), self._before_sending
                )
            except Exception:
                await self._after(previous)
                raise
            await self._after(previous)
        except BaseException as error:
            self._broken = self._broken or error
            raise
        finally:
            over.set()
        return y

    async def _after(self, previous: asyncio.Event | None) -> None:
        """An earlier call's failure may be heard of later than this call's result."""
        if previous is not None:
            await previous.wait()
        self._check_unbroken()

    def _before_sending(self) -> None:
        self._check_unbroken()
        recovery = self._inference.recovery
        losses = recovery.state_losses[self._replica]
        if self._losses is None:
            self._losses = losses
        elif losses != self._losses and recovery.last_loss is not None:
            raise fresh(recovery.last_loss)

    def _check_unbroken(self) -> None:
        if isinstance(self._broken, (StageLost, PipelineClosed)):
            raise fresh(self._broken)
        if self._broken is not None:
            raise PipelineError(
                f"an earlier call in this sequence ended with {type(self._broken).__name__}, so "
                "some stages' state has advanced and some has not; start a new sequence"
            ) from self._broken
