"""`Group`, through which a `spawn` function sends, receives and runs collectives."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from jax.sharding import Mesh

from pipeactor.core import checks
from pipeactor.core.topology import AXES
from pipeactor.transport.collectives import agreement, reduction, scatter
from pipeactor.transport.collectives.team import Team


class Group:
    """The ranks of a `spawn`, or some of them, as one rank sees them.

    >>> async def main(group):
    ...     if group.is_first:
    ...         await group.send({"x": np.arange(3)}, group.next)
    ...     else:
    ...         return await group.recv(group.prev)

    Every rank of a group must start the same collectives in the same order.

    Attributes:
        rank, size: This rank's number within the group, and how many there are.
        stage, replica, shard: Its place in the whole topology.
        prev, next: The neighbouring stage's rank within the group, or None.
        mesh: The devices of this rank's stage replica, on the axis "model".
    """

    def __init__(self, team: Team, mesh: Mesh) -> None:
        self._team = team
        self._subgroups: dict[str, Group] = {}
        self.mesh = mesh
        self.rank, self.size = team.rank, team.size
        self.topology = team.comm.topology
        self.stage, self.replica, self.shard = self.topology.coords(team.comm.rank)
        self.is_first, self.is_last = self.stage == 0, self.stage == self.topology.stages - 1
        line = dict(enumerate(self.topology.peers(team.comm.rank, "stages")))
        numbers = {member: number for number, member in enumerate(team.members)}
        self.prev = numbers.get(line.get(self.stage - 1, -1))
        self.next = numbers.get(line.get(self.stage + 1, -1))

    def __repr__(self) -> str:
        return f"<Group: rank {self.rank} of {self.size}>"

    async def send(self, tree: Any, to: int, tag: int | str = 0) -> None:
        """Send a copy of `tree`. It waits only while the peer is far behind with its receiving."""
        await self._team.send(tree, checks.integer("to", to, 0, self.size), _checked(tag))

    async def recv(self, source: int, tag: int | str = 0) -> Any:
        """The next tree that `source` sent with `tag`. Cancelling loses no message."""
        return await self._team.recv(checks.integer("source", source, 0, self.size), _checked(tag))

    async def all_reduce(self, tree: Any, op: str = "sum") -> Any:
        """The "sum", "mean", "min" or "max" of every rank's tree: the same bits on all ranks."""
        return await reduction.all_reduce(self._team, tree, op)

    async def all_gather(self, tree: Any) -> list[Any]:
        """Every rank's tree, by rank. They may differ in structure and shape."""
        return await agreement.all_gather(self._team, tree)

    async def broadcast(self, tree: Any = None, root: int = 0) -> Any:
        """The root's tree. The other ranks' are ignored."""
        return await agreement.broadcast(self._team, tree, root)

    async def barrier(self) -> None:
        await agreement.barrier(self._team)

    async def scatter(self, pieces: Any = None, root: int = 0, chunk_bytes: int = 4 << 20) -> Any:
        """This rank's entry of the root's list `pieces`, moved `chunk_bytes` at a time."""
        return await scatter.scatter(self._team, pieces, root, chunk_bytes)

    @contextlib.asynccontextmanager
    async def agree(self) -> AsyncIterator[None]:
        """If the block raises on any rank, every rank raises the same `StageError`."""
        vote = agreement.Vote(["agree"])
        try:
            yield
        except Exception as error:
            if vars(error).pop("_ends_block", False):
                raise
            vote.failure = self._team.failure(error)
        self._team.comm.unagreed = vote.failure
        try:
            await agreement.agree(self._team, self._team.new_tag(), vote)
        finally:
            self._team.comm.unagreed = None

    def along(self, axis: str) -> Group:
        """The ranks that differ from this one only in "stages", "replicas" or "shards"."""
        team = self._team
        if axis not in AXES or axis not in self._subgroups:
            peers = [p for p in self.topology.peers(team.comm.rank, axis) if p in team.members]
            self._subgroups[axis] = Group(team.subteam(peers, axis), self.mesh)
        return self._subgroups[axis]


def _checked(tag: Any) -> int | str:
    return tag if isinstance(tag, str) else checks.integer("tag", tag, -(2**63), 2**63)
