"""A rank's view of the others during one generation."""

from __future__ import annotations

from typing import Any, NamedTuple

from pipeactor.protocol.messages import CALLER, Done
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.collectives.team import Team
from pipeactor.transport.communicator import Communicator
from pipeactor.worker.barrier import ShardBarrier
from pipeactor.worker.profiling.recorder import Recorder

_VERDICT = "verdict"


class Outgoing(NamedTuple):
    """What a job sends once it has succeeded on every shard."""

    to: int
    record: Any
    payload: Payload | None = None


def done(request: Any, result: Any = None) -> Outgoing:
    return Outgoing(CALLER, Done(request.id), payloads.pack_tree(result))


class Session:
    """Its teams block, so they are for the compute thread."""

    def __init__(self, comm: Communicator, barrier: ShardBarrier, recorder: Recorder) -> None:
        self.comm, self.barrier, self.recorder = comm, barrier, recorder
        self.rank, self.topology = comm.rank, comm.topology
        self.stage, self.replica, self.shard = comm.topology.coords(comm.rank)
        self.stage_ranks = self.topology.peers(self.rank, "stages")
        self.everyone = Team(comm, range(self.topology.size), "all")
        self.stages = Team(comm, self.stage_ranks, "stages")
        self.replicas = Team(comm, self.topology.peers(self.rank, "replicas"), "replicas")
        self.refused: int | None = None
        """The latest request that the caller has decided against."""

    @property
    def speaks_for_stage(self) -> bool:
        return self.replica == 0 and self.shard == 0

    def on_verdict(self, subject: int, commit: bool) -> None:
        if not commit:
            self.refused = subject
        self.comm.mailbox.put(CALLER, _VERDICT, payloads.pack_tree(commit))

    def wait_for_verdict(self) -> bool:
        """Each `Step` and `Restore` gets one. Waiting keeps later requests from overtaking it."""
        with self.recorder.span("wait", reason="the caller's decision"):
            return payloads.unpack_tree(self.comm.mailbox.take(CALLER, _VERDICT))
