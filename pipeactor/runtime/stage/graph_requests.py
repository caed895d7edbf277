"""A rank's requests to the caller for the graphs of a `Model`'s chunks."""

from __future__ import annotations

import queue
import secrets

from pipeactor.core.failure import PickledError
from pipeactor.core.topology import CALLER
from pipeactor.protocol import messages as m
from pipeactor.transport.channel import Channel
from pipeactor.transport.codec.payload import pack_tree, unpack_tree
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.mailbox import AbandonedError


class GraphRequests:
    """Asks, and waits for the answer.

    No abort or restart ends the wait: the trace that needs the graph might take that for a fault
    of the model's, and remember it.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self._stopped = channel, False
        self._waiting: dict[int, queue.SimpleQueue[Message | None]] = {}

    def ask(self, request: bytes) -> bytes:
        """Raises what tracing the model has raised in the caller."""
        id = secrets.randbits(62)  # an answer may be meant for an earlier holder of this rank
        answers = self._waiting[id] = queue.SimpleQueue()
        self._channel.send(CALLER, m.NeedGraph(id), pack_tree(request))
        message = None if self._stopped else answers.get()
        del self._waiting[id]
        if message is None or message.payload is None:
            raise AbandonedError
        if isinstance(answer := unpack_tree(message.payload), bytes):
            return answer
        raise PickledError(*answer).error()

    def on_answer(self, message: Message) -> None:
        if (answers := self._waiting.get(message.record.id)) is not None:
            answers.put(message)

    def stop(self) -> None:
        self._stopped = True
        for answers in list(self._waiting.values()):
            answers.put(None)
