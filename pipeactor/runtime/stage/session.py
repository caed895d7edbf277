"""A rank's connections to the other ranks, which last until the next restart or resize."""

from __future__ import annotations

from typing import Any

from pipeactor.core.failure import Blame, Failure
from pipeactor.core.topology import CALLER
from pipeactor.protocol.events import Outgoing
from pipeactor.protocol.messages import Done
from pipeactor.runtime.stage.barrier import ShardBarrier
from pipeactor.runtime.stage.graph_requests import GraphRequests
from pipeactor.runtime.stage.recorder import Recorder
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.collectives import agreement
from pipeactor.transport.collectives.team import Team, complete
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.mailbox import AbandonedError, AbortedError


def done(request: Any, result: Any = None) -> Outgoing:
    """The answer to a request."""
    return Outgoing(CALLER, Done(request.id), payloads.pack_tree(result))


class Session:
    """What a job needs in order to talk to other ranks. It is for the compute thread.

    Attributes:
        scope: The id of the request that is running.
        stage_ranks: By stage, the rank with the same replica and shard as this one.
    """

    def __init__(
        self, comm: Communicator, barrier: ShardBarrier, recorder: Recorder, graphs: GraphRequests
    ) -> None:
        self.comm, self.barrier, self.recorder, self.graphs = comm, barrier, recorder, graphs
        self.rank, self.topology = comm.rank, comm.topology
        self.stage, self.replica, self.shard = comm.topology.coords(comm.rank)
        self.stage_ranks = self.topology.peers(self.rank, "stages")
        ranks = list(range(self.topology.size))
        self._members = {
            "all": ranks,
            "stages": self.stage_ranks,
            "replicas": self.topology.peers(self.rank, "replicas"),
            "shards": self.topology.peers(self.rank, "shards"),
            "copies": [r for r in ranks if self.topology.coords(r)[0] == self.stage],
            "grid": list(range(self.shard, self.topology.size, self.topology.shards)),
        }
        self.begin(0)

    def begin(self, scope: int) -> None:
        self.scope = scope
        self._teams: dict[str, Team] = {}

    def team(self, name: str) -> Team:
        """This request's team of "all" ranks, or of this one's "stages", "replicas" or "shards".

        The "grid" has the ranks with this shard number: each stage's replicas in turn. The "copies"
        are all ranks of this stage.
        """
        if name not in self._teams:
            self._teams[name] = Team(self.comm, self._members[name], name, self.scope)
        return self._teams[name]

    def agree(self, name: str, vote: agreement.Vote) -> list[Any]:
        team = self.team(name)
        return complete(agreement.agree(team, team.new_tag(), vote))

    def gather_shards(self, value: Any) -> list[Any]:
        return complete(agreement.all_gather(self.team("shards"), value))

    def check_aborted(self) -> None:
        if self.scope in self.comm.mailbox.aborted:
            raise AbortedError

    def fail(self, error: BaseException) -> Failure | None:
        """Launch nothing more for this request. Gives the failure, unless another rank has it."""
        cause = error.__cause__ if isinstance(error, Blame) else error
        ours = not isinstance(cause, (AbandonedError, AbortedError))
        failure = Failure.of(error, self.rank, self.topology) if ours else None
        self.barrier.leave(failure)
        if isinstance(cause, AbandonedError):
            raise cause
        return failure
