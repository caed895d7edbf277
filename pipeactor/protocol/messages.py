"""The records that the caller and the ranks send each other. A pytree may come with each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.core.failure import Failure

PROTOCOL = 8
"""Raise it with any change below. `Hello` and `Shutdown` must keep their places and fields."""


# Joining and leaving.


class Hello(NamedTuple):
    """A process asks to join as this rank."""

    rank: int
    versions: dict[str, str]
    inbox: str
    heartbeat: str
    host: str
    pid: int


class Shutdown(NamedTuple):
    """End the rank: cleanly without a reason, else as a refusal or an eviction."""

    reason: str = ""


class Rejoin(NamedTuple):
    """Start afresh as `rank`. It is for a process that no launcher could start again."""

    rank: int


class Move(NamedTuple):
    """Listen on `host` too, as other hosts cannot reach loopback. The addresses answer it."""

    id: int
    host: str


class Connect(NamedTuple):
    """Begin the message's generation: forget all traffic, and use these addresses."""

    id: int
    topology: tuple[int, int, int]
    addresses: list[tuple[str, str]]
    heartbeat_timeout: float


# Requests from the caller. Each is answered by `Done` or `Failed`.


class Reserve(NamedTuple):
    """Find an address for the coordinator of a stage's `jax.distributed` world."""

    id: int


class Setup(NamedTuple):
    """Start JAX. The answer has the bytes that each device may use, and their platform."""

    id: int
    settings: dict[str, Any]
    devices: int
    mesh: dict[str, int] | None
    world: str | None
    script_folder: str
    log_level: int
    output_files: list[str]
    cache: dict[str, Any]
    tracing: bool = False
    ranks_on_host: int = 1


class Spawn(NamedTuple):
    """Run a rank program."""

    id: int


class Measure(NamedTuple):
    """Find the layers' shapes and, on an example, their costs. With `guess`, it has no targets."""

    id: int
    seed: int
    fraction: float | str | None
    guess: bool


class Load(NamedTuple):
    """Make the parameters of the stage's layers. `memory` is its budget on each device."""

    id: int
    seed: int
    compare_inits: bool = False
    max_batch: int = 1
    memory: int = 0
    frugal: bool = False


class Finalize(NamedTuple):
    """Learn what the other ranks loaded, and set up tied leaves and the optimizer.

    While `recovering`, a snapshot will bring the optimizer's state, so none is made or kept.
    The copies of the layers in `rounded` differ in their last bits, and take the first one's.
    """

    id: int
    recovering: bool
    rounded: Sequence[int] = ()


class OpenPool(NamedTuple):
    """Open the caller's shared memory. The answer says whether that worked."""

    id: int
    address: str


class Split(NamedTuple):
    """How a batch that has had this `analysis` is split. Microbatch i begins at row `bounds[i]`."""

    analysis: int
    bounds: list[int]
    two_phases: bool


class WarmUp(NamedTuple):
    """Compile for the example or, with `first_step`, for the batch that is about to run.

    `mode` is "call", "run" (a call that really runs), "step", or "probe" (a step's forward pass,
    traced for its profile). With `guess`, a step has no targets.
    """

    id: int
    mode: str
    first_microbatch: int
    fractions: list[Any]
    first_step: bool = False
    guess: bool = False
    stack: int = 1
    split: Split | None = None
    prelude: str = "with"
    schedule: str = "1f1b"
    settings: Sequence[Any] = ()


class AnalyzeBatch(NamedTuple):
    """Trace a step on the shapes of a whole batch, and find out how that can be split.

    The ranks keep what they find under `number`, and forget earlier analyses but those in `keep`.
    With `guess`, they only look for targets that the loss would take.
    """

    id: int
    number: int
    keep: list[int]
    assumptions: tuple[Any, ...]
    first_step: bool
    guess: bool = False


class Infer(NamedTuple):
    """One call on its way into `chunk`. `key` is a packed PRNG key, if the caller gave one.

    `in_flight` counts the calls in its replica, and those of one sequence as one. With `more`,
    another has been sent right behind it.
    """

    id: int
    chunk: int
    sequence: int | None
    call: int
    key: bytes | None
    input_block: int | None = None
    result_block: int | None = None
    in_flight: int = 1
    more: bool = False


class Release(NamedTuple):
    """Free a sequence. It follows the sequence's calls through the stages."""

    id: int
    chunk: int
    sequence: int


class Params(NamedTuple):
    """Send the layers' parameters or, with `state`, their state."""

    id: int
    state: bool = False


class Outline(NamedTuple):
    """Send the layers' parameters, and with `state` their state too, without the arrays."""

    id: int
    state: bool


class FetchSlices(NamedTuple):
    """Send spans of arrays. Each has a `RemoteArray`'s `state_of` and `index`, and a span."""

    id: int
    slices: Sequence[tuple[int | None, int, Any]]


