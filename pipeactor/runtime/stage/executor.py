"""The interpreter of a plan: a loop over one stage's instructions.

Every message is sent and received whatever happens. After a failure the messages are empty, so the
failure spreads, everything in flight drains, and the ranks reach their vote. A gradient message
goes back even when it has no gradient in it: it also keeps an earlier stage from running far ahead.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pipeactor.compute.dispatch import InFlight
from pipeactor.core import trees
from pipeactor.core.failure import Failure
from pipeactor.core.trees import Flat
from pipeactor.plan.instructions import Plan, Recv, Run, Send
from pipeactor.plan.partition import Edge, Partition
from pipeactor.runtime.stage.session import Session
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.mailbox import AbortedError

_EMPTY = Payload(b"", [])

RunPass = Callable[[Run, list[Flat]], Sequence[Flat]]
"""From the trees that a pass reads to those that it writes. Each holds all its microbatches."""


class Executor:
    """Runs the plans of one request on one rank.

    Args:
        plain: The chunks that begin with a plain layer, which must get arrays as they were sent.
        borrow: Whether the trees that passes write stay unchanged until they have been pulled.
        in_flight: The programs that passes have not awaited. Another thread then does the sending,
            since that waits for the device.

    Attributes:
        targets: By an instruction's first microbatch, if the caller has sent any here.
        wholes: The arrays that the caller has sent whole, by chunk, or `CALLER` for the targets.
        draining: Whether this rank or another has failed. If this one has, `failure` says how.
    """

    def __init__(
        self,
        session: Session,
        plain: Collection[int],
        *,
        borrow: bool = True,
        in_flight: InFlight | None = None,
    ) -> None:
        self._session, self._plain, self._borrow = session, plain, borrow
        self.in_flight = in_flight
        self._trees: dict[tuple[Edge, int], Flat] = {}
        self.targets: dict[int, Flat] = {}
        self.wholes: dict[int, list[Any]] = {}
        self._given: dict[tuple[Edge, int], Flat] = {}
        self.failure: Failure | None = None
        self.draining = False
        self._sender: ThreadPoolExecutor | None = None
        self._sends: list[Future[None]] = []

    def load(self, batch: Payload, partition: Partition, stack: int = 1, first: int = 0) -> None:
        """Take the caller's trees: those of each edge to this stage, and then any targets.

        Each is a list by microbatch, from `first` on, or, if the batch gives their count, one tree
        that has them all.
        """
        session = self._session
        edges = partition.inputs_on(session.stage)
        try:
            for_jit = not any(edge.target in self._plain for edge in edges)
            count, columns, *wholes = trees.unflatten(session.comm.unpack(batch, for_jit=for_jit))
            self.wholes = dict(*wholes)
            for number, column in enumerate(columns):
                flats = (
                    _stacks(column, count, stack)
                    if count
                    else dict(enumerate(map(trees.flatten, column), first))
                )
                if number == len(edges):
                    self.targets = flats
                else:
                    self._given |= {(edges[number], index): x for index, x in flats.items()}
        except Exception as error:
            self.fail(error)
        self.deal()

    def deal(self) -> None:
        """Put the caller's trees where a plan reads them, once more."""
        self._trees |= self._given

    def run(self, plan: Plan, run_pass: RunPass, *, spans: bool = True) -> None:
        """With `spans`, each pass is recorded as one of a microbatch."""
        if self.in_flight is None:
            self._interpret(plan, run_pass, spans)
            return
        with ThreadPoolExecutor(1, "pipeactor-sender") as self._sender:
            self._interpret(plan, run_pass, spans)
        self._sender = None
        for finish in (self.in_flight.wait, *(send.result for send in self._sends)):
            self.attempt(finish)

    def send_later(self, send: Callable[..., None], *args: Any) -> None:
        """During `run`: call `send`, on the thread that sends. Its error is this rank's failure."""
        if self._sender is None:
            self.attempt(send, *args)
        else:
            self._sends.append(self._sender.submit(send, *args))

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Its result, or None once its error has become this rank's failure."""
        try:
            return function(*args)
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if self.in_flight is not None:
            try:
                self.in_flight.wait()
            except BaseException as earlier:
                error = earlier
        failure = self._session.fail(error)
        self.failure, self.draining = self.failure or failure, True
        self._trees.clear()

    def _interpret(self, plan: Plan, run_pass: RunPass, spans: bool) -> None:
        for each in plan.instructions[self._session.stage]:
            if isinstance(each, Recv):
                self._receive(each)
            elif isinstance(each, Send):
                tree = self._trees.pop((each.edge, each.microbatches[0]), None)
                self.send_later(self._send, each, tree)
            elif not self.draining:
                self.attempt(self._record if spans else self._run, each, run_pass)

    def _record(self, run: Run, run_pass: RunPass) -> None:
        recorder, first = self._session.recorder, run.microbatches[0]
        with recorder.span(run.kind.value, piece=run.chunk, microbatch=first) as span:
            if len(run.microbatches) > 1:
                span.detail["stack"] = len(run.microbatches)
            self._run(run, run_pass)

    def _run(self, run: Run, run_pass: RunPass) -> None:
        held, first = self._trees, run.microbatches[0]
        self._session.check_aborted()
        written = run_pass(run, [held.pop((edge, first)) for edge in run.reads])
        for edge, tree in zip(run.writes, written, strict=True):
            held[edge, first] = tree

    def _receive(self, recv: Recv) -> None:
        session, edge, indices = self._session, recv.edge, recv.microbatches
        rank, what = (
            session.stage_ranks[recv.peer],
            "gradients" if edge.is_gradient else "activations",
        )
        with session.recorder.span("wait", reason=what, microbatch=indices[0], source=rank):
            payload = session.comm.take(rank, session.scope, (*edge, indices[0]))
        if self.draining or not payload.skeleton:
            self.fail(AbortedError())
            return
        try:
            for_jit = edge.is_gradient or edge.target not in self._plain
            self._trees[edge, indices[0]] = session.comm.unpack(payload, for_jit=for_jit)
        except Exception as error:
            self.fail(error)

    def _send(self, send: Send, flat: Flat | None) -> None:
        session, payload = self._session, _EMPTY
        try:
            if flat is not None:
                payload = session.comm.pack(flat, borrow=self._borrow)
        finally:
            rank, tag = session.stage_ranks[send.peer], (*send.edge, send.microbatches[0])
            session.comm.send(rank, session.scope, tag, payload, alone=True)


def _stacks(joined: Any, count: int, size: int) -> dict[int, Flat]:
    """By first microbatch. Only a stack of several keeps the axis of microbatches."""
    skeleton, leaves = trees.flatten(joined)
    parts = {i: i if size == 1 else slice(i, i + size) for i in range(0, count, size)}
    return {
        first: Flat(skeleton, [a[part] if getattr(a, "ndim", 0) else a for a in leaves])
        for first, part in parts.items()
    }
