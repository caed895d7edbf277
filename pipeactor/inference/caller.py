"""The caller's side of inference: it sends calls to the stages, and awaits their results."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from pipeactor.compute import keys
from pipeactor.core import trees
from pipeactor.core.topology import CALLER
from pipeactor.errors import PipelineError, StageLost
from pipeactor.frontend.partitioned_model import Route
from pipeactor.protocol import messages as m
from pipeactor.protocol.controller import State
from pipeactor.protocol.events import Finish, Mode, Outgoing
from pipeactor.recovery.recovery import Recovery
from pipeactor.runtime.caller import deadlines
from pipeactor.runtime.caller.admission import AdmissionQueue
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.shared_memory import Block
from pipeactor.transport.records import Data


class PackedInput(dict[int, Payload]):
    """A copy of a call's input, by the chunk that each part goes to.

    Under a `route` that a resize may change, it keeps the input `x` too.
    """

    route: Route | None = None
    x: Any = None


class Inference:
    """Sends calls through the stages. A cancelled one keeps its place until they are done."""

    def __init__(
        self,
        deployment: Deployment,
        recovery: Recovery,
        admission: AdmissionQueue,
        timeout: float | None,
        max_sequences: int | None,
    ) -> None:
        self.driver, self.recovery, self.timeout = deployment.driver, recovery, timeout
        self.admission, self._deployment = admission, deployment
        replicas = range(self.driver.topology.replicas)
        self._load = [0 for _ in replicas]
        """By replica, its calls and its open sequences."""
        self._in_flight: list[Counter[object]] = [Counter() for _ in replicas]
        """By replica, its calls. Those of a sequence share a key, since no batch holds two."""
        self._max_sequences = max_sequences
        self._places = None if max_sequences is None else AdmissionQueue(max_sequences)
        self._calls, self._sequences = itertools.count(), itertools.count()
        self._last_replica = -1

    def pack(self, x: Any, *, keep: bool = False) -> PackedInput:
        """With `keep`, `x` may change before the call is sent, or sent again."""
        deployment = self._deployment
        packed = PackedInput(
            (chunk, payloads.pack(trees.flatten(tree), block=None if chunk else self._block(False)))
            for chunk, tree in deployment.route(x, False).items()
        )
        if deployment.model.route_depends_on_cut and deployment.train_config is not None:
            packed.route, packed.x = deployment.route, copy.deepcopy(x) if keep else x
        return packed

    def _block(self, for_result: bool) -> Block | None:
        pool = self._deployment.pool
        return None if pool is None else pool.lend(for_result=for_result)

    async def call(
        self,
        x: Any,
        key: Any = None,
        sequence: tuple[int, int] | None = None,
        before_sending: Callable[[], None] | None = None,
    ) -> Any:
        """`x` is a tree, or a `PackedInput`. `sequence` is an id and its replica."""
        fields = (sequence and sequence[0], next(self._calls), keys.pack(key))
        passage = self._pass(
            lambda id, *rest: m.Infer(id, 0, *fields, *rest), x, sequence, before_sending
        )
        if self.timeout is None:
            return await passage
        async with deadlines.within(self.driver, self.timeout, "the call", fields[1]):
            return await passage

    async def _pass(
        self,
        request: Callable[[int, int | None, int | None, int], Any],
        x: Any,
        sequence: tuple[int, int] | None,
        before_sending: Callable[[], None] | None = None,
    ) -> Any:
        driver, loop = self.driver, asyncio.get_running_loop()
        await self.admission.enter()
        replica = sequence[1] if sequence else self._least_loaded()
        self._load[replica] += 1
        in_flight, owner = self._in_flight[replica], sequence or object()
        in_flight[owner] += 1
        lent: list[Block | None] = []  # the stages may use them until they have answered
        finished: asyncio.Future[Finish] | None = None

        def leave() -> None:
            lent.clear()
            self._load[replica] -= 1
            in_flight[owner] -= 1
            if not in_flight[owner]:
                del in_flight[owner]
            self.admission.leave()

        def on_finish(finish: Finish) -> None:
            assert finished is not None
            leave() if finished.cancelled() else finished.set_result(finish)

        try:
            packed = x if type(x) is PackedInput else self.pack(x)
            while True:
                if driver.controller.state is not State.RUNNING:
                    await driver.ready()
                if before_sending is not None:
                    before_sending()
                if packed.route not in (None, self._deployment.route):
                    packed = self.pack(packed.x)
                id, finished = next(driver.ids), loop.create_future()
                lent[:] = packed[0].block, self._block(for_result=True)
                inputs, results = (None if block is None else block.number for block in lent)
                record = request(id, inputs, results, len(in_flight))
                messages = [
                    Outgoing(rank, Data(id, (CALLER, chunk, 0)) if chunk else record, payload)
                    for chunk, payload in packed.items()
                    for rank in self._deployment.ranks_with(chunk, replica)
                ]
                driver.request(id, Mode.CALL, messages, on_finish)
                _, replies, error, _ = await finished
                if error is None:
                    (reply,) = replies.values()
                    reply.block = lent[1]
                    y = payloads.unpack_tree(reply)
                    size = sum(payload.nbytes for payload in (reply, *packed.values()))
                    self.admission.fit(size + sum(block.used for block in lent if block))
                    return y
                # In a sequence, some stages' state may have advanced.
                if not isinstance(error, StageLost) or before_sending is not None:
                    raise error
        finally:
            if finished is None or not finished.cancelled():
                leave()

    def _least_loaded(self) -> int:
        count, last = len(self._load), self._last_replica
        if count == 1:
            return 0
        turns = [(last + step) % count for step in range(1, count + 1)]
        self._last_replica = min(turns, key=self._load.__getitem__)
        return self._last_replica

    async def open_sequence(self) -> tuple[int, int]:
        """Its id and its replica. Past `max_sequences`, it waits for another to be released."""
        self.driver.check()
        if self._places is not None:
            what = f"the wait for one of the max_sequences={self._max_sequences} to close"
            async with deadlines.within(self.driver, self.timeout, what):
                await self._take_place(self._places)
        replica = self._least_loaded()
        self._load[replica] += 1
        return next(self._sequences), replica

    async def _take_place(self, places: AdmissionQueue) -> None:
        """The sequences that hold the places may stay open after the pipeline has ended."""
        ended = self.driver.start_task(self.driver.wait_until(lambda: False))
        entered = asyncio.ensure_future(places.enter())
        try:
            await asyncio.wait([ended, entered], return_when=asyncio.FIRST_COMPLETED)
            self.driver.check()
        except BaseException:
            if not entered.cancel():
                places.leave()
            raise
        finally:
            if not ended.cancel() and not ended.cancelled():
                ended.exception()

    def release_sequence(
        self, id: int, replica: int, sending: asyncio.Lock | None
    ) -> asyncio.Task[None] | None:
        """`sending` is held by the sequence's unsent calls, or is None if it has made none."""

        nothing = PackedInput({0: payloads.pack_tree(None)})

        async def release(sending: asyncio.Lock) -> None:
            async with sending:  # it follows the calls through the stages
                with contextlib.suppress(PipelineError):
                    await self._pass(lambda n, *_: m.Release(n, 0, id), nothing, (id, replica))

        self._load[replica] -= 1
        leave = self._places.leave if self._places else lambda: None
        if sending is None or self.driver.error is not None:
            leave()
            return None
        task = self.driver.start_task(release(sending))
        task.add_done_callback(lambda _: leave())
        return task
