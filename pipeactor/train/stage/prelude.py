"""Runs the prelude: the layers up to the last plain one, which cannot be traced."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import Any

from pipeactor.compute.segments import Call
from pipeactor.core import trees
from pipeactor.core.trees import Flat
from pipeactor.plan.instructions import Run
from pipeactor.plan.steps import plan_prelude
from pipeactor.protocol.messages import Step
from pipeactor.runtime.stage.executor import Executor
from pipeactor.runtime.stage.session import Session
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.programs.chunk import TrainingChunk
from pipeactor.train.stage.passes import key_for
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.collectives.agreement import Vote
from pipeactor.transport.mailbox import AbortedError


class Prelude:
    """The model's first `length` layers.

    Attributes:
        states: Their new states after the last `run`. They count if the step that follows does.
    """

    def __init__(self, model: StageModel) -> None:
        plain = (index for index, layer in enumerate(model.summaries) if not layer.jit)
        self._model, self.length = model, max(plain, default=-1) + 1
        self.states: dict[int, Flat] = {}

    def run(
        self,
        session: Session,
        chunks: Mapping[int, TrainingChunk],
        step: Step,
        call: Call,
        batch: Payload,
    ) -> list[Any]:
        """Gives each microbatch's result, on the stage of the last plain layer."""
        model, results = self._model, []
        last = bisect.bisect_left(model.partition.bounds, self.length) - 1

        def forward(run: Run, inputs: list[Flat]) -> list[Flat]:
            chunk, index = chunks[run.chunk], step.first_microbatch + run.microbatches[0]
            key = key_for(model.keys, step, index) if chunk.wants_key else None
            session.recorder.open[-1].detail["plain"] = True
            y = chunk.prelude(inputs[0], call._replace(key=key))
            results.extend([] if run.writes else [trees.unflatten(y)])
            return [y] * len(run.writes)

        executor = Executor(session, model.plain_chunks)
        executor.load(batch, model.partition)
        executor.run(plan_prelude(model.partition, last, len(step.fractions)), forward)
        session.agree("all", Vote(["prelude"], None, executor.failure))
        if executor.draining:  # without a failure, so the caller has given the step up
            raise AbortedError
        self.states = {index: state for index, state in call.states.items() if index < self.length}
        return results
