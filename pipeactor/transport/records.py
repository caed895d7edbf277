"""The records that the transport itself exchanges between ranks."""

from typing import Any, NamedTuple


class Data(NamedTuple):
    """A tree for the receiver's mailbox. `serial` counts what its sender has sent to this rank."""

    scope: int
    tag: Any
    serial: int = 0


class Bundle(NamedTuple):
    """Several small messages that travel as one."""

    headers: list[bytes]


class Invite(NamedTuple):
    """The address of the sender's direct inbox."""

    address: str


class Ack(NamedTuple):
    """The bulk of a message has been pulled, so its sender can let go."""

    uuid: int


class Stalled(NamedTuple):
    """A pull from this server is slow, so the receiver wants a `Canary`."""

    server: int


class Canary(NamedTuple):
    """The offer of one byte. Pulling it shows whether the connection is broken."""

    offer: Any


class Broken(NamedTuple):
    """A send of this server has failed, so nothing more can be pulled from it."""

    server: int


class Resend(NamedTuple):
    """The bulk of a message could not be pulled."""

    uuid: int


class Resent(NamedTuple):
    """The answer to `Resend`, whose payload has the arrays."""

    uuid: int


class Credit(NamedTuple):
    """The receiver has taken this many bytes, so its sender may send more."""

    amount: int


class Probe(NamedTuple):
    """Follows who waits for whom. If it returns to `origin`, waiting for credit is a deadlock."""

    origin: int
    blocked_on: int
    serial: int


RECORDS = (Bundle, Data, Invite, Ack, Stalled, Canary, Broken, Resend, Resent, Credit, Probe)
