"""The caller's side of the protocol, as a state machine: events go in, and commands come out.

A transaction is a two-phase commit. Each rank does everything that can fail, and votes. The
controller decides once all have voted, which makes the caller the one place where a step counts.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeactor.core.failure import Failure
from pipeactor.core.topology import Topology
from pipeactor.errors import PipelineClosed, PipelineError, StageLost
from pipeactor.protocol import events as e
from pipeactor.protocol import messages as m
from pipeactor.protocol import resizing
from pipeactor.protocol.events import Command, Mode, Outgoing
from pipeactor.protocol.roster import Roster
from pipeactor.transport.codec.wire import Message


class State(enum.Enum):
    """The states of a pipeline, from its start to its end."""

    STARTING = enum.auto()
    RUNNING = enum.auto()
    DIAGNOSING = enum.auto()
    """A rank is lost. Others that are lost before its exit code is known share its restart."""
    RECOVERING = enum.auto()
    """Only the recovery's own requests are sent."""
    FAILED = enum.auto()
    CLOSED = enum.auto()


TRANSITIONS: dict[State, dict[type, State]] = {
    State.STARTING: {e.Ready: State.RUNNING, e.RankLost: State.DIAGNOSING},
    State.RUNNING: {e.RankLost: State.DIAGNOSING, e.Resize: State.RECOVERING},
    State.DIAGNOSING: {e.Diagnosed: State.RECOVERING},  # with no way on, it gives up
    State.RECOVERING: {e.Ready: State.RUNNING, e.RankLost: State.DIAGNOSING},
    State.FAILED: {e.Close: State.CLOSED},
    State.CLOSED: {},
}
"""An event that a state does not list leaves it as it is.

Where another number of stages is a way on, `GiveUp` leads to RECOVERING instead.
"""
for _state in (State.STARTING, State.RUNNING, State.DIAGNOSING, State.RECOVERING):
    TRANSITIONS[_state] |= {e.GiveUp: State.FAILED, e.Close: State.CLOSED}


@dataclass(slots=True)
class _Open:
    """A request that has yet to end. A transaction is voting, and once `aborted` cannot commit."""

    mode: Mode
    awaited: set[int]
    replies: dict[int, Any] = field(default_factory=dict)
    error: BaseException | None = None
    aborted: bool = False
    unanimous: bool = True


