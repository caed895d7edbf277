"""The barrier that keeps the processes of one stage replica launching the same programs.

A sharded program waits inside XLA for every process, and nothing can interrupt that. So the shards
meet before each launch, and one that will not come says so instead. They are only ever replaced
together, so their signals outlive a restart elsewhere.
"""

from __future__ import annotations

from pipeactor.core.failure import Failure
from pipeactor.core.trees import Flat
from pipeactor.protocol.messages import BarrierSignal
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.mailbox import AbandonedError, AbortedError, Key, Mailbox


class ShardBarrier:
    """A barrier among the shards of a stage, which they pass before each program.

    Shards take the same jobs in the same order, so a count names a job on all of them.
    """

    _comm: Communicator

    def __init__(self) -> None:
        self.siblings: list[int] = []
        self.mailbox = Mailbox()
        self._job = (0, 0)
        self._early: dict[int, Message] = {}
        self._left: BarrierSignal | None = None
        """Why there are no more meetings in this job."""

    def on_signal(self, message: Message) -> None:
        self.mailbox.put(Key(message.source, 0, None), message)

    def begin_generation(self, comm: Communicator) -> None:
        """The signal frees a sibling that waits in a job which this shard has skipped."""
        self._comm, self._job = comm, (comm.generation, 0)
        self.siblings = [r for r in comm.topology.peers(comm.rank, "shards") if r != comm.rank]
        self._signal(BarrierSignal(self._job))

    def begin_job(self) -> None:
        self._job, self._left = (self._job[0], self._job[1] + 1), None

    def wait(self, payload: Payload | None = None) -> Payload | None:
        """Meet the siblings, or raise why one has left. Gives the first sibling's payload."""
        if not self.siblings:
            return None
        if self._left is None:
            self._signal(BarrierSignal(self._job), payload)
            messages = [self._next(sibling) for sibling in self.siblings]
            self._left = next((each.record for each in messages if each.record.leaves), None)
            if self._left is None:
                return messages[0].payload
        raise Failure(*self._left.failure).error() if self._left.failure else AbortedError()

    def arrive(self) -> None:
        """Meet before a call from another stage, which reaches each shard by its own way.

        Were one to report a failure sooner, the caller's next request could overtake the call.
        """
        self.wait()

    def finish(self) -> None:
        """`wait`, unless the job has already dealt with a shard's leaving."""
        if self._left is None:
            self.wait()

    def leave(self, failure: Failure | None) -> None:
        """Launch nothing more in this job. It does not wait."""
        if self._left is None:
            self._left = BarrierSignal(self._job, True, failure)
            self._signal(self._left)

    def unify(self, flat: Flat) -> Flat:
        """The first shard's tree, since plain Python need not give the same result twice."""
        if not self.siblings:
            return flat
        if self._comm.rank < self.siblings[0]:
            self.wait(payloads.pack(flat))
            return flat
        payload = self.wait()
        assert payload is not None
        return self._comm.unpack(payload)

    def _signal(self, signal: BarrierSignal, payload: Payload | None = None) -> None:
        for sibling in self.siblings:
            self._comm.channel.send(sibling, signal, payload)

    def _next(self, sibling: int) -> Message:
        while True:
            message = self._early.pop(sibling, None) or self.mailbox.take(
                Key(sibling, 0, None), self._comm.channel.waiter(sibling)
            )
            if message.record.job == self._job:
                return message
            if message.record.job > self._job:
                self._early[sibling] = message
                raise AbandonedError
