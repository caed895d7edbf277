"""The records that the transport itself exchanges between ranks."""

from typing import Any, NamedTuple


class Data(NamedTuple):
    """A tree for the receiver's mailbox. `serial` counts what its sender has sent to this rank."""

    scope: int
    tag: Any
    serial: int = 0


class Invite(NamedTuple):
    """The address of the sender's direct inbox."""

    address: str


class Ack(NamedTuple):
    """The bulk of a message has been pulled, so its sender can let go."""

    uuid: int


class Credit(NamedTuple):
    """The receiver has taken this many bytes, so its sender may send more."""

    amount: int


class Probe(NamedTuple):
    """Follows who waits for whom. If it returns to `origin`, waiting for credit is a deadlock."""

    origin: int
    blocked_on: int
    serial: int


RECORDS = (Data, Invite, Ack, Credit, Probe)