class Controller:
    """Decides what the caller sends, when a request ends, and whether a transaction commits.

    Attributes:
        generation: Raised by each restart. Messages of earlier ones are ignored.
        error: The latest loss, or what has ended the pipeline.
        lost: The ranks that are lost and not yet replaced.
        undone: Why the latest `Resize` has been taken back, if it has.
    """

    def __init__(self, topology: Topology, generation: int) -> None:
        self.state, self.generation = State.STARTING, generation
        self.roster = Roster(topology.size)
        self.error: PipelineError | None = None
        self.lost: set[int] = set()
        self._topology = topology
        self._restarts = self._attempts = 0
        self._min_stages: int | None = None
        self._earlier_stages: int | None = None
        """What to go back to, while a `Resize` is under way."""
        self.undone: PipelineError | None = None
        self._moves: dict[int, int] = {}
        self._open: dict[int, _Open] = {}
        self._handlers: dict[type, Callable[[Any], list[Command]]] = {
            Message: self._on_message,
            e.Request: self._on_request,
            e.Cancelled: self._on_cancelled,
            e.RankLost: self._on_lost,
            e.Diagnosed: self._on_diagnosed,
            e.Ready: self._on_ready,
            e.Resize: self._on_resize,
            e.GiveUp: self._on_give_up,
            e.Close: self._on_close,
        }

    def handle(self, event: Any) -> list[Command]:
        return self._handlers[type(event)](event)

    def fresh_error(self) -> PipelineError:
        """A copy of `error`, so that the tracebacks of many callers do not pile up on one."""
        assert self.error is not None
        return copy_of(self.error)

    def _move(self, event: Any) -> bool:
        """Follow the event's transition, if this state has one."""
        following = TRANSITIONS[self.state].get(type(event))
        self.state = following or self.state
        return following is not None

    # Requests and transactions.

    def _on_request(self, request: e.Request) -> list[Command]:
        id, mode, messages, by_recovery = request
        state = self.state
        if mode is Mode.POLL:
            reachable = set() if state is State.CLOSED else self.roster.members.keys() - self.lost
            messages = [message for message in messages if message.to in reachable]
        elif state is State.DIAGNOSING:  # it is about to fail with the diagnosis
            self._open[id] = _Open(mode, set())
            return []
        elif state in (State.FAILED, State.CLOSED) or by_recovery != (state is State.RECOVERING):
            return [e.Finish(id, {}, self.fresh_error())]
        if not messages:
            return [e.Finish(id, {})]
        self._open[id] = _Open(mode, {message.to for message in messages})
        return list(messages)

    def _on_message(self, message: Message) -> list[Command]:
        source, generation, record, payload, _ = message
        if type(record) is m.Hello:
            return self._on_hello(record)
        if generation != self.generation:
            return []
        if type(record) is m.Lost:
            return self._on_lost(e.RankLost(*record))
        if (request := self._open.get(record.id)) is None:
            return []
        request.awaited.discard(source)
        failed = type(record) is m.Failed
        if failed:
            request.error = request.error or Failure(*record.failure).error()
        else:
            request.replies[source] = payload
            request.unanimous &= record.commit
        if (
            not request.awaited
            or request.mode is Mode.CALL
            or (failed and request.mode is Mode.ASK)
        ):
            return self._finish(record.id)
        return self._abort(record.id) if failed else []

    def _on_cancelled(self, event: e.Cancelled) -> list[Command]:
        request = self._open.get(event.id)
        if request is not None and request.mode is Mode.POLL:
            return self._finish(event.id)
        return self._abort(event.id)

    def _abort(self, id: int) -> list[Command]:
        """Ranks may be waiting for the one that has failed, and would never vote."""
        request = self._open.get(id)
        if request is None or request.mode is not Mode.TRANSACTION or request.aborted:
            return []
        request.aborted = True
        return self._to_all(m.Abort(id))

    def _finish(self, id: int) -> list[Command]:
        request, commit = self._open[id], False
        commands: list[Command] = []
        if request.mode is Mode.TRANSACTION:
            commit = request.unanimous and request.error is None and not request.aborted
            commands += self._abort(id) if request.error else []
            commands += self._to_all(m.Decision(id, commit))
        elif request.mode is Mode.CALL and request.error:
            commands += self._to_all(m.Abort(id))  # later stages may hold inputs for it
        del self._open[id]
        return [*commands, e.Finish(id, request.replies, request.error, commit)]

    def _to_all(self, record: Any) -> list[Command]:
        return [Outgoing(rank, record) for rank in sorted(self.roster.members)]

    def _fail_all(self, error: PipelineError) -> list[Command]:
        self.error, ended, self._open = error, self._open, {}
        return [e.Finish(id, request.replies, copy_of(error)) for id, request in ended.items()]

    # Membership and recovery.

    def _on_hello(self, hello: m.Hello) -> list[Command]:
        if self.state is State.CLOSED:
            return [e.Refuse(hello, "")]
        if hello.rank >= self._topology.size and hello.rank in self._moves:  # it was on its way
            return [e.Refuse(hello, "", self._moves.pop(hello.rank))]
        reason = self.roster.admit(hello)
        return [e.Refuse(hello, f"refused: {reason}") if reason else e.Admit(hello)]

    def _on_lost(self, event: e.RankLost) -> list[Command]:
        if self.state is State.CLOSED or event.rank not in range(self._topology.size):
            return []
        self.lost.add(event.rank)
        return [e.Diagnose(*event)] if self._move(event) else []

    def _on_diagnosed(self, event: e.Diagnosed) -> list[Command]:
        if self._attempts == self._restarts:
            error = event.error
            if self.state is not State.DIAGNOSING:
                return []
            return self._shrink(error, ()) or self._go_back(error, ()) or self._end(error)
        if not self._move(event):
            return []
        # The shards of a stage replica are one JAX world, so they are replaced together.
        ranks = sorted({r for rank in self.lost for r in self._topology.peers(rank, "shards")})
        self.roster.strike(ranks)
        self.lost.clear()
        self.generation += 1
        self._attempts += 1
        recover = e.Recover(ranks, event.error, self._attempts, self._restarts)
        return [recover, *self._fail_all(event.error)]

    def _on_ready(self, event: e.Ready) -> list[Command]:
        if self.state is State.STARTING:
            self._restarts, self._min_stages = event
        if self._move(event):
            self._earlier_stages, self._moves = None, {}
        return []

    def _on_give_up(self, event: e.GiveUp) -> list[Command]:
        error, gone = event
        if self.state is not State.RECOVERING:
            return self._end(error)
        return (
            self._go_back(error, gone)
            or (self._shrink(error, gone) if gone else [])
            or self._end(error)
        )

    def _end(self, error: PipelineError) -> list[Command]:
        return self._fail_all(error) if self._move(e.GiveUp(error)) else []

    # Another number of stages.

    def _on_resize(self, event: e.Resize) -> list[Command]:
        if not self._move(event):
            return []
        self._earlier_stages, self.undone = self._topology.stages, None
        error = StageLost(f"resize() has replaced the ranks of {self._earlier_stages} stages")
        return self._reshape(event.stages, error, (), requested=True)

    def _go_back(self, error: PipelineError, gone: Sequence[int]) -> list[Command]:
        stages, self._earlier_stages = self._earlier_stages, None
        if stages is None:
            return []
        self.undone = error
        return self._reshape(stages, error, gone)

    def _shrink(self, error: PipelineError, gone: Sequence[int]) -> list[Command]:
        topology = self._topology
        stages = len(resizing.left(topology, {*self.lost, *gone})) // topology.replicas
        if self._min_stages is None or stages < self._min_stages:
            return []
        return self._reshape(stages, error, gone)

    def _reshape(
        self, stages: int, error: PipelineError, gone: Sequence[int], *, requested: bool = False
    ) -> list[Command]:
        old, members, lost = self._topology, sorted(self.roster.members), {*self.lost, *gone}
        self._topology = new = Topology(stages, old.replicas, old.shards)
        self._moves = resizing.moves(old, new, lost)
        self.state, self.roster, self.lost = State.RECOVERING, Roster(new.size), set()
        self.generation += 1
        reshape = e.Reshape(new, members, dict(self._moves), sorted(lost), error, requested)
        self._moves = {rank: to for rank, to in self._moves.items() if rank not in members}
        return [reshape, *self._fail_all(error)]

    def _on_close(self, event: e.Close) -> list[Command]:
        if not self._move(event):
            return []
        closed = PipelineClosed("the pipeline is closed")
        return [*self._fail_all(closed), *self._to_all(m.Shutdown())]


def copy_of(error: PipelineError) -> PipelineError:
    duplicate = copy.copy(error)
    duplicate.__cause__ = error.__cause__
    return duplicate
