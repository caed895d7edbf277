"""The stage actor. It only routes messages; everything slow happens in `Jobs`."""

from __future__ import annotations

from collections.abc import Callable

from pipeactor.core.failure import Failure
from pipeactor.core.topology import CALLER, Topology
from pipeactor.protocol import commit
from pipeactor.protocol import messages as m
from pipeactor.runtime.stage.barrier import ShardBarrier
from pipeactor.runtime.stage.graph_requests import GraphRequests
from pipeactor.runtime.stage.recorder import Recorder
from pipeactor.runtime.stage.session import Session
from pipeactor.stage.jobs import Job, Jobs
from pipeactor.transport.channel import Channel, Peer
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.records import Credit, Data, Probe


class Actor:
    """One rank's end of the protocol. It has a `session` from its first `Connect` on.

    `at_once` has the handlers of the records that do not wait for the compute thread.
    """

    def __init__(self, channel: Channel, jobs: Jobs) -> None:
        self.channel, self.jobs = channel, jobs
        self.session: Session | None = None
        self.barrier, self.recorder = ShardBarrier(), Recorder()
        self.graphs = GraphRequests(channel)
        self.at_once: dict[type, Callable[[Message], None]] = {
            m.Connect: self._connect,
            m.BarrierSignal: self.barrier.on_signal,
            m.SendGraph: self.graphs.on_answer,
        }

    def on_message(self, message: Message) -> None:
        """From any thread."""
        session, record = self.session, message.record
        kind = type(record)
        if kind in m.TIMELESS:
            self.at_once[kind](message)
        elif session is None or message.generation != session.comm.generation:
            return  # left over from before a restart
        elif kind is Data:
            session.comm.deliver(message)
        elif kind is m.Decision:
            commit.on_decision(session.comm, record)
        elif kind is m.Abort:
            session.comm.mailbox.abort(record.id)
        elif kind is m.Returned:
            session.comm.mailbox.expect_no_more(*record)
        elif kind is Credit or kind is Probe:
            if (program := self.jobs.handlers.program) is not None:
                program.on_flow_control(message)
        elif kind in self.at_once:
            self.at_once[kind](message)
        else:
            self.jobs.submit(Job(session, record, message.payload))

    def on_lost(self, peer: int, reason: str) -> None:
        self.channel.send(CALLER, m.Lost(peer, f"seen from rank {self.channel.rank}, {reason}"))

    def stop(self) -> None:
        """Give up the work that is under way."""
        self.jobs.stop()
        self.graphs.stop()
        self.barrier.mailbox.abandon()
        if self.session is not None:
            self.session.comm.abandon()

    def _connect(self, message: Message) -> None:
        request, channel, earlier = message.record, self.channel, self.session
        topology, answer = Topology(*request.topology), m.Done(request.id)
        peers = {rank: Peer(*address) for rank, address in enumerate(request.addresses)}
        keep = [CALLER, *topology.peers(channel.rank, "shards")]
        channel.heartbeat_timeout = request.heartbeat_timeout
        try:
            channel.begin_generation(message.generation, peers, keep)
        except Exception as error:
            channel.send(CALLER, m.Failed(request.id, Failure.of(error, channel.rank, topology)))
            return
        comm = Communicator(channel, topology, earlier and earlier.comm.device)
        self.session = Session(comm, self.barrier, self.recorder, self.graphs)
        if earlier is not None:
            earlier.comm.abandon()
        self.jobs.submit(Job(self.session, request))
        channel.send(CALLER, answer)
