"""A rank's part in a survey, which finds out how a kind of batch can be split into microbatches."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeactor.core import pickling, signature, trees
from pipeactor.core.signature import Signature
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import Objective
from pipeactor.ir.rows.phases import Needs, Phases
from pipeactor.plan.instructions import Plan, Run
from pipeactor.plan.schedules.actions import Kind
from pipeactor.plan.steps import ALL_ROWS, plan_once
from pipeactor.protocol import messages as m
from pipeactor.protocol.events import Outgoing
from pipeactor.runtime.stage.executor import Executor
from pipeactor.runtime.stage.session import Session, done
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.programs.chunk import TrainingChunk
from pipeactor.train.programs.target_shapes import guess_targets
from pipeactor.train.whole_batch.survey import Findings, Note, Survey, Surveyor, Terms
from pipeactor.transport.codec.payload import Payload


class StaleSurveyError(Exception):
    """A layer's state has changed its shape or type, so the caller must have it surveyed again."""


class Surveyed(NamedTuple):
    """A stage after a survey. With `per_microbatch`, only the chunk with the loss has `phases`."""

    terms: Terms
    surveys: dict[int, Survey]
    phases: dict[int, Phases]
    states: dict[int, Signature]
    plans: dict[tuple[str, bool], Plan | None]
    """Those of the early and late phases, by name and by whether they have a backward pass."""


class Report(NamedTuple):
    """A stage's answer. Its `needs` of the batch are by chunk, or `CALLER` for the targets."""

    findings: Findings
    needs: dict[int, Needs]
    guessed: Flat | None = None


class StageSurveys:
    """The surveys that the caller may still refer to, by their numbers."""

    def __init__(
        self, model: StageModel, chunks: Mapping[int, TrainingChunk], objective: Objective
    ) -> None:
        self._model, self._objective, last = model, objective, model.partition.chunks - 1
        self._surveyors = {
            index: Surveyor(chunk.group, objective if index == last else None)
            for index, chunk in chunks.items()
        }
        self._stateful = [index for chunk in chunks.values() for index in chunk.group.stateful]
        self.kept: dict[int, Surveyed] = {}

    def state_types(self) -> dict[int, Signature]:
        return {i: signature.split(self._model.weights.states[i])[0] for i in self._stateful}

    def run(self, session: Session, request: m.SurveyBatch, payload: Payload) -> Outgoing:
        """Answers with this rank's failure, if any, and its pickled `Report`."""
        model, terms = self._model, Terms(*request.terms)
        found, states = Surveyed(terms, {}, {}, self.state_types(), {}), model.weights.states
        needs: dict[int, Needs] = {}
        findings: list[Findings] = []
        guessed: list[Flat | None] = [None]

        def forward(run: Run, notes: list[Note]) -> list[Any]:
            surveyor, edges = self._surveyors[run.chunk], len(run.writes)
            if request.guess and not edges:
                if all(note.whole for note in notes):
                    y = surveyor.output(notes, states, terms.train)
                    with model.context.placement.tracing():
                        guessed[0] = guess_targets(self._objective, y.fill(y.abstract()))
                return []
            if terms.size and edges:
                return surveyor.pass_on(notes, states, terms.train, edges)
            targets = None if edges else _opened(executor.targets[ALL_ROWS])
            found.surveys[run.chunk] = surveyor.survey(notes, targets, states, terms, edges)
            return found.surveys[run.chunk].notes

        def backward(run: Run, asked: list[Needs]) -> list[Any]:
            if request.guess or run.chunk not in found.surveys:
                return [Needs()] * len(run.writes)
            phases = found.phases[run.chunk] = found.surveys[run.chunk].phases(asked)
            findings.insert(0, found.surveys[run.chunk].findings(asked))
            *own, of_targets = phases.needs
            if not run.reads:
                needs[CALLER] = of_targets
            if terms.size:
                return [Needs()] * len(run.writes)
            if len(own) > len(run.writes):
                needs[run.chunk] = own.pop(0)
            return own

        def visit(run: Run, inputs: list[Flat]) -> list[Flat]:
            made = (forward if run.kind is Kind.FORWARD else backward)(run, [*map(_opened, inputs)])
            return [trees.flatten(pickling.dumps(each)) for each in made]

        with session.recorder.span("compile" if request.first_step else "load"):
            executor = Executor(session, (), borrow=False)
            executor.load(payload, model.partition, first=ALL_ROWS)
            executor.run(plan_once(model.partition, True, ALL_ROWS), visit, spans=False)
        self.kept = {n: each for n, each in self.kept.items() if n in request.keep}
        self.kept[request.number] = found
        report = Report(functools.reduce(Findings.plus, findings, Findings()), needs, *guessed)
        return done(request, (executor.failure, pickling.dumps(report)))


def _opened(flat: Flat) -> Any:
    return pickling.loads(trees.unflatten(flat))
