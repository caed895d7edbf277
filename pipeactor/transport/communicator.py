"""Sends and receives tagged pytrees between ranks, until the next restart or resize."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from pipeactor.core import trees
from pipeactor.core.failure import Failure
from pipeactor.core.topology import Topology
from pipeactor.transport.channel import Channel
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.collective_memory import TeamSegments
from pipeactor.transport.mailbox import Key, Mailbox
from pipeactor.transport.pulls import bulk
from pipeactor.transport.records import Data


class Communicator:
    """One rank's sends and receives. A restart makes a new one, with an empty mailbox.

    Every message has a scope, which is the id of the request that it serves, so that what an
    aborted request left behind is never taken for a later one's.
    """

    def __init__(self, channel: Channel, topology: Topology, device: Any = None) -> None:
        self.channel, self.topology, self.device = channel, topology, device
        self.rank, self.generation = channel.rank, channel.generation
        self.mailbox = Mailbox()
        self.sent: Counter[int] = Counter()
        self.segments: defaultdict[str, TeamSegments] = defaultdict(TeamSegments)
        """By the name of their team."""
        self.unagreed: Failure | None = None
        """What this rank raised inside `agree()`, while the others have yet to hear of it."""

    @property
    def is_current(self) -> bool:
        """False once a restart has begun another generation."""
        return self.generation == self.channel.generation

    def abandon(self) -> None:
        """From any thread: the generation is over."""
        self.mailbox.abandon()
        self.segments.clear()

    def tell(
        self, to: int, record: Any, payload: Payload | None = None, *, more: bool = False
    ) -> None:
        self.channel.send(to, record, payload, self.generation, more=more)

    def pack(self, flat: trees.Flat, *, borrow: bool = False, whole: bool = False) -> Payload:
        """Unless `whole`, it takes this rank's parts of what lies on the stage's mesh.

        The stage's other shards must then send theirs, each to the shard of its own number.
        """
        device, mesh = self.device if bulk.is_available() else None, self.channel.mesh
        return payloads.pack(flat, device, borrow=borrow, mesh=None if whole else mesh)

    def unpack(self, payload: Payload, *, for_jit: bool = False) -> trees.Flat:
        """All shards of a stage must unpack their parts of a tree in the same order."""
        return payloads.unpack(payload, self.device, for_jit=for_jit, mesh=self.channel.mesh)

    def send(self, to: int, scope: int, tag: Any, payload: Payload, *, alone: bool = False) -> None:
        """`alone` promises that no other message to that rank with this tag is under way."""
        if to == self.rank:
            self.mailbox.put(Key(to, scope, tag), payload)
        else:
            record = Data(scope, tag, self.sent[to])
            self.channel.send(to, record, payload, self.generation, unordered=alone)
        self.sent[to] += 1

    def deliver(self, message: Message) -> None:
        """From any thread. A mailbox has one generation, so a restart cannot race this check."""
        if message.generation == self.generation:
            source, _, record, payload, _ = message
            self.mailbox.put(Key(source, record.scope, record.tag), payload)

    def take(self, source: int, scope: int, tag: Any) -> Any:
        """Block the compute thread until the message is there."""
        return self.mailbox.take(Key(source, scope, tag), self.channel.waiter(source))
