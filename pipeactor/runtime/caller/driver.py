"""Runs the `Controller` on an event loop: it feeds it events, and carries out its commands."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from pipeactor.core.failure import PickledError
from pipeactor.core.topology import Topology
from pipeactor.errors import PipelineError
from pipeactor.launch.base import Fleet
from pipeactor.launch.waiting import until
from pipeactor.protocol import events as e
from pipeactor.protocol import messages as m
from pipeactor.protocol.controller import Controller, State
from pipeactor.protocol.events import Finish, Mode, Outgoing
from pipeactor.runtime.caller.coalescing import CallCoalescer
from pipeactor.runtime.caller.supervision import Supervision
from pipeactor.transport.channel import Channel, Peer
from pipeactor.transport.codec.payload import Payload, pack_tree, unpack_tree
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.sockets import descriptors

logger = logging.getLogger("pipeactor")

_LEAVE_SECONDS = 2.0
_WAKE_SECONDS = 0.5

MakeRecord = Callable[[int, int], Any]
"""From a request's id and a rank to the record for that rank."""


class Driver:
    """The caller's connection to its ranks: `ask`, `transaction`, and `request` beneath both.

    Attributes:
        recover: Set it to carry out a `Recover` or `Reshape` command.
        on_stuck: Set it to hear of rank programs that can only wait.
        make_graph: Set it to answer `NeedGraph`.
    """

    recover: Callable[[e.Recover | e.Reshape], Coroutine[Any, Any, None]]
    on_stuck: Callable[[int, m.Stuck], None]
    make_graph: Callable[[bytes], bytes]

    def __init__(self, topology: Topology, fleet: Fleet, heartbeat_timeout: float) -> None:
        self.topology, self.fleet, self.ranks = topology, fleet, range(topology.size)
        self.controller = Controller(topology, secrets.randbits(48))
        self.ids = itertools.count()
        self.channel: Channel = fleet.open_channel(self._on_message, self._on_lost)
        self.channel.generation = self.controller.generation
        self.channel.heartbeat_timeout = heartbeat_timeout
        self._supervision = Supervision(topology, fleet)
        self._loop = asyncio.get_running_loop()
        self._coalescer = CallCoalescer(self._send)
        self._on_finish: dict[int, Callable[[Finish], None]] = {}
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._retiring = False
        """While the launcher ends the processes of an earlier grid, which are no ranks any more."""
        self._recovery: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        fleet.on_exit = self._on_exit
        self._wake_loop()

    def _wake_loop(self) -> None:
        """A loop sleeps through a Ctrl-C that hits another thread, or comes as it goes to sleep."""
        self._waking = self._loop.call_later(_WAKE_SECONDS, self._wake_loop)

    # Events and commands.

    def handle(self, event: Any) -> None:
        controller = self.controller
        state = controller.state, controller.generation
        for command in controller.handle(event):
            match command:
                case Outgoing():
                    self._coalescer.send(command)
                case Finish():
                    self._on_finish.pop(command.id)(command)
                case e.Admit(hello):
                    self.channel.add_peers({hello.rank: Peer(hello.inbox, hello.heartbeat)})
                    self.channel.watch(hello.rank)
                    self._changed.set()
                case e.Refuse(hello, _, int(rank)):
                    self.channel.refuse(hello.inbox, m.Rejoin(rank))
                case e.Refuse(hello, reason):
                    if reason:
                        logger.warning("%s", controller.roster.refusals[-1])
                    self.channel.refuse(hello.inbox, m.Shutdown(reason))
                case e.Diagnose():
                    self.start_task(self._diagnose(command))
                case e.Recover() | e.Reshape():
                    self._begin_recovery(command)
        if (controller.state, controller.generation) != state:
            self._changed.set()

    def _send(self, outgoing: Outgoing) -> None:
        # A rank waits for a decision by its id, so no order matters.
        kind = type(record := outgoing.record)
        more = kind is m.Infer and record.more
        self.channel.send(*outgoing, unordered=kind is m.Decision, more=more)

    def _on_message(self, message: Message) -> None:
        if type(message.record) is m.Output:
            self._supervision.on_output(message.source, message.record)
        elif type(message.record) is m.Stuck:
            self.on_stuck(message.source, message.record)
        elif type(message.record) is m.NeedGraph:
            # On the loop, a long trace would hold up other calls, and every deadline.
            threading.Thread(
                target=self._send_graph, args=(message,), name="pipeactor-trace", daemon=True
            ).start()
        elif not self._retiring:
            for each in (messages := self._coalescer.received(message)):
                self.handle(each)
            if len(messages) > 1:
                self._coalescer.expect(len(messages))

    def _send_graph(self, message: Message) -> None:
        def send(answer: Payload) -> None:
            if self.error is None:
                self.channel.send(message.source, m.SendGraph(message.record.id), answer)

        assert message.payload is not None
        try:
            answer = pack_tree(self.make_graph(unpack_tree(message.payload)))
        except BaseException as error:
            answer = pack_tree(tuple(PickledError.of(error)))
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(send, answer)

    def _on_lost(self, rank: int, reason: str) -> None:
        self.handle(e.RankLost(rank, reason))

    def _on_exit(self, rank: int) -> None:
        def report() -> None:
            # Otherwise it has been replaced meanwhile.
            if generation == self.controller.generation and not self._retiring:
                self._on_lost(rank, "its process ended")

        generation = self.controller.generation
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(report)

    async def _diagnose(self, command: e.Diagnose) -> None:
        self.handle(e.Diagnosed(await self._supervision.diagnose(*command)))

    def _begin_recovery(self, command: e.Recover | e.Reshape) -> None:
        self._coalescer.flush()  # they belong to the generation that ends here
        if self._recovery is not None:
            self._recovery.cancel()
        if isinstance(command, e.Reshape):
            self._dismiss_all(command)
        for rank in command.ranks if isinstance(command, e.Recover) else ():
            self.channel.dismiss(
                rank, m.Shutdown(f"rank {rank} was given up as lost, and replaced")
            )
            self._supervision.forget(rank)
        self.channel.generation = self.controller.generation
        self._recovery = self.start_task(self.recover(command))

    def _dismiss_all(self, command: e.Reshape) -> None:
        for rank in command.members:
            record: Any = m.Shutdown(f"rank {rank} was given up as lost" * (rank in command.gone))
            if rank in command.moves and not self.fleet.starts_ranks:
                record = m.Rejoin(command.moves[rank])
            self.channel.dismiss(rank, record)
        self.topology, self.ranks = command.topology, range(command.topology.size)
        self._supervision = Supervision(self.topology, self.fleet)
        self._retiring = self.fleet.starts_ranks

    async def resize_fleet(self, command: e.Reshape) -> None:
        try:
            descriptors.make_room(command.topology.size)
            await self.fleet.resize(command.topology, command.moves, command.gone)
            await asyncio.sleep(0)  # for the last reports of the processes that have ended
        finally:
            self._retiring &= command.topology is not self.topology

    # Requests.

    def request(
        self, id: int, mode: Mode, messages: Sequence[Outgoing], on_finish: Callable[[Finish], None]
    ) -> None:
        """Send now. `on_finish` is called when the ranks are done, whether or not anyone waits."""
        self._on_finish[id] = on_finish
        by_recovery = self._recovery is not None and asyncio.current_task() is self._recovery
        self.handle(e.Request(id, mode, messages, by_recovery))

    async def ask(
        self,
        record: MakeRecord,
        ranks: Iterable[int] | None = None,
        payload: Callable[[int], Payload] | None = None,
        *,
        mode: Mode = Mode.ASK,
        on_commit: Callable[[dict[int, Any]], None] | None = None,
    ) -> dict[int, Any]:
        """The answers of these ranks, by default all. Raises the first failure."""
        id, future = next(self.ids), self._loop.create_future()

        def on_finish(finish: Finish) -> None:
            try:
                if finish.error is not None:
                    raise finish.error
                answers = _unpacked(finish)
                if finish.committed and on_commit is not None:
                    on_commit(answers)
            except BaseException as error:
                if not future.done():
                    future.set_exception(error)
            else:
                if not future.done():
                    future.set_result(answers)

        ranks = self.ranks if ranks is None else ranks
        messages = [Outgoing(rank, record(id, rank), payload and payload(rank)) for rank in ranks]
        messages.reverse()  # the first stage starts at once, and may take the core that sends
        self.request(id, mode, messages, on_finish)
        del messages  # they may hold a whole model
        try:
            return await future
        except asyncio.CancelledError:
            self.handle(e.Cancelled(id))
            raise

    async def transaction(
        self,
        record: MakeRecord,
        payload: Callable[[int], Payload] | None = None,
        on_commit: Callable[[dict[int, Any]], None] | None = None,
    ) -> dict[int, Any]:
        """`ask` all ranks for a change, which they make if, and only if, `on_commit` is called."""
        return await self.ask(record, None, payload, mode=Mode.TRANSACTION, on_commit=on_commit)

    def poll(
        self, record: MakeRecord, seconds: float, ranks: Iterable[int] | None = None
    ) -> asyncio.Future[dict[int, Any]]:
        """`ask` ranks that may be stuck or lost, at once, for the answers that come in time."""
        id, future = next(self.ids), self._loop.create_future()
        timer = self._loop.call_later(seconds, self.handle, e.Cancelled(id))

        def on_finish(finish: Finish) -> None:
            timer.cancel()
            if not future.done():
                future.set_result(_unpacked(finish))

        ranks = self.ranks if ranks is None else ranks
        self.request(id, Mode.POLL, [Outgoing(rank, record(id, rank)) for rank in ranks], on_finish)
        return future

    # Waiting and ending.

    @property
    def error(self) -> PipelineError | None:
        """What has ended the pipeline for good, if anything has."""
        over = self.controller.state in (State.FAILED, State.CLOSED)
        return self.controller.error if over else None

    @property
    def is_recovering(self) -> bool:
        return self.controller.state in (State.DIAGNOSING, State.RECOVERING)

    def check(self) -> None:
        if self.error is not None:
            raise self.controller.fresh_error()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a change in the controller's state or roster. Raises if the pipeline ends."""
        while self.error is None and not condition():
            self._changed.clear()
            await self._changed.wait()
        self.check()

    async def ready(self) -> None:
        """Wait for the end of a recovery. Raises if the ranks can never be used again."""
        await self.wait_until(lambda: self.controller.state is State.RUNNING)

    def start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """A task that `close` cancels and waits for."""
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        """Ends within about 5 s, whatever the ranks do. Cancelling the wait does not stop it."""
        if self._closing is None:
            self.handle(e.Close())
            self._closing = self._loop.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        def staying() -> list[int]:
            return sorted(set(self.channel.connected()) - self.controller.lost)

        self._waking.cancel()
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        try:
            if not await until(lambda: not staying(), _LEAVE_SECONDS):
                logger.warning("ranks %s did not leave in %g s", staying(), _LEAVE_SECONDS)
        finally:
            try:
                # A rank whose sockets have closed is only a moment from its end.
                orderly = not (self.channel.connected() or self.controller.roster.missing())
                await self.fleet.close(0.5 if orderly else 0.0)
            finally:
                self.channel.close()
        await asyncio.gather(*tasks, return_exceptions=True)


def _unpacked(finish: Finish) -> dict[int, Any]:
    return {
        rank: finish.replies[rank] and unpack_tree(finish.replies[rank])
        for rank in sorted(finish.replies)
    }
