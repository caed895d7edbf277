"""What goes into the controller, and the commands that come out."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeactor.errors import PipelineError, StageLost
from pipeactor.protocol.messages import Hello


class Mode(enum.Enum):
    """How a request ends."""

    ASK = enum.auto()
    """When all its ranks have answered, or one has failed."""
    CALL = enum.auto()
    """With one answer, from whichever rank the call reaches last."""
    POLL = enum.auto()
    """When all have answered, or it expires. After a loss it goes to the ranks that are left."""
    TRANSACTION = enum.auto()
    """When all have voted. It commits if every vote is for that, and it was not cancelled."""


class Outgoing(NamedTuple):
    """A message for a rank, or for the caller."""

    to: int
    record: Any
    payload: Any = None


# Events. A `Message` that has arrived is one, too.


class Request(NamedTuple):
    id: int
    mode: Mode
    messages: Sequence[Outgoing]
    by_recovery: bool = False


class Cancelled(NamedTuple):
    """Nobody waits for the request any more."""

    id: int


class RankLost(NamedTuple):
    rank: int
    reason: str


class Diagnosed(NamedTuple):
    """The answer to `Diagnose`."""

    error: StageLost


class Ready(NamedTuple):
    """The start or a recovery is complete. The start allows `restarts`."""

    restarts: int = 0


class GiveUp(NamedTuple):
    error: PipelineError


class Close(NamedTuple):
    pass


# Commands. An `Outgoing` message is one, too.


class Finish(NamedTuple):
    """A request is over. `replies` holds the payloads by rank."""

    id: int
    replies: dict[int, Any]
    error: BaseException | None = None
    committed: bool = False


class Admit(NamedTuple):
    hello: Hello


class Refuse(NamedTuple):
    hello: Hello
    reason: str


class Diagnose(NamedTuple):
    """Find out how the rank ended."""

    rank: int
    reason: str


class Recover(NamedTuple):
    """Replace these ranks, bring all back to the last commit, and report `Ready`."""

    ranks: list[int]
    error: StageLost
    attempt: int
    restarts: int


Command = Outgoing | Finish | Admit | Refuse | Diagnose | Recover
