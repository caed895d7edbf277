"""Requests on their way through the stages."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pipeactor.controller import deadlines
from pipeactor.controller.admission import AdmissionQueue
from pipeactor.controller.deployment import Deployment
from pipeactor.controller.recovery import Recovery
from pipeactor.core import pickling, trees
from pipeactor.errors import PipelineError, StageLost
from pipeactor.protocol import messages as m
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.shared_memory import Block


class Inference:
    """A request keeps its place until the stages are done with it, even if it was cancelled."""

    def __init__(
        self,
        deployment: Deployment,
        recovery: Recovery,
        admission: AdmissionQueue,
        timeout: float | None,
    ) -> None:
        self.cluster, self.recovery, self.timeout = deployment.cluster, recovery, timeout
        self.admission = admission
        replicas = range(self.cluster.topology.replicas)
        self._entrances = [deployment.ranks_with(0, replica) for replica in replicas]
        self._load = [0 for _ in replicas]
        self._calls, self._sequences = itertools.count(), itertools.count()
        self._last_replica = -1

    def pack(self, x: Any) -> Payload:
        """A copy of an input, ready to be sent."""
        return payloads.pack(trees.flatten(x), block=self._block(for_result=False))

    def _block(self, *, for_result: bool) -> Block | None:
        pool = self.cluster.pool
        return None if pool is None else pool.lend(for_result=for_result)

    async def call(
        self,
        x: Any,
        key: Any = None,
        sequence: tuple[int, int] | None = None,
        before_sending: Callable[[], None] | None = None,
    ) -> Any:
        """`x` is a tree, or a payload of one. `sequence` is an id and its replica."""
        fields = (sequence and sequence[0], next(self._calls), _packed_key(key))
        passage = self._pass(
            lambda id, *blocks: m.Infer(id, 0, *fields, *blocks), x, sequence, before_sending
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
        await self.admission.enter()
        id, replica = -1, sequence[1] if sequence else self._least_loaded()
        self._load[replica] += 1
        lent: list[Block | None] = [None, None]  # the stages may use them until they have answered
        try:
            payload = x if type(x) is Payload else self.pack(x)
            while True:
                if self.recovery.under_way or cluster.error is not None:
                    await self.recovery.healthy()
                if before_sending is not None:
                    before_sending()
                id = next(requests.ids)
                lent[:] = payload.block, self._block(for_result=True)
                record = request(id, *[None if block is None else block.number for block in lent])
                for rank in self._entrances[replica]:
                    cluster.channel.send(rank, record, payload)
                try:
                    reply = await requests.expect(id)
                except StageLost:
                    if before_sending is not None:  # some stages' state may have advanced
                        raise
                else:
                    assert reply is not None
                    reply.block = lent[1]
                    return payloads.unpack_tree(reply)
        finally:
            requests.when_answered(id, lambda: self._leave(replica, lent))

    def _leave(self, replica: int, lent: list[Block | None]) -> None:
        lent.clear()
        self._load[replica] -= 1
        self.admission.leave()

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
