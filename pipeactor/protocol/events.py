"""The events that go into the controller, and the commands that come out."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeactor.core.topology import Topology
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
    """The caller wants these messages sent, and their answers collected."""

    id: int
    mode: Mode
    messages: Sequence[Outgoing]
    by_recovery: bool = False


class Cancelled(NamedTuple):
    """Nobody waits for the request any more."""

    id: int


class RankLost(NamedTuple):
    """A rank cannot be reached, or its process has ended."""

    rank: int
    reason: str


class Diagnosed(NamedTuple):
    """The answer to `Diagnose`."""

    error: StageLost


class Ready(NamedTuple):
    """The start or a recovery is complete. The start allows `restarts` and `min_stages`."""

    restarts: int = 0
    min_stages: int | None = None


class Resize(NamedTuple):
    """The user asks for another number of stages. There is a snapshot of the present state."""

    stages: int


class GiveUp(NamedTuple):
    """It cannot go on as it is. `gone` has the ranks that could not be started, if that is why."""

    error: PipelineError
    gone: Sequence[int] = ()


class Close(NamedTuple):
    """The user closes the pipeline."""

    pass


# Commands. An `Outgoing` message is one, too.


class Finish(NamedTuple):
    """A request is over. `replies` holds the payloads by rank."""

    id: int
    replies: dict[int, Any]
    error: BaseException | None = None
    committed: bool = False


class Admit(NamedTuple):
    """Let a process join as a rank."""

    hello: Hello


class Refuse(NamedTuple):
    """Turn a process away, for good or to `rejoin` under that number."""

    hello: Hello
    reason: str
    rejoin: int | None = None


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


class Reshape(NamedTuple):
    """Start all ranks afresh in another grid, and then go on as after `Recover`.

    Attributes:
        members: The ranks of the old grid that had joined.
        moves: For each old rank whose place is kept, its new number.
        gone: The old ranks whose places are lost.
    """

    topology: Topology
    members: list[int]
    moves: dict[int, int]
    gone: list[int]
    error: PipelineError
    requested: bool


Command = Outgoing | Finish | Admit | Refuse | Diagnose | Recover | Reshape
