"""Keeps the processes of one stage replica launching the same programs.

A sharded program waits inside XLA for every process. So before each launch the shards exchange a
beat, and one that has failed says so in its place. Shards are only ever replaced together, so beats
outlive a restart elsewhere: a shard that is behind learns of the new generation from the next beat.
"""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Iterator

from pipeactor.core.failure import Failure
from pipeactor.core.trees import Flat
from pipeactor.protocol.messages import Beat, Flush, Reserve, Setup, Spawn
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.mailbox import AbandonedError

# These wait for siblings in ways of their own, so a failure must go straight to the caller. A
# `Flush` launches nothing, and may reach the shards in different places among other requests.
_SOLITARY = (Reserve, Setup, Spawn, Flush)


class ShardBarrier:
    def __init__(self) -> None:
        self.siblings: list[int] = []
        self._comm: Communicator
        self._beats: dict[int, queue.SimpleQueue[Message]] = {}
        self._early: dict[int, Message] = {}
        self._agreed: Failure | None = None

    def on_beat(self, message: Message) -> None:
        self._beats.setdefault(message.source, queue.SimpleQueue()).put(message)

    def begin_generation(self, comm: Communicator) -> None:
        self._comm = comm
        self.siblings = [r for r in comm.topology.peers(comm.rank, "shards") if r != comm.rank]
        self.beat()

    def beat(
        self, failure: Failure | None = None, payload: Payload | None = None
    ) -> Payload | None:
        """Raises the first shard's failure, if any. Else gives the first sibling's payload."""
        if not self.siblings:
            return None
        for sibling in self.siblings:
            self._comm.channel.send(sibling, Beat(self._comm.generation, failure), payload)
        beats = [self._next_beat(sibling) for sibling in self.siblings]
        failures = [Failure(*beat.record.failure) for beat in beats if beat.record.failure]
        if failures := failures + ([failure] if failure else []):
            self._agreed = min(failures, key=lambda failure: failure.rank)
            raise self._agreed.error()
        return beats[0].payload

    def _next_beat(self, sibling: int) -> Message:
        while True:
            beats = self._beats.setdefault(sibling, queue.SimpleQueue())
            message = self._early.pop(sibling, None) or beats.get()
            if message.record.generation == self._comm.generation:
                return message
            if message.record.generation > self._comm.generation:
                self._early[sibling] = message
                raise AbandonedError

    def around(self, request: object) -> contextlib.AbstractContextManager[None]:
        """`together`, for the requests that shards take together."""
        return contextlib.nullcontext() if type(request) in _SOLITARY else self.together()

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block that ends the same way on every shard."""
        return self._together() if self.siblings else contextlib.nullcontext()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        try:
            try:
                yield
            except BaseException as error:
                if self._agreed is not None:
                    raise self._agreed.error()  # noqa: B904 - it brings its own cause
                self.beat(Failure.of(error, self._comm.rank, self._comm.topology))
            else:
                self.beat()
        finally:
            self._agreed = None

    def unify(self, flat: Flat) -> Flat:
        """The first shard's tree, since plain Python need not give the same result twice."""
        if not self.siblings:
            return flat
        if self._comm.rank < self.siblings[0]:
            self.beat(payload=payloads.pack(flat))
            return flat
        payload = self.beat()
        assert payload is not None
        return self._comm.unpack(payload)
