"""Saving and restoring, as the caller directs them. No array passes through here."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pipeactor.checkpoint import revisions
from pipeactor.controller.driver import Cluster
from pipeactor.errors import CheckpointError, StageLost
from pipeactor.protocol import messages as m
from pipeactor.transport.codec import payload as payloads


class Restored(NamedTuple):
    revision: str
    step: int
    extra: Any


class Persistence:
    """Rank 0 looks after the folder, so the caller need not see it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._keepers = cluster.topology.peers(0, "shards")
        self.unfinished: list[tuple[str, str]] = []
        """The folder and revision of each save that failed or was cancelled."""

    async def save(self, folder: str, step: int, extra: str = "null") -> str:
        """Gives the new revision. `extra` is JSON."""
        revision, generation = revisions.new_name(), self._cluster.channel.generation
        self.unfinished.append((folder, revision))

        async def ask(action: str, ranks: Iterable[int], tree: Any = None) -> dict[int, Any]:
            self._check_generation(generation)
            return await self._ask(action, folder, revision, ranks, tree)

        await ask("begin", self._keepers)
        shares = await ask("write", self._cluster.ranks)
        await ask("commit", self._keepers, (step, extra, list(shares.values())))
        self._check_generation(generation)  # whatever comes next counts on the ranks, too
        self.unfinished.remove((folder, revision))
        return revision

    async def tidy(self) -> None:
        """Free the space of unfinished saves, once no rank is still writing there."""
        while self.unfinished:
            generation = self._cluster.channel.generation
            await self._cluster.ask(lambda id, _: m.Flush(id))
            self._check_generation(generation)
            await self._ask("discard", *self.unfinished.pop(), self._keepers)

    async def remove(self, folder: str) -> None:
        """Delete a folder of our own that only the ranks see."""
        await self._ask("remove", folder, "", self._keepers)

    async def restore(self, folder: str, accept: Callable[[Restored], None]) -> Restored:
        """The ranks change if, and only if, `accept` is called and returns."""
        cluster = self._cluster
        cluster.check()
        id, generation, commit = next(cluster.requests.ids), cluster.channel.generation, False
        try:
            cluster.tell_all(m.Restore(id, folder))
            answers = [cluster.requests.expect(id, rank) for rank in cluster.ranks]
            # In the ranks' order, so that the error names the first leaf that does not fit.
            replies = await asyncio.gather(*answers, return_exceptions=True)
            found = set()
            for reply in replies:
                if isinstance(reply, BaseException):
                    raise reply
                assert reply is not None
                found.add(payloads.unpack_tree(reply))
            (revision, step, extra), *others = found
            if others:
                raise CheckpointError(
                    f"the ranks found different checkpoints in {folder}: either it is not the "
                    "same folder for all, or another program has just saved into it"
                )
            restored = Restored(revision, step, json.loads(extra))
            accept(restored)
            commit = True
            return restored
        finally:
            if cluster.channel.generation == generation:
                cluster.tell_all(m.Verdict(id, commit))

    async def _ask(
        self, action: str, folder: str, revision: str, ranks: Iterable[int], tree: Any = None
    ) -> dict[int, Any]:
        payload = payloads.pack_tree(tree)
        return await self._cluster.ask(
            lambda id, _: m.Save(id, action, folder, revision), ranks, lambda _: payload
        )

    def _check_generation(self, generation: int) -> None:
        """A recovery may begin between two rounds, and then nobody would answer the second."""
        if self._cluster.channel.generation != generation:
            raise StageLost("a stage was lost during a save")
