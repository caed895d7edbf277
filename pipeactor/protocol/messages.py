"""Every message that crosses a socket. A message is one of these records and, maybe, a tree."""

from __future__ import annotations

from typing import Any, NamedTuple

from pipeactor.core.failure import Failure

PROTOCOL = 1
"""Raise it with any change below. `Hello` and `Shutdown` must keep their places and fields."""

CALLER = -1
"""The address of the program that started the ranks."""


# Joining and leaving.


class Hello(NamedTuple):
    rank: int
    versions: dict[str, str]
    inbox: str
    heartbeat: str
    host: str
    pid: int


class Shutdown(NamedTuple):
    """End the rank: cleanly without a reason, else as a refusal or an eviction."""

    reason: str = ""


class Move(NamedTuple):
    """Listen on `host` too, as other hosts cannot reach loopback. The addresses answer it."""

    id: int
    host: str


class Connect(NamedTuple):
    """Begin a generation: forget links and traffic, and use these (inbox, beacon) addresses."""

    id: int
    generation: int
    topology: tuple[int, int, int]
    addresses: list[tuple[str, str]]
    heartbeat_timeout: float


# Between ranks.


class Data(NamedTuple):
    """`serial` counts what its sender has sent to this rank in this generation."""

    tag: Any
    serial: int = 0


class Invite(NamedTuple):
    """The address of the sender's direct inbox."""

    address: str


class Ack(NamedTuple):
    """The bulk of a message has been pulled, so its sender can let go."""

    uuid: int


class Credit(NamedTuple):
    amount: int


class Probe(NamedTuple):
    """Follows who waits for whom. If it returns to `origin`, waiting for credit is a deadlock."""

    origin: int
    blocked_on: int
    serial: int


class Beat(NamedTuple):
    """A shard tells its siblings that it is ready for their next common program, or has failed."""

    generation: int
    failure: Failure | None


# From the caller. A record with an `id` is answered by `Done` or `Failed`.


class Reserve(NamedTuple):
    """Find an address for the coordinator of a stage's `jax.distributed` world."""

    id: int


class Setup(NamedTuple):
    id: int
    settings: dict[str, Any]
    devices: int
    use_mesh: bool
    world: str | None
    script_folder: str
    log_level: int
    output_files: list[str]
    tracing: bool = False


class Spawn(NamedTuple):
    id: int


class Returned(NamedTuple):
    """A rank's program is over, after `sent` messages to the receiver."""

    rank: int
    sent: int


class Measure(NamedTuple):
    """Estimate the layers' costs on the example, which comes as `Data`. `guess` its targets?"""

    id: int
    bounds: list[int]
    chunk_stages: list[int]
    seed: int
    share: float | None
    guess: bool


class Load(NamedTuple):
    id: int
    bounds: list[int]
    chunk_stages: list[int]
    seed: int
    compare_inits: bool = False


class Link(NamedTuple):
    """Tell a rank what the other ranks loaded."""

    id: int


class Share(NamedTuple):
    """Open the caller's arena. The answer says whether that worked."""

    id: int
    path: str


class WarmUp(NamedTuple):
    """Compile for the example or, with `first_step`, for the batch that is about to run.

    `mode` is "call", "step", "guess" (a step without targets), or "run" (a call that really runs).
    """

    id: int
    mode: str
    first_microbatch: int = 0
    shares: list[float | None] | None = None
    first_step: bool = False


class Infer(NamedTuple):
    """One request on its way into `chunk`. `key` is a packed PRNG key, if the caller gave one."""

    id: int
    chunk: int
    sequence: int | None
    call: int
    key: bytes | None
    input_block: int | None = None
    result_block: int | None = None


class Release(NamedTuple):
    """Free a sequence. It follows the sequence's calls through the stages."""

    id: int
    chunk: int
    sequence: int


class Params(NamedTuple):
    id: int


class Step(NamedTuple):
    """`mode` is "step", "grad" or "evaluate". `shares` is each microbatch's part of the rows."""

    id: int
    mode: str
    step: int
    first_microbatch: int
    shares: list[float | None]


class Verdict(NamedTuple):
    """The caller's decision on the `Step` or `Restore` `subject`. A refusal may come early."""

    subject: int
    commit: bool


class Save(NamedTuple):
    """`action` is "begin", "write", "commit", "discard", or "remove" for the whole folder."""

    id: int
    action: str
    folder: str
    revision: str


class Restore(NamedTuple):
    """Read a checkpoint and hold it, until a `Verdict`."""

    id: int
    folder: str


class Inspect(NamedTuple):
    """Asks for a rank's counters or, with `stack`, for what it is doing."""

    id: int
    stack: bool


class Trace(NamedTuple):
    """`action` is "start", "clock" or "stop"."""

    id: int
    action: str


class Flush(NamedTuple):
    """Answered when the work sent before it is over."""

    id: int


# To the caller.


class Done(NamedTuple):
    id: int


class Failed(NamedTuple):
    id: int
    failure: Failure


class Lost(NamedTuple):
    """`rank` cannot be reached, or, if it is the sender, cannot go on."""

    rank: int
    reason: str


class Stuck(NamedTuple):
    """A rank program can only wait for `source`. The counts are of messages, by peer."""

    source: int
    what: str
    sent: list[int]
    received: list[int]


class Output(NamedTuple):
    stream: int
    line: str
    show: bool


RECORDS: tuple[type[Any], ...] = (
    *(Hello, Shutdown, Connect, Move),
    *(Data, Invite, Ack, Credit, Probe, Beat),
    *(Reserve, Setup, Spawn, Returned, Measure, Load, Link, Share, WarmUp, Infer, Release, Params),
    *(Step, Verdict, Save, Restore, Inspect, Trace, Flush),
    *(Done, Failed, Lost, Stuck, Output),
)
TIMELESS = (Hello, Shutdown, Connect, Move, Beat, Output)
"""The records that are not dropped when the generation changes."""