class FetchOptimizer(NamedTuple):
    """Ask for the optimizer's state, or only for which of its leaves and slices a rank holds."""

    id: int
    places_only: bool = False


class AwaitSave(NamedTuple):
    """Answered with the rank's parts of the manifest, or a failure, once it has written them."""

    id: int


class Publish(NamedTuple):
    """For rank 0: make a background save the checkpoint or, without all ranks' parts, drop it."""

    id: int


class Remove(NamedTuple):
    """Delete a folder of snapshots that only the ranks see."""

    id: int
    folder: str


class Inspect(NamedTuple):
    """Asks for a rank's counters or, with `stack`, for what it is doing."""

    id: int
    stack: bool


class Trace(NamedTuple):
    """Control tracing. `action` is "start", "clock" or "stop"."""

    id: int
    action: str


class Flush(NamedTuple):
    """Answered when the work sent before it is over."""

    id: int


# Transactions: requests whose answers are votes, and which a `Decision` ends.


class Step(NamedTuple):
    """Run a batch, as a "step", for its "grad", or to "evaluate".

    `fractions` divide its rows among the microbatches, of which each program takes `stack`. An
    evaluation's `draw` is its number, or the user's key, packed. Without a `split`, the layers and
    the loss run on each microbatch as they are. The step runs "with" the `prelude` of plain layers,
    or "only" that, or comes "after" such a request.
    """

    id: int
    mode: str
    step: int
    first_microbatch: int
    fractions: list[Any]
    stack: int = 1
    optimizer_args: Mapping[str, Any] = {}
    draw: int | bytes = 0
    split: Split | None = None
    prelude: str = "with"
    is_whole: bool = False
    """Whether the batch is one microbatch, which the first replica has."""
    schedule: str = "1f1b"
    settings: Sequence[Any] = ()
    """Each chunk's `ChunkSettings`, unless all are the default ones."""


class SetParams(NamedTuple):
    """Replace parameters, or the optimizer's state, with those of the payload."""

    id: int


class Save(NamedTuple):
    """Write a checkpoint. `extra` is JSON, and `options` are the fields of `SaveOptions`."""

    id: int
    folder: str
    revision: str
    step: int
    extra: str
    options: tuple[Any, ...] = ()


class Restore(NamedTuple):
    """Load a checkpoint. `options` are the fields of `RestoreOptions`."""

    id: int
    folder: str
    options: tuple[Any, ...] = ()


class Abort(NamedTuple):
    """Stop waiting for the messages of a request that has failed or been cancelled."""

    id: int


class Decision(NamedTuple):
    """The end of a transaction. It comes only after every rank has voted."""

    id: int
    commit: bool


# Others.


class Returned(NamedTuple):
    """A rank's program is over, after `sent` messages to the receiver."""

    rank: int
    sent: int


class BarrierSignal(NamedTuple):
    """A shard is ready for the next common program of `job` or, if it `leaves`, never will be."""

    job: tuple[int, int]
    leaves: bool = False
    failure: Failure | None = None


class SendGraph(NamedTuple):
    """The answer to `NeedGraph`, with the graph or with what tracing has raised."""

    id: int


# To the caller.


class NeedGraph(NamedTuple):
    """A rank asks for the graph of a `Model`'s chunk that the payload describes."""

    id: int


class Done(NamedTuple):
    """An answer. In a transaction it is a vote, for or against the `commit`.

    With `more`, the answer to another call of the same batch has been sent right behind it.
    """

    id: int
    commit: bool = True
    more: bool = False


class Failed(NamedTuple):
    """A request has raised an error on this rank."""

    id: int
    failure: Failure


class Lost(NamedTuple):
    """A report that `rank` cannot be reached or, if it is the sender, cannot go on."""

    rank: int
    reason: str


class Stuck(NamedTuple):
    """A rank program can only wait for `source`. The counts are of messages, by peer."""

    source: int
    what: str
    sent: list[int]
    received: list[int]


class Output(NamedTuple):
    """A line that a rank has printed."""

    stream: int
    line: str
    show: bool


RECORDS: tuple[type[Any], ...] = (
    *(Hello, Shutdown, Connect, Move),
    *(Reserve, Setup, Spawn, Measure, Load, Finalize, OpenPool, WarmUp, Infer, Release, Params),
    *(Remove, Inspect, Trace, Flush, Step, Save, Restore, Abort, Decision, Returned, BarrierSignal),
    *(Done, Failed, Lost, Stuck, Output, Rejoin, SetParams, FetchOptimizer, AwaitSave, Publish),
    *(AnalyzeBatch, NeedGraph, SendGraph, Outline, FetchSlices),
)
TRANSACTIONS = (Step, SetParams, Save, Restore)
TIMELESS = (Hello, Shutdown, Rejoin, Connect, Move, BarrierSignal, Output, NeedGraph, SendGraph)
"""The records that are not dropped when they come from another generation."""
