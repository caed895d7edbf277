"""A step, a save and a restore: what each does before the rank votes, and after the decision."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeactor.compute.objective import LossAccumulator
from pipeactor.core.trees import Flat
from pipeactor.errors import CheckpointError
from pipeactor.protocol import messages as m
from pipeactor.protocol.commit import Prepared
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.collectives import agreement
from pipeactor.transport.collectives.agreement import Vote
from pipeactor.transport.collectives.team import complete
from pipeactor.transport.mailbox import AbortedError
from pipeactor.worker.checkpoints import Checkpoints
from pipeactor.worker.session import Session
from pipeactor.worker.training import PendingStep, Training


@dataclass
class StepTransaction:
    """Until the commit it changes only the gradient accumulators. Rank 0 reports the result."""

    session: Session
    request: m.Step
    batch: Payload
    training: Training
    _pending: PendingStep | None = None

    def prepare(self) -> Prepared:
        session, step, training = self.session, self.request, self.training
        losses, states = self._run_passes(step)
        if losses.weightless and step.stack > 1:  # a stack's sum cannot leave one out
            training.discard_passes(step)
            losses, states = self._run_passes(step._replace(stack=1))
        result: dict[str, Any] = {"loss": losses.loss, "aux": losses.mean_metrics()}
        if step.mode != "evaluate":
            training.reduce_gradients(session, losses.weight)
        if step.mode == "grad":
            result["grads"] = training.gradients(session, losses.weight)
        elif step.mode == "step":
            pending = training.prepare_update(session, states, losses.weight)
            self._pending = pending if pending.finite and math.isfinite(losses.loss) else None
            result["grad_norm"] = pending.grad_norm if losses.weight else 0.0
            result["skipped"] = self._pending is None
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
        if self.request.mode != "evaluate":
            self.training.drop_gradients()


@dataclass
class SaveTransaction:
    """Rank 0 looks after the folder, so the caller need not see it.

    Renaming the manifest can fail, so it is the last part of preparing, and leaves nothing to
    commit. An abort deletes the new files, unless they have become the checkpoint.
    """

    session: Session
    request: m.Save
    checkpoints: Checkpoints

    def prepare(self) -> Prepared:
        session, request, team = self.session, self.request, self.session.team("all")
        if session.rank == 0:
            self.checkpoints.begin(request)
        complete(agreement.barrier(team))
        complete(team.send(self.checkpoints.write(session, request), 0, "parts"))
        if session.rank == 0:
            parts = [complete(team.recv(rank, "parts")) for rank in range(team.size)]
            self.checkpoints.publish(request, parts)
        return Prepared()

    def commit(self) -> None:
        pass

    def abort(self) -> None:
        if self.session.rank == 0:
            self.checkpoints.discard(self.request)


@dataclass
class RestoreTransaction:
    """Every rank reads and checks its share, and holds it until the decision."""

    session: Session
    request: m.Restore
    checkpoints: Checkpoints
    _apply: Callable[[], None] | None = None

    def prepare(self) -> Prepared:
        session, vote, found = self.session, Vote(["restore"]), None
        try:
            found, self._apply = self.checkpoints.read(session, self.request)
            vote.value = found.revision
        except Exception as error:  # the lowest rank's error names the first leaf that is wrong
            vote.failure = session.fail(error)
        if len(set(session.agree("all", vote))) > 1 or found is None:
            raise CheckpointError(
                f"the ranks found different checkpoints in {self.request.folder}: either it is not "
                "the same folder for all, or another program has just saved into it"
            )
        return Prepared((found.revision, found.step, json.dumps(found.extra)))

    def commit(self) -> None:
        assert self._apply is not None
        self._apply()

    def abort(self) -> None:
        pass
