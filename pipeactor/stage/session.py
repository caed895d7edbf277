"""A rank's view of the others during one epoch."""

from __future__ import annotations

from typing import Any, NamedTuple

from pipeactor.comm import parcel as parcels
from pipeactor.comm.messages import CALLER, Done
from pipeactor.comm.parcel import Parcel
from pipeactor.comm.post import Post
from pipeactor.comm.team import Team
from pipeactor.stage.lockstep import Lockstep
from pipeactor.stage.recorder import Recorder

_VERDICT = "verdict"


class Outgoing(NamedTuple):
    """What a job sends once it has succeeded on every shard."""

    to: int
    record: Any
    parcel: Parcel | None = None


def done(request: Any, result: Any = None) -> Outgoing:
    return Outgoing(CALLER, Done(request.id), parcels.pack_tree(result))


class Session:
    """Its teams block, so they are for the compute thread."""

    def __init__(self, post: Post, lockstep: Lockstep, recorder: Recorder) -> None:
        self.post, self.lockstep, self.recorder = post, lockstep, recorder
        self.rank, self.topology = post.rank, post.topology
        self.stage, self.replica, self.shard = post.topology.coords(post.rank)
        self.stage_ranks = self.topology.peers(self.rank, "stages")
        self.everyone = Team(post, range(self.topology.size), "all")
        self.stages = Team(post, self.stage_ranks, "stages")
        self.replicas = Team(post, self.topology.peers(self.rank, "replicas"), "replicas")
        self.refused: int | None = None
        """The latest request that the caller has decided against."""

    @property
    def speaks_for_stage(self) -> bool:
        return self.replica == 0 and self.shard == 0

    def on_verdict(self, subject: int, commit: bool) -> None:
        if not commit:
            self.refused = subject
        self.post.mailbox.put(CALLER, _VERDICT, parcels.pack_tree(commit))

    def wait_for_verdict(self) -> bool:
        """Each `Step` and `Restore` gets one. Waiting keeps later requests from overtaking it."""
        with self.recorder.span("wait", reason="the caller's decision"):
            return parcels.unpack_tree(self.post.mailbox.take(CALLER, _VERDICT))
