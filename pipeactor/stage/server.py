"""Puts a rank together: the actor, its sockets, its compute thread and its watchdog."""

from __future__ import annotations

import asyncio
import os
import socket
import threading
from collections.abc import Mapping
from typing import Any

from pipeactor.core.topology import CALLER
from pipeactor.launch.output import Echo
from pipeactor.protocol import messages as m
from pipeactor.protocol.roster import versions
from pipeactor.stage.actor import Actor
from pipeactor.stage.handlers import Handlers
from pipeactor.stage.inspection import Inspector
from pipeactor.stage.jobs import Job, Jobs
from pipeactor.stage.watchdog import ParentWatchdog
from pipeactor.stage.world import World
from pipeactor.transport.channel import Peer
from pipeactor.transport.codec.payload import pack_tree
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.channel import SocketChannel

_SPIN_SECONDS = 0.001
_JOIN_SECONDS = 1.5


class RankServer:
    """Serves one rank. With a `shelf`, it lives in its caller's process."""

    def __init__(
        self,
        rank: int,
        auth: SocketAuth,
        coordinator: str,
        *,
        shelf: Mapping[int, Any] | None = None,
        echo: Echo | None = None,
    ) -> None:
        self._coordinator, self._echo, self._own_process = coordinator, echo, shelf is None
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._channel = channel = SocketChannel(
            auth, m.RECORDS, rank, self._on_message, self._on_lost
        )
        if self._own_process:  # threads of one process would only take the GIL from each other
            channel.spin_seconds = _SPIN_SECONDS
        self.watchdog = ParentWatchdog(channel.context, auth, coordinator, self._join, self.end)
        self._world = World(rank, auth.host, self._own_process, channel.bulk)
        self._actor = Actor(channel, Jobs(Handlers(self._world, {} if shelf is None else shelf)))
        self._thread = threading.Thread(
            target=self._actor.jobs.work, name="pipeactor-compute", daemon=True
        )
        self._inspector = Inspector(self._actor, channel, self._thread)
        self._actor.at_once |= {
            m.Move: self._move,
            m.Setup: self._on_setup,
            m.Inspect: self._inspector.inspect,
            m.Trace: self._inspector.trace,
            m.Rejoin: self._rejoin,
            m.Shutdown: lambda message: self.end(message.record.reason),
        }
        self.next_rank: int | None = None
        """The rank that the process is to serve afresh, once this one has ended."""
        self._thread.start()

    async def serve(self) -> str:
        """Until the caller says to stop. Gives the reason, or "" for an orderly close."""
        try:
            return await self._ended
        finally:
            self._actor.stop()
            if self._own_process:  # it is about to exit, so nothing else is worth taking apart
                self._world.stop()
            else:
                self.watchdog.close()
                self._channel.close()
                self._channel.bulk.join(_JOIN_SECONDS)
                self._thread.join(_JOIN_SECONDS)

    def end(self, reason: str) -> None:
        if not self._ended.done():
            self._ended.set_result(reason)

    def _rejoin(self, message: Message) -> None:
        self.next_rank = message.record.rank
        self.end("")

    def _join(self) -> None:
        channel, (inbox, heartbeat) = self._channel, self._channel.address
        host, pid = socket.gethostname(), os.getpid()
        channel.add_peers({CALLER: Peer(self._coordinator)})
        channel.send(CALLER, m.Hello(channel.rank, versions(), inbox, heartbeat or "", host, pid))

    def _on_message(self, message: Message) -> None:
        if (tracer := self._inspector.tracer) is not None:
            tracer.on_arrival(message)
        if self._own_process and self._actor.session is None and type(message.record) is m.Connect:
            self.watchdog.end_process_with_caller()  # none of the user's code has run yet
        self._actor.on_message(message)

    def _on_lost(self, peer: int, reason: str) -> None:
        if peer == CALLER:
            self.watchdog.report("the connection to the program that started this stage is lost")
        else:
            self._actor.on_lost(peer, reason)

    def _move(self, message: Message) -> None:
        channel, request = self._channel, message.record
        channel.generation = message.generation  # the `Connect` that begins it comes next
        if channel.auth.movable:
            channel.auth.host = self._world.host = request.host
            channel.listen()
        channel.send(CALLER, m.Done(request.id), pack_tree(tuple(channel.address)))

    def _on_setup(self, message: Message) -> None:
        request, session = message.record, self._actor.session
        if request.tracing:
            self._inspector.start_tracing()
        if self._echo is not None:
            self._echo.forward_to(
                lambda *line: self._channel.send(CALLER, m.Output(*line)), request.output_files
            )
        assert session is not None
        self._actor.jobs.submit(Job(session, request))
