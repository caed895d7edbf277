"""The stage actor. Its event loop only moves messages; everything slow happens in `Jobs`."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

from pipeactor.core.topology import Topology
from pipeactor.protocol import messages as m
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.channel import Channel, Peer
from pipeactor.version import __version__
from pipeactor.worker.barrier import ShardBarrier
from pipeactor.worker.jobs import Jobs
from pipeactor.worker.process.output import Echo
from pipeactor.worker.process.watchdog import ParentWatchdog
from pipeactor.worker.process.world import World
from pipeactor.worker.profiling import inspection
from pipeactor.worker.profiling.recorder import Recorder
from pipeactor.worker.profiling.tracer import Tracer
from pipeactor.worker.session import Session, done

_LAST_WORDS_SECONDS = 0.2
_JOIN_SECONDS = 1.5


def versions() -> dict[str, str]:
    """What must match between a caller and its stages, since code travels as bytecode."""
    return {
        "protocol": str(m.PROTOCOL),
        "pipeactor": __version__,
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "jax": metadata.version("jax"),
        "jaxlib": metadata.version("jaxlib"),
    }


class Actor:
    """One rank. With a `shelf`, it lives in its caller's process."""

    _session: Session

    def __init__(
        self,
        rank: int,
        auth: SocketAuth,
        coordinator: str,
        *,
        shelf: Mapping[int, Any] | None = None,
        echo: Echo | None = None,
    ) -> None:
        self._rank, self._coordinator, self._echo = rank, coordinator, echo
        self._own_process = shelf is None
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._channel = Channel(auth, rank, self._on_message, self._on_lost)
        self._watchdog = ParentWatchdog(
            self._channel.context, auth, coordinator, self._join, self._fade
        )
        self._world = World(rank, auth.host, self._own_process)
        self._jobs = Jobs(self._world, {} if shelf is None else shelf)
        self._barrier, self._recorder = ShardBarrier(), Recorder()
        self._tracer: Tracer | None = None
        self._at_once: dict[type, Callable[[Message], None]] = {
            m.Data: self._on_data,
            m.Beat: self._barrier.on_beat,
            m.Credit: self._on_flow_control,
            m.Probe: self._on_flow_control,
            m.Connect: self._connect,
            m.Setup: self._on_setup,
            m.Inspect: self._inspect,
            m.Trace: self._trace,
            m.Verdict: lambda message: self._session.on_verdict(*message.record),
            m.Returned: lambda message: self._session.comm.mailbox.expect_no_more(*message.record),
            m.Shutdown: lambda message: self.end(message.record.reason),
        }

    async def serve(self) -> str:
        """Until the caller says to stop. Gives the reason, or "" for an orderly close."""
        try:
            return await self._ended
        finally:
            self._jobs.stop()
            if self._own_process:
                # The process is about to exit; a transfer server is not worth taking apart.
                self._world.stop()
            else:
                self._take_apart()

    @property
    def has_joined(self) -> bool:
        return self._watchdog.connected

    def end(self, reason: str) -> None:
        if not self._ended.done():
            self._ended.set_result(reason)

    def _take_apart(self) -> None:
        if hasattr(self, "_session"):
            self._session.comm.mailbox.abandon()
        self._watchdog.close()
        self._channel.close()
        self._channel.join(_JOIN_SECONDS)
        self._jobs.thread.join(_JOIN_SECONDS)

    def _join(self) -> None:
        inbox, heartbeat = self._channel.address
        hello = m.Hello(
            self._rank, versions(), inbox, heartbeat or "", socket.gethostname(), os.getpid()
        )
        self._channel.add_peers({m.CALLER: Peer(self._coordinator)})
        self._channel.send(m.CALLER, hello)

    def _fade(self, reason: str) -> None:
        # A `Shutdown` may still be on its way, on another connection.
        self._loop.call_later(_LAST_WORDS_SECONDS, self.end, reason)

    def _on_lost(self, peer: int, reason: str) -> None:
        if peer == m.CALLER:
            self._fade("the connection to the program that started this stage is lost")
        else:
            self._channel.send(m.CALLER, m.Lost(peer, f"seen from rank {self._rank}, {reason}"))

    def _on_message(self, message: Message) -> None:
        if (tracer := self._tracer) is not None:
            tracer.on_arrival(message)
        if handler := self._at_once.get(type(message.record)):
            handler(message)
        else:
            self._jobs.submit(self._session, message.record, message.payload)

    def _on_data(self, message: Message) -> None:
        assert message.payload is not None
        self._session.comm.mailbox.put(message.source, message.record.tag, message.payload)

    def _on_flow_control(self, message: Message) -> None:
        if (program := self._jobs.program) is not None:
            program.on_flow_control(message)

    def _inspect(self, message: Message) -> None:
        account = inspection.activity if message.record.stack else inspection.counters
        if hasattr(self, "_session"):
            self._channel.send(*done(message.record, account(self._session, self._jobs)))

    def _trace(self, message: Message) -> None:
        request = message.record
        answer: Any = time.perf_counter() if request.action == "clock" else None
        if request.action == "start" and hasattr(self, "_session"):
            self._tracer = Tracer(self._session, self._jobs)
        elif request.action == "stop" and self._tracer is not None:
            answer, self._tracer = self._tracer.stop(), None
        self._channel.send(*done(request, answer))

    def _connect(self, message: Message) -> None:
        request, channel = message.record, self._channel
        topology = Topology(*request.topology)
        # Within one host the caller's heartbeats are enough.
        watched = channel.auth.folder is None
        peers = {
            rank: Peer(inbox, heartbeat if watched else None)
            for rank, (inbox, heartbeat) in enumerate(request.addresses)
        }
        channel.heartbeat_timeout = request.heartbeat_timeout
        channel.begin_generation(
            request.generation, peers, [m.CALLER, *topology.peers(self._rank, "shards")]
        )
        if hasattr(self, "_session"):
            self._session.comm.mailbox.abandon()
        elif self._own_process:  # none of the user's code has run yet
            self._watchdog.end_process_with_it()
        self._session = Session(Communicator(channel, topology), self._barrier, self._recorder)
        if self._tracer is not None:
            self._tracer.session = self._session
        self._jobs.submit(self._session, request, None)
        channel.send(m.CALLER, m.Done(request.id))

    def _on_setup(self, message: Message) -> None:
        if message.record.tracing and self._tracer is None:
            self._tracer = Tracer(self._session, self._jobs)
        if self._echo is not None:
            self._echo.forward_to(
                lambda *line: self._channel.send(m.CALLER, m.Output(*line)),
                message.record.output_files,
            )
        self._jobs.submit(self._session, message.record, None)
