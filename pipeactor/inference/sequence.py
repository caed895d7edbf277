"""`Sequence`, a run of calls with its own copy of the layers' state, such as a KV cache."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any

from pipeactor.errors import PipelineClosed, PipelineError, StageLost
from pipeactor.protocol.controller import copy_of

if TYPE_CHECKING:
    from pipeactor.inference.caller import Inference


class Sequence:
    """What `Pipeline.sequence()` gives.

    >>> async with pipe.sequence() as seq:
    ...     for token in tokens:
    ...         logits = await seq(token)
    """

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._open = False
        self._id: int | None = None
        self._replica = self._calls = 0
        self._broken: tuple[int, BaseException] | None = None
        """The earliest call that went wrong, and how."""
        self._previous: asyncio.Event | None = None
        self._sending = asyncio.Lock()
        """Each call holds it until it is sent, so that none overtakes another in the line."""
        self._losses: int | None = None

    async def __aenter__(self) -> Sequence:
        if self._id is not None:
            raise PipelineError("a sequence can be entered only once")
        self._id = -1  # entering it may wait
        self._id, self._replica = await self._inference.open_sequence()
        self._open = True
        return self

    async def __aexit__(self, kind: type | None, *_: object) -> None:
        self._open = False
        assert self._id is not None
        sending = self._sending if self._calls else None
        release = self._inference.release_sequence(self._id, self._replica, sending)
        # After a failure a stage may be stuck, and the caller has waited long enough.
        if release is not None and kind is None and self._broken is None:
            await asyncio.wait([release], timeout=self._inference.timeout)

    async def __call__(self, x: Any, *, key: Any = None) -> Any:
        if not self._open:
            raise PipelineClosed("a sequence can be used only inside its `async with` block")
        number, self._calls = self._calls, self._calls + 1
        self._check_unbroken(number)
        previous, over = self._previous, asyncio.Event()
        self._previous = over
        try:
            try:
                y = await self._send(number, x, key)
            except Exception:
                await self._after(number, previous)
                raise
            await self._after(number, previous)
        except BaseException as error:
            self._break(number, error)
            raise
        finally:
            over.set()
        return y

    async def _send(self, number: int, x: Any, key: Any) -> Any:
        def before_sending() -> None:
            self._check_unbroken(number)
            self._check_state()
            turn.close()

        assert self._id is not None
        with contextlib.ExitStack() as turn:
            await self._sending.acquire()
            turn.callback(self._sending.release)
            # Or each call in the line would begin a timeout of its own.
            self._check_unbroken(number)
            return await self._inference.call(x, key, (self._id, self._replica), before_sending)

    async def _after(self, number: int, previous: asyncio.Event | None) -> None:
        """An earlier call's failure may be heard of later than this call's result."""
        if previous is not None:
            await previous.wait()
        self._check_unbroken(number)

    def _break(self, number: int, error: BaseException) -> None:
        if self._broken is None or number < self._broken[0]:
            self._broken = number, error

    def _check_state(self) -> None:
        losses = self._inference.recovery.state_losses[self._replica]
        if self._losses is None:
            self._losses = losses
        elif losses != self._losses:
            raise self._inference.driver.controller.fresh_error()

    def _check_unbroken(self, number: int) -> None:
        if self._broken is None or number <= self._broken[0]:
            return
        error = self._broken[1]
        if isinstance(error, (StageLost, PipelineClosed)):
            raise copy_of(error)
        raise PipelineError(
            f"an earlier call in this sequence ended with {type(error).__name__}, so some "
            "stages' state has advanced and some has not; start a new sequence"
        ) from error
