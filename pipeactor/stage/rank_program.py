"""Runs the function given to `spawn`, on an event loop of its own in the compute thread."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from pipeactor.comm.credits import Credits
from pipeactor.comm.group import Group
from pipeactor.comm.messages import CALLER, Credit, Stuck
from pipeactor.comm.team import Team
from pipeactor.comm.wire import Message
from pipeactor.compute.placement import Placement
from pipeactor.stage.session import Session

_STUCK_CHECK_SECONDS = 0.25


class _Loop(asyncio.SelectorEventLoop):
    """Knows whether a timer could still wake the program."""

    def __init__(self) -> None:
        super().__init__()
        self.timers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def call_at(self, when: float, callback: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        timer = super().call_at(when, callback, *args, **options)
        self.timers[id(timer)] = timer
        return timer

    def has_timers(self) -> bool:
        return any(not t.cancelled() and t.when() > self.time() - 1 for t in self.timers.values())


class RankProgram:
    """The program may block its own loop as it likes: the actor's loop keeps moving messages."""

    def __init__(self, session: Session) -> None:
        self._post = session.post
        self._credits = Credits(session.post)
        self._loop: _Loop | None = None
        self._task: asyncio.Task[Any] | None = None
        self._reported: Stuck | None = None

    def run(self, main: Callable[[Group], Any], placement: Placement) -> Any:
        team = Team(self._post, range(self._post.topology.size), "", self._credits)
        self._loop = loop = _Loop()
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(self._main(main, Group(team, placement.mesh)))

    async def _main(self, main: Callable[[Group], Any], group: Group) -> Any:
        self._task = asyncio.current_task()
        self._check_stuck(None)
        result = main(group)
        return await result if inspect.isawaitable(result) else result

    def on_flow_control(self, message: Message) -> None:
        if isinstance(message.record, Credit):
            self._call(self._credits.on_credit, message.source, message.record)
        else:
            self._call(self._credits.on_probe, message.record)

    def cancel(self) -> None:
        if self._task is not None:
            self._call(self._task.cancel)

    def _call(self, callback: Callable[..., Any], *args: Any) -> None:
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the program is over
                self._loop.call_soon_threadsafe(callback, *args)

    def _check_stuck(self, earlier: Stuck | None) -> None:
        """Report when only a message can wake the program, so the caller can spot a deadlock."""
        loop, post = self._loop, self._post
        assert loop is not None
        ranks = range(post.topology.size)
        counts = [post.sent[r] for r in ranks], [post.mailbox.received[r] for r in ranks]
        awaited, stuck = post.mailbox.awaited(), None
        if len(awaited) == len(asyncio.all_tasks(loop)) == 1 and not loop.has_timers():
            source, (_, tag) = awaited[0]
            what = f"recv(tag={tag!r})" if isinstance(tag, (int, str)) else "a collective"
            if post.unagreed is not None:
                what = f"agree(), having raised {post.unagreed.summary}"
            stuck = Stuck(source, what, *counts)
        if stuck is not None and stuck == earlier and stuck != self._reported:
            self._reported = stuck
            post.tell(CALLER, stuck)
        del loop.timers[id(loop.call_later(_STUCK_CHECK_SECONDS, self._check_stuck, stuck))]
