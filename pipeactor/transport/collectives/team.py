"""A subset of the ranks, numbered from 0, such as the replicas of one stage."""

from __future__ import annotations

import itertools
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from pipeactor.core import trees
from pipeactor.core.failure import Failure
from pipeactor.transport.collectives.credits import Credits
from pipeactor.transport.collectives.polling import Poller
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.mailbox import Key

T = TypeVar("T")


class Team:
    """The ranks that a collective runs on.

    `name` keeps its messages apart from other teams', and `scope` from those of other requests.

    A rank program's teams have `credits` and a `poller`. The coroutines of other teams block their
    thread and never suspend: `complete` runs them.
    """

    def __init__(
        self,
        comm: Communicator,
        members: Sequence[int],
        name: str,
        scope: int,
        credits: Credits | None = None,
        poller: Poller | None = None,
    ) -> None:
        self.comm, self.members, self.name, self.credits = comm, list(members), name, credits
        self.scope, self.poller = scope, poller
        self.size, self.rank = len(members), self.members.index(comm.rank)
        self._rounds = itertools.count()

    def subteam(self, members: Sequence[int], name: str) -> Team:
        name = f"{self.name}/{name}"
        return Team(self.comm, members, name, self.scope, self.credits, self.poller)

    def others(self) -> list[int]:
        """Starting after this rank, so that not everyone turns to rank 0 first."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def new_tag(self) -> tuple[str, int]:
        """The tag of the next collective. All members count alike."""
        return "collective", next(self._rounds)

    def failure(self, error: BaseException) -> Failure:
        return Failure.of(error, self.comm.rank, self.comm.topology)

    async def exchange(self, flat: trees.Flat, to: int, source: int, tag: Any) -> trees.Flat:
        """Send a small tree, and receive one. No other message of either pair may have this tag.

        It needs no credit, since a rank cannot go on to send another until it has received.
        """
        comm, key = self.comm, Key(self.members[source], self.scope, (self.name, tag))
        comm.send(self.members[to], self.scope, key.tag, comm.pack(flat, whole=True), alone=True)
        payload = comm.take(*key) if self.poller is None else await self.poller.receive(key)
        return comm.unpack(payload)

    async def send(
        self, tree: Any, to: int, tag: Any, *, borrow: bool = False, whole: bool = True
    ) -> None:
        """`borrow` and `whole` are those of `Communicator.pack`."""
        peer, comm = self.members[to], self.comm
        if self.credits is None:
            payload = comm.pack(trees.flatten(tree), borrow=borrow, whole=whole)
            comm.send(peer, self.scope, (self.name, tag), payload)
            return
        async with self.credits.turn(peer):
            payload = comm.pack(trees.flatten(tree), borrow=borrow, whole=whole)
            comm.send(peer, self.scope, (self.name, tag), payload)
            self.credits.spend(peer, payload)

    async def recv(self, source: int, tag: Any, *, read_only: bool = False) -> Any:
        """With `read_only`, arrays may be of either kind and need not be writable."""
        peer, comm = self.members[source], self.comm
        if self.credits is None:
            payload = comm.take(peer, self.scope, (self.name, tag))
        else:
            payload = await comm.mailbox.receive(Key(peer, self.scope, (self.name, tag)))
            self.credits.consumed(peer, payload)
        return trees.unflatten(comm.unpack(payload, for_jit=read_only))


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a collective of a blocking team in this thread."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value
    raise RuntimeError("a collective of a blocking team suspended")
