"""A step on one rank: what it does before the rank votes, and after the decision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pipeactor.core.trees import Flat
from pipeactor.protocol import messages as m
from pipeactor.protocol.commit import Prepared
from pipeactor.runtime.stage.session import Session
from pipeactor.train.stage.losses import LossAccumulator
from pipeactor.train.stage.training import PendingStep, StepScalars, Training
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.collectives.agreement import Vote
from pipeactor.transport.mailbox import AbortedError


@dataclass
class StepTransaction:
    """A step as a transaction.

    Until the commit it changes only the gradient accumulators. Rank 0 reports the result.
    """

    session: Session
    request: m.Step
    batch: Payload
    training: Training
    _pending: PendingStep | None = None

    def prepare(self) -> Prepared:
        session, step, training = self.session, self.request, self.training
        if step.prelude == "only":
            results = training.run_prelude(session, step, self.batch)
            return Prepared({"outputs": results} if results and session.shard == 0 else None, False)
        losses, states = self._run_passes(step)
        if losses.weightless and losses.weight and step.stack > 1:  # a stack cannot leave one out
            training.discard_passes(step)
            losses, states = self._run_passes(step._replace(stack=1))
        result: dict[str, Any] = {"loss": losses.loss, "aux": losses.mean_metrics()}
        if step.mode != "evaluate":
            training.reduce_gradients(session, losses.weight)
        if step.mode == "grad":
            result["grads"] = training.gradients(session, losses.weight)
        elif step.mode == "step":
            scalars = StepScalars(losses.weight, losses.loss, step.optimizer_args)
            states = training.merge_states(session, step, states)
            pending = training.prepare_update(session, states, scalars)
            self._pending = None if pending.skip_reason else pending
            result["grad_norm"] = pending.grad_norm if losses.weight else 0.0
            result["skip_reason"] = pending.skip_reason
        speaks = session.replica == session.shard == 0 and (
            session.stage == 0 or step.mode == "grad"
        )
        return Prepared(result if speaks else None, self._pending is not None)

    def _run_passes(self, step: m.Step) -> tuple[LossAccumulator, dict[int, Flat]]:
        """Raises the same StageError on every rank, or gives them all the same totals."""
        session, value = self.session, None
        ours, failure, states = self.training.run_passes(session, step, self.batch)
        if session.shard == 0 and ours and (ours.metrics or ours.weightless):
            value = (ours.total, ours.weight, ours.metrics and tuple(ours.metrics), ours.weightless)
        with session.recorder.span("reduce"):
            values = session.agree("all", Vote(["step"], value, failure))
        if ours is None:  # without a failure, so the caller has given the step up
            raise AbortedError
        losses = LossAccumulator()
        for total, weight, metrics, weightless in filter(None, values):
            losses.add(LossAccumulator(total, weight, metrics and Flat(*metrics), weightless))
        return losses, states

    def commit(self) -> None:
        assert self._pending is not None
        self.training.apply_update(self.session, self._pending)

    def abort(self) -> None:
        if self.request.mode != "evaluate" and self.request.prelude != "only":
            self.training.drop_gradients()
