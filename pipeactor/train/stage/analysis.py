"""A rank's part in finding out how a kind of batch can be split into microbatches."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeactor.core import pickling, signature, trees
from pipeactor.core.signature import Signature
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import Objective, guess_targets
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
from pipeactor.train.whole_batch.chunk_analysis import (
    AbstractTree,
    Assumptions,
    ChunkAnalysis,
    ChunkAnalyzer,
    Findings,
)
from pipeactor.transport.codec.payload import Payload


class StaleAnalysisError(Exception):
    """A layer's state has changed its shape or type, so the caller must have it analyzed again."""


class StageAnalysis(NamedTuple):
    """A stage's analyzed chunks. With `per_microbatch`, there is only the one with the loss."""

    assumptions: Assumptions
    chunks: dict[int, ChunkAnalysis]
    phases: dict[int, Phases]
    states: dict[int, Signature]
    plans: dict[tuple[str, bool], Plan | None]
    """Those of the early and late phases, by name and by whether they have a backward pass."""


class StageFindings(NamedTuple):
    """A stage's answer. Its `needs` of the batch are by chunk, or `CALLER` for the targets."""

    findings: Findings
    needs: dict[int, Needs]
    guessed: Flat | None = None


class StageAnalyses:
    """The analyses that the caller may still refer to, by their numbers."""

    def __init__(
        self, model: StageModel, chunks: Mapping[int, TrainingChunk], objective: Objective
    ) -> None:
        self._model, self._objective, last = model, objective, model.partition.chunks - 1
        self._analyzers = {
            index: ChunkAnalyzer(chunk.group, objective if index == last else None)
            for index, chunk in chunks.items()
        }
        self._stateful = [index for chunk in chunks.values() for index in chunk.group.stateful]
        self.kept: dict[int, StageAnalysis] = {}

    def state_types(self) -> dict[int, Signature]:
        return {i: signature.split(self._model.weights.states[i])[0] for i in self._stateful}

    def run(self, session: Session, request: m.AnalyzeBatch, payload: Payload) -> Outgoing:
        """Answers with this rank's failure, if any, and its pickled `StageFindings`."""
        model, assumptions = self._model, Assumptions(*request.assumptions)
        found, states = (
            StageAnalysis(assumptions, {}, {}, self.state_types(), {}),
            model.weights.states,
        )
        needs: dict[int, Needs] = {}
        findings: list[Findings] = []
        guessed: list[Flat | None] = [None]

        def forward(run: Run, notes: list[AbstractTree]) -> list[Any]:
            analyzer, edges = self._analyzers[run.chunk], len(run.writes)
            if request.guess and not edges:
                if all(note.whole for note in notes):
                    y = analyzer.output(notes, states, assumptions.train)
                    with model.context.placement.tracing():
                        guessed[0] = guess_targets(self._objective, y.fill(y.abstract()))
                return []
            if assumptions.size and edges:
                return analyzer.pass_on(notes, states, assumptions.train, edges)
            targets = None if edges else _opened(executor.targets[ALL_ROWS])
            found.chunks[run.chunk] = analyzer.analyze(notes, targets, states, assumptions, edges)
            return found.chunks[run.chunk].notes

        def backward(run: Run, asked: list[Needs]) -> list[Any]:
            if request.guess or run.chunk not in found.chunks:
                return [Needs()] * len(run.writes)
            phases = found.phases[run.chunk] = found.chunks[run.chunk].phases(asked)
            findings.insert(0, found.chunks[run.chunk].findings(asked))
            *own, of_targets = phases.needs
            if not run.reads:
                needs[CALLER] = of_targets
            if assumptions.size:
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
        report = StageFindings(
            functools.reduce(Findings.plus, findings, Findings()), needs, *guessed
        )
        return done(request, (executor.failure, pickling.dumps(report)))


def _opened(flat: Flat) -> Any:
    return pickling.loads(trees.unflatten(flat))
