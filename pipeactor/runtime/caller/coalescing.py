"""Sends the calls that follow a finished batch together, so that they are batched again."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from pipeactor.protocol import messages as m
from pipeactor.protocol.events import Outgoing
from pipeactor.transport.codec.wire import Message

_MOST_TURNS = 8  # of the loop, for the tasks that a batch's results wake to make their next calls


class CallCoalescer:
    """Hands on a batch's answers in one go, and marks the calls that they lead to as one burst.

    A stage starts at once on whatever it has. Without this it would run the first of a batch's next
    calls alone, and the others would wait for that. No clock is involved.
    """

    def __init__(self, send: Callable[[Outgoing], None]) -> None:
        self._send, self._loop = send, asyncio.get_running_loop()
        self._answers: dict[int, list[Message]] = {}
        self._gathering, self._expected = False, 0
        self._held: dict[int, Outgoing] = {}
        """By rank, the latest call. It is not yet known whether another follows it."""

    def received(self, message: Message) -> list[Message]:
        """The messages to handle now."""
        if type(message.record) is not m.Done or not (message.record.more or self._answers):
            return [message]
        self._answers.setdefault(message.source, []).append(message)
        return [] if message.record.more else self._answers.pop(message.source)

    def expect(self, calls: int) -> None:
        """Call it when the answers have been handled, so that their tasks run first."""
        if not self._gathering:
            self._gathering, self._expected = True, 0
            self._loop.call_soon(self._wait, _MOST_TURNS)
        self._expected += calls

    def send(self, outgoing: Outgoing) -> None:
        if self._gathering and type(outgoing.record) is m.Infer:
            if (earlier := self._held.get(outgoing.to)) is not None:
                self._send(earlier._replace(record=earlier.record._replace(more=True)))
            self._held[outgoing.to] = outgoing
            self._expected -= 1
            return
        if outgoing.to in self._held:
            self._send(self._held.pop(outgoing.to))
        self._send(outgoing)

    def flush(self) -> None:
        held, self._held = self._held, {}
        for outgoing in held.values():
            self._send(outgoing)

    def _wait(self, turns: int) -> None:
        if turns and self._expected > 0:
            self._loop.call_soon(self._wait, turns - 1)
        else:
            self._gathering = False
            self.flush()
