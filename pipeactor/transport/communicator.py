"""Tagged trees between ranks, for the length of one generation."""

from __future__ import annotations

from collections import Counter
from typing import Any

from pipeactor.core import trees
from pipeactor.core.failure import Failure
from pipeactor.core.topology import Topology
from pipeactor.protocol.messages import Data, Invite
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.mailbox import Mailbox
from pipeactor.transport.sockets.channel import Channel


class Communicator:
    def __init__(self, channel: Channel, topology: Topology) -> None:
        self.channel, self.topology = channel, topology
        self.rank, self.generation = channel.rank, channel.generation
        self.mailbox = Mailbox()
        self.sent: Counter[int] = Counter()
        self._invited = {self.rank}
        self.unagreed: Failure | None = None
        """What this rank raised inside `agree()`, while the others have yet to hear of it."""

    def tell(self, to: int, record: Any, payload: Payload | None = None) -> None:
        self.channel.send(to, record, payload, self.generation)

    def pack(self, flat: trees.Flat, *, borrow: bool = False) -> Payload:
        return payloads.pack(flat, self.channel.device, borrow=borrow)

    def unpack(self, payload: Payload, *, for_jit: bool = False) -> trees.Flat:
        return payloads.unpack(payload, self.channel.device, for_jit=for_jit)

    def send(self, to: int, tag: Any, payload: Payload, *, alone: bool = False) -> None:
        """`alone` promises that no other message to that rank with this tag is under way."""
        if to == self.rank:
            self.mailbox.put(to, tag, payload)
        else:
            self.channel.send(
                to, Data(tag, self.sent[to]), payload, self.generation, unordered=alone
            )
        self.sent[to] += 1

    def take(self, source: int, tag: Any) -> Payload:
        """Block the compute thread, which reads tiny messages from its direct inbox without the loop."""
        direct_inbox = self.channel.direct_inbox or self.channel.open_direct_inbox()
        if source not in self._invited:
            self._invited.add(source)
            self.tell(source, Invite(direct_inbox.address))
        return self.mailbox.take(source, tag, direct_inbox)
