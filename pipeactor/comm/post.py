"""Tagged trees between ranks, for the length of one epoch."""

from __future__ import annotations

from collections import Counter
from typing import Any

from pipeactor import trees
from pipeactor.comm import parcel as parcels
from pipeactor.comm.channel import Channel
from pipeactor.comm.mailbox import Mailbox
from pipeactor.comm.messages import Data, Invite
from pipeactor.comm.parcel import Parcel
from pipeactor.failure import Failure
from pipeactor.topology import Topology


class Post:
    def __init__(self, channel: Channel, topology: Topology) -> None:
        self.channel, self.topology = channel, topology
        self.rank, self.epoch = channel.rank, channel.epoch
        self.mailbox = Mailbox()
        self.sent: Counter[int] = Counter()
        self._invited = {self.rank}
        self.unagreed: Failure | None = None
        """What this rank raised inside `agree()`, while the others have yet to hear of it."""

    def tell(self, to: int, record: Any, parcel: Parcel | None = None) -> None:
        self.channel.send(to, record, parcel, self.epoch)

    def pack(self, flat: trees.Flat, *, borrow: bool = False) -> Parcel:
        return parcels.pack(flat, self.channel.device, borrow=borrow)

    def unpack(self, parcel: Parcel, *, for_jit: bool = False) -> trees.Flat:
        return parcels.unpack(parcel, self.channel.device, for_jit=for_jit)

    def send(self, to: int, tag: Any, parcel: Parcel, *, alone: bool = False) -> None:
        """`alone` promises that no other message to that rank with this tag is under way."""
        if to == self.rank:
            self.mailbox.put(to, tag, parcel)
        else:
            self.channel.send(to, Data(tag, self.sent[to]), parcel, self.epoch, unordered=alone)
        self.sent[to] += 1

    def take(self, source: int, tag: Any) -> Parcel:
        """Block the compute thread, which reads tiny messages from its lane without the loop."""
        lane = self.channel.lane or self.channel.open_lane()
        if source not in self._invited:
            self._invited.add(source)
            self.tell(source, Invite(lane.address))
        return self.mailbox.take(source, tag, lane)
