"""The interpreter of a plan: a loop over one stage's instructions.

Every message is sent and received whatever happens. After a failure the messages are empty, so the
failure spreads, everything in flight drains, and the ranks reach their vote. A gradient message
goes back even when it has no gradient in it: it also keeps an earlier stage from running far ahead.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from pipeactor.core import trees
from pipeactor.core.failure import Failure
from pipeactor.core.trees import Flat
from pipeactor.plan.instructions import Plan, Recv, Run, Send
from pipeactor.plan.partition import Edge
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.mailbox import AbortedError
from pipeactor.worker.session import Session

_EMPTY = Payload(b"", [])

RunPass = Callable[[Run, int, list[Flat]], Sequence[Flat]]
"""From the trees that a pass over one microbatch reads to those that it writes."""


class Executor:
    """Runs one plan on one rank.

    Args:
        plain: The chunks that begin with a plain layer, which must get arrays as they were sent.
        borrow: Whether the trees that passes write stay unchanged until they have been pulled.

    Attributes:
        targets: By microbatch, if the caller has sent any here.
        draining: Whether this rank or another has failed. If this one has, `failure` says how.
    """

    def __init__(
        self, session: Session, plan: Plan, plain: Collection[int], *, borrow: bool = True
    ) -> None:
        self._session, self._plan, self._plain, self._borrow = session, plan, plain, borrow
        self._trees: dict[tuple[Edge, int], Flat] = {}
        self.targets: Sequence[Any] = ()
        self.failure: Failure | None = None
        self.draining = False

    def load(self, batch: Payload) -> None:
        """Take the caller's trees: those of each edge to this stage, and the targets."""
        session = self._session
        edges = self._plan.partition.inputs_on(session.stage)
        try:
            for_jit = not any(edge.target in self._plain for edge in edges)
            inputs, self.targets = trees.unflatten(session.comm.unpack(batch, for_jit=for_jit))
            for edge, microbatches in zip(edges, inputs, strict=True):
                self._trees |= {(edge, i): trees.flatten(x) for i, x in enumerate(microbatches)}
        except Exception as error:
            self.fail(error)

    def run(self, run_pass: RunPass) -> None:
        for instruction in self._plan.instructions[self._session.stage]:
            if isinstance(instruction, Recv):
                self._receive(instruction)
            elif isinstance(instruction, Send):
                self._send(instruction)
            elif not self.draining:
                self._run(instruction, run_pass)

    def fail(self, error: BaseException) -> None:
        failure = self._session.fail(error)
        self.failure, self.draining = self.failure or failure, True
        self._trees.clear()

    def _run(self, run: Run, run_pass: RunPass) -> None:
        session, held = self._session, self._trees
        try:
            for index in run.microbatches:
                with session.recorder.span(run.kind.value, piece=run.chunk, microbatch=index):
                    session.check_aborted()
                    written = run_pass(run, index, [held.pop((edge, index)) for edge in run.reads])
                for edge, tree in zip(run.writes, written, strict=True):
                    held[edge, index] = tree
        except BaseException as error:
            self.fail(error)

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
            flats = trees.separate(session.comm.unpack(payload, for_jit=for_jit), len(indices))
            for index, flat in zip(indices, flats, strict=True):
                self._trees[edge, index] = flat
        except Exception as error:
            self.fail(error)

    def _send(self, send: Send) -> None:
        session, edge, indices, payload = self._session, send.edge, send.microbatches, _EMPTY
        try:
            if not self.draining:
                flat = trees.join([self._trees.pop((edge, index)) for index in indices])
                payload = session.comm.pack(flat, borrow=self._borrow)
        except Exception as error:
            self.fail(error)
        rank = session.stage_ranks[send.peer]
        session.comm.send(rank, session.scope, (*edge, indices[0]), payload, alone=True)
