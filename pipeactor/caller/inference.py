"""Requests on their way through the stages."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pipeactor import pickling, trees
from pipeactor.caller import deadlines
from pipeactor.caller.deployment import Deployment
from pipeactor.caller.recovery import Recovery
from pipeactor.caller.turnstile import Turnstile
from pipeactor.comm import messages as m
from pipeactor.comm import parcel as parcels
from pipeactor.comm.arena import Room
from pipeactor.comm.parcel import Parcel
from pipeactor.errors import PipelineError, StageLost


class Inference:
    """A request keeps its place until the stages are done with it, even if it was cancelled."""

    def __init__(
        self,
        deployment: Deployment,
        recovery: Recovery,
        turnstile: Turnstile,
        timeout: float | None,
    ) -> None:
        self.cluster, self.recovery, self.timeout = deployment.cluster, recovery, timeout
        self.turnstile = turnstile
        replicas = range(self.cluster.topology.replicas)
        self._entrances = [deployment.ranks_with(0, replica) for replica in replicas]
        self._load = [0 for _ in replicas]
        self._calls, self._sequences = itertools.count(), itertools.count()
        self._last_replica = -1

    def pack(self, x: Any) -> Parcel:
        """A copy of an input, ready to be sent."""
        return parcels.pack(trees.flatten(x), room=self._room(for_result=False))

    def _room(self, *, for_result: bool) -> Room | None:
        arena = self.cluster.arena
        return None if arena is None else arena.lend(for_result=for_result)

    async def call(
        self,
        x: Any,
        key: Any = None,
        sequence: tuple[int, int] | None = None,
        before_sending: Callable[[], None] | None = None,
    ) -> Any:
        """`x` is a tree, or a parcel of one. `sequence` is an id and its replica."""
        fields = (sequence and sequence[0], next(self._calls), _packed_key(key))
        passage = self._pass(
            lambda id, *rooms: m.Infer(id, 0, *fields, *rooms), x, sequence, before_sending
        )
        if self.timeout is None:
            return await passage
        async with deadlines.within(self.cluster, self.timeout, "the call", fields[1]):
            return await passage

    async def _pass(
        self,
        request: Callable[[int, int | None, int | None], Any],
        x: Any,
        sequence: tuple[int, int] | None,
        before_sending: Callable[[], None] | None = None,
    ) -> Any:
        cluster, requests = self.cluster, self.cluster.requests
        await self.turnstile.enter()
        id, replica = -1, sequence[1] if sequence else self._least_loaded()
        self._load[replica] += 1
        lent: list[Room | None] = [None, None]  # the stages may use them until they have answered
        try:
            parcel = x if type(x) is Parcel else self.pack(x)
            while True:
                if self.recovery.under_way or cluster.error is not None:
                    await self.recovery.healthy()
                if before_sending is not None:
                    before_sending()
                id = next(requests.ids)
                lent[:] = parcel.room, self._room(for_result=True)
                record = request(id, *[None if room is None else room.number for room in lent])
                for rank in self._entrances[replica]:
                    cluster.channel.send(rank, record, parcel)
                try:
                    reply = await requests.expect(id)
                except StageLost:
                    if before_sending is not None:  # some stages' state may have advanced
                        raise
                else:
                    assert reply is not None
                    reply.room = lent[1]
                    return parcels.unpack_tree(reply)
        finally:
            requests.when_answered(id, lambda: self._leave(replica, lent))

    def _leave(self, replica: int, lent: list[Room | None]) -> None:
        lent.clear()
        self._load[replica] -= 1
        self.turnstile.leave()

    def _least_loaded(self) -> int:
        count, last = len(self._load), self._last_replica
        if count == 1:
            return 0
        turns = [(last + step) % count for step in range(1, count + 1)]
        self._last_replica = min(turns, key=self._load.__getitem__)
        return self._last_replica

    def open_sequence(self) -> tuple[int, int]:
        if not self.recovery.under_way:
            self.cluster.check()
        replica = self._least_loaded()
        self._load[replica] += 1
        return next(self._sequences), replica

    def release_sequence(
        self, id: int, replica: int, sending: asyncio.Lock | None
    ) -> asyncio.Task[None] | None:
        """`sending` is held by the sequence's unsent calls, or is None if it has made none."""

        async def release(sending: asyncio.Lock) -> None:
            async with sending:  # it follows the calls through the stages
                with contextlib.suppress(PipelineError):
                    await self._pass(lambda n, *_: m.Release(n, 0, id), None, (id, replica))

        self._load[replica] -= 1
        if sending is None or (self.cluster.error and not self.recovery.under_way):
            return None
        return self.cluster.start_task(release(sending))


def _packed_key(key: Any) -> bytes | None:
    if key is None:
        return None
    if trees.is_key(key) and key.shape == ():
        return pickling.dumps((np.asarray(jax.random.key_data(key)), jax.random.key_impl(key)))
    if isinstance(key, trees.ARRAYS) and key.dtype == np.uint32 and key.ndim == 1:
        return pickling.dumps((np.asarray(key), None))
    raise TypeError(
        f"key must be one PRNG key, like jax.random.key(0), not {trees.describe_leaf(key)}"
    )
