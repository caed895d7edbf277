"""Runs the function given to `spawn`, on an event loop of its own in the compute thread."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from pipeactor.compute.placement import Placement
from pipeactor.core.topology import CALLER
from pipeactor.protocol.messages import Stuck
from pipeactor.runtime.stage.session import Session
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.collectives.credits import Credits
from pipeactor.transport.collectives.group import Group
from pipeactor.transport.collectives.polling import Poller
from pipeactor.transport.collectives.team import Team
from pipeactor.transport.records import Credit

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
    """A running `spawn` function.

    The program may block its own loop as it likes: the actor's loop keeps moving messages.
    """

    def __init__(self, session: Session) -> None:
        self._comm = session.comm
        self._credits = Credits(session.comm)
        self._loop: _Loop | None = None
        self._task: asyncio.Task[Any] | None = None
        self._reported: Stuck | None = None

    def run(self, main: Callable[[Group], Any], placement: Placement) -> Any:
        comm = self._comm
        team = Team(comm, range(comm.topology.size), "", 0, self._credits, Poller(comm))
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
        loop, comm = self._loop, self._comm
        assert loop is not None
        ranks = range(comm.topology.size)
        counts = [comm.sent[r] for r in ranks], [comm.mailbox.received[r] for r in ranks]
        awaited, stuck = comm.mailbox.awaited(), None
        if len(awaited) == len(asyncio.all_tasks(loop)) == 1 and not loop.has_timers():
            source, _, (_, tag) = awaited[0]
            what = f"recv(tag={tag!r})" if isinstance(tag, (int, str)) else "a collective"
            if comm.unagreed is not None:
                what = f"agree(), having raised {comm.unagreed.summary}"
            stuck = Stuck(source, what, *counts)
        if stuck is not None and stuck == earlier and stuck != self._reported:
            self._reported = stuck
            comm.tell(CALLER, stuck)
        del loop.timers[id(loop.call_later(_STUCK_CHECK_SECONDS, self._check_stuck, stuck))]
