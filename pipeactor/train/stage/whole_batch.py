"""A step of an analyzed batch on one rank: its early phase, its microbatches and its late phase.

If the loss is linear in its sums over the rows, the microbatches run once, forward and backward,
and the late phase only finishes the results. Otherwise they first run forward alone. The late
phase then differentiates the loss on the whole batch, and they run again, with its gradients.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeactor.compute.segments import Call
from pipeactor.core import trees
from pipeactor.core.signature import Abstract
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import Objective
from pipeactor.ir.rows.facts import RowSpan
from pipeactor.ir.rows.phases import Phase
from pipeactor.plan.instructions import Plan, Run
from pipeactor.plan.partition import Edge
from pipeactor.plan.schedules.actions import Kind
from pipeactor.plan.steps import ALL_ROWS, plan_once
from pipeactor.protocol.messages import Split, Step
from pipeactor.runtime.stage.executor import Executor
from pipeactor.runtime.stage.session import Session
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.programs.chunk import Gradients, Microbatch, OnReady, Substitute, TrainingChunk
from pipeactor.train.stage.analysis import StageAnalysis
from pipeactor.train.stage.losses import LossAccumulator
from pipeactor.train.stage.passes import Passes, key_for
from pipeactor.train.whole_batch.collector import Collector
from pipeactor.train.whole_batch.phase_functions import MicrobatchFunction, PhaseFunction
from pipeactor.transport.collectives import agreement
from pipeactor.transport.collectives.team import complete
from pipeactor.transport.mailbox import AbortedError

_EARLY, _LATE = ALL_ROWS, ALL_ROWS - 1
_NOTHING = trees.flatten([])


class WholeBatch:
    """One step. `call.states` gets the new states.

    Attributes:
        losses: The loss and the metrics, on the one replica of the one stage that reports them.
    """

    def __init__(
        self,
        session: Session,
        model: StageModel,
        chunks: Mapping[int, TrainingChunk],
        objective: Objective,
        analysis: StageAnalysis,
        step: Step,
        call: Call,
        executor: Executor,
    ) -> None:
        assert step.split is not None
        self._session, self._model, self._chunks, self._executor = session, model, chunks, executor
        self._analysis, self._phases, self._step, self._call = analysis, analysis.phases, step, call
        self._after = objective if analysis.assumptions.size else None
        self._split = Split(*step.split)
        self._two_phases = self._split.two_phases and call.train
        self._old_states = dict(call.states)
        self._collectors = {chunk: Collector(phases) for chunk, phases in self._phases.items()}
        self._early: dict[int, dict[int, Any]] = {chunk: {} for chunk in self._phases}
        self._collected: dict[int, list[Any]] = {}
        self._tails: dict[int, Microbatch | None] = {}
        self._seeds: dict[int, Gradients] = {}
        self.losses = LossAccumulator()

    def run(self, plan: Plan, begin: Callable[[], Mapping[tuple[int, int], OnReady]]) -> None:
        """`begin` is called before the passes that add to the gradients, and gives `on_ready`."""
        self.run_early()
        if self._two_phases:
            call = self._call._replace(states=dict(self._old_states), differentiate=False)
            self._executor.run(plan, _Passes(self, call, {}))
            self._run_late()
            self._executor.deal()
        self._executor.run(plan, _Passes(self, self._call, begin()))
        if not self._two_phases:
            self._run_late()

    def run_early(self) -> None:
        self._run_once("early", _EARLY, self._early_pass, backward=False)

    def part(self, chunk: int, index: int, call: Call) -> Substitute | None:
        """What the chunk computes for the stack that begins with this microbatch of the replica."""
        if (phases := self._phases.get(chunk)) is None:
            return None
        first, bounds = self._step.first_microbatch + index, self._split.bounds
        start = hoisted = _NOTHING
        if phases.program.positional or self._after is not None:
            starts = np.array(bounds[first : first + call.stack], np.int32)[:, None]
            start = trees.flatten([starts if call.stack > 1 else starts[0]])
        if phases.hoisted:
            hoisted = trees.flatten([self._early[chunk][value] for value in phases.hoisted])
        targets = self._executor.targets[index] if phases.loss is not None else _NOTHING
        seeded = phases.loss is not None and not self._split.two_phases
        size = bounds[first + 1] - bounds[first]
        options = phases, size, seeded, call.differentiate, self._after
        return Substitute(MicrobatchFunction, options, [targets, start, hoisted])

    def _spans(self, index: int, count: int) -> list[RowSpan]:
        first, bounds = self._step.first_microbatch + index, self._split.bounds
        pairs = itertools.pairwise(bounds[first : first + count + 1])
        return [RowSpan(start, stop - start, bounds[-1]) for start, stop in pairs]

    def _run_once(self, name: str, number: int, run_pass: Any, *, backward: bool) -> None:
        plans = self._analysis.plans
        if (name, backward) not in plans:
            plans[name, backward] = self._plan(name, number, backward)
        if (plan := plans[name, backward]) is not None:
            self._executor.run(plan, run_pass, spans=False)

    def _plan(self, name: str, number: int, backward: bool) -> Plan | None:
        """None if this stage has no part in the phase. Edges that carry nothing get no message."""
        partition, edges = self._model.partition, set[Edge]()
        own: dict[int, Phase] = {chunk: getattr(each, name) for chunk, each in self._phases.items()}
        if not any(
            p.computes or any((*p.reads, *p.writes, p.given, p.local)) for p in own.values()
        ):
            return None
        for chunk, phase in own.items() if self._after is None else ():
            pairs = [*zip(partition.into(chunk), phase.reads, strict=False)]
            pairs += zip(partition.out_of(chunk), phase.writes, strict=True)
            edges.update(edge for edge, values in pairs if values and edge.source != CALLER)
        carrying = dataclasses.replace(partition, edges=tuple(sorted(edges)))
        return plan_once(carrying, backward, number)

    def _compute(
        self, run: Run, name: str, arrays: list[Any], differentiate: bool
    ) -> tuple[list[Flat], list[Any]]:
        """A phase, on all that it reads. Gives the trees for the edges, and the local values."""
        phases, step = self._phases[run.chunk], self._step
        phase: Phase = getattr(phases, name)
        ins = [*itertools.chain(*phase.reads), *phase.given]
        if phase.computes or (differentiate and ins):
            chunk, facts = self._chunks[run.chunk], phases.analysis.facts
            key = key_for(self._model.keys, step, 0) if chunk.wants_key else None
            call = self._call._replace(
                states=dict(self._old_states), key=key, stack=1, differentiate=differentiate
            )
            active = (
                i for i, v in enumerate(ins) if facts[v].active and v in phases.differentiated
            )
            # Every replica has all the rows here, so only one adds to the weights' gradients.
            options = phases, name, differentiate and not self._session.replica
            part = Substitute(PhaseFunction, options, [], per_microbatch=False)
            with self._session.recorder.span("whole batch", piece=run.chunk):
                y, self._tails[run.chunk] = chunk.forward(
                    trees.flatten(arrays), tuple(active) * differentiate, call, part=part
                )
            *sent, local = trees.unflatten(y)
        else:
            at_hand = dict(zip(ins, arrays, strict=True))
            *sent, local = ([at_hand[v] for v in own] for own in (*phase.writes, phase.local))
        return [trees.flatten(own) for own in sent if own], local

    def _early_pass(self, run: Run, inputs: list[Flat]) -> list[Flat]:
        if (phases := self._phases.get(run.chunk)) is None:
            return []
        wholes, has_loss = self._executor.wholes, phases.loss is not None
        arrays = [*wholes.get(run.chunk, ()), *(a for flat in inputs for a in flat.leaves)]
        sent, local = self._compute(run, "early", arrays + wholes.get(CALLER, []) * has_loss, False)
        self._early[run.chunk] = dict(zip(phases.early.local, local, strict=True))
        return sent

    def _run_late(self) -> None:
        executor, collectors = self._executor, self._collectors
        if self._call.dry_run is not None:
            self._collected = {chunk: each.shapes() for chunk, each in collectors.items()}
        else:
            executor.attempt(self._gather)
        self._run_once("late", _LATE, self._late_pass, backward=self._two_phases)

    def _gather(self) -> None:
        """A replica that has failed takes part too, and so makes the others stop."""
        session, executor, collectors = self._session, self._executor, self._collectors
        own = None
        if not executor.draining:
            own = executor.attempt(lambda: [each.own() for each in collectors.values()])
        found: list[Any] = [own]
        if session.topology.replicas > 1 and any(p.collected for p in self._phases.values()):
            with session.recorder.span("reduce"):
                found = complete(agreement.all_gather(session.team("replicas"), own))
        if any(each is None for each in found):
            raise AbortedError
        for i, (chunk, collector) in enumerate(collectors.items()):
            self._collected[chunk] = collector.whole([each[i] for each in found])

    def _late_pass(self, run: Run, inputs: list[Flat]) -> list[Flat]:
        if (phases := self._phases.get(run.chunk)) is None:
            return []
        if run.kind is not Kind.FORWARD:
            return self._late_backward(run, inputs)
        collected, early = self._collected.pop(run.chunk), self._early[run.chunk]
        arrays = [*(array for flat in inputs for array in flat.leaves), *collected]
        arrays += map(early.__getitem__, phases.late.given[len(collected) :])
        sent, local = self._compute(run, "late", arrays, self._two_phases)
        if self._call.dry_run is None:
            self._finish(run.chunk, local)
        return sent

    def _finish(self, chunk: int, local: Sequence[Any]) -> None:
        weights, own = self._model.weights, self._analysis.chunks[chunk]
        result, *states = own.results
        source = iter(map(weights.placement.local, local))
        if self._phases[chunk].loss is not None:
            loss, counts = next(source), not own.weighs or np.asarray(next(source)) != 0
            y = result.fill(itertools.chain([loss, float(counts)], source))
            if self._session.replica == 0:
                self.losses.count(y)
        for index, layout in zip(self._chunks[chunk].group.stateful, states, strict=False):
            self._call.states[index] = weights.place_state(layout.fill(source), jit=True)

    def _late_backward(self, run: Run, inputs: list[Flat]) -> list[Flat]:
        phases, tail = self._phases[run.chunk], self._tails.pop(run.chunk, None)
        late, found = phases.late, {}
        if tail is not None:
            given: Gradients = {}
            starts = list(itertools.accumulate((len(own) for own in late.writes if own), initial=0))
            for start, flat in zip(starts, inputs, strict=False):
                given |= {start + i: gradient for i, gradient in trees.unflatten(flat).items()}
            losses = [0] * (phases.loss is not None)
            losses += range(len(late.local) - len(phases.analysis.terms), len(late.local))
            for i in losses:
                given[starts[-1] + i] = np.ones((), phases.analysis.avals[late.local[i]].dtype)
            given = {i: given[i] for i in tail.active if i in given}
            with self._session.recorder.span("whole batch", piece=run.chunk):
                found = self._chunks[run.chunk].backward(tail, given, False)
        starts = list(itertools.accumulate((len(own) for own in late.reads if own), initial=0))
        local = self._model.weights.placement.local
        self._seeds[run.chunk] = {
            i - starts[-1]: each if type(each) is Abstract else np.asarray(local(each))
            for i, each in found.items()
            if i >= starts[-1]
        }
        return [
            trees.flatten({i - start: each for i, each in found.items() if start <= i < stop})
            for start, stop in itertools.pairwise(starts)
        ]


class _Passes(Passes):
    """The passes of the microbatches, through the programs that the analysis has made."""

    def __init__(
        self, batch: WholeBatch, call: Call, on_ready: Mapping[tuple[int, int], OnReady]
    ) -> None:
        session, targets = batch._session, batch._executor.targets
        keys = batch._model.keys
        super().__init__(
            batch._chunks, keys, call, batch._step, targets, session.recorder, on_ready
        )
        self._batch, self._one_key = batch, batch._analysis.assumptions.one_key

    def __call__(self, run: Run, inputs: list[Flat]) -> list[Flat]:
        if self._batch._two_phases:  # so each pass occurs twice
            self._recorder.open[-1].detail["phase"] = 1 + self._call.differentiate
        return super().__call__(run, inputs)

    def _apply(
        self, run: Run, x: Flat, active: tuple[int, ...], call: Call, on_ready: OnReady | None
    ) -> tuple[list[Flat], Microbatch | None]:
        batch, index = self._batch, run.microbatches[0]
        if (part := batch.part(run.chunk, index, call)) is None:
            return super()._apply(run, x, active, call, on_ready)
        seeded = not run.writes and not batch._split.two_phases
        fuse = run.fused and run.fused is Kind.INPUT_GRAD if seeded else None
        y, microbatch = self._chunks[run.chunk].forward(x, active, call, None, fuse, on_ready, part)
        *sent, collected = trees.unflatten(y)
        if collected and call.dry_run is None and run.chunk not in batch._seeds:
            local = list(batch._model.weights.placement.each_local(collected))
            batch._collectors[run.chunk].add(local, batch._spans(index, 1)[0].size, call.stack)
        if fuse is not None and microbatch is not None:
            self._recorder.open[-1].detail["fused"] = True
        return list(map(trees.flatten, sent)), microbatch

    def _key(self, microbatch: int) -> Any:
        if not self._one_key:
            return super()._key(microbatch)
        return key_for(self._keys, self._step, 0, self._call.stack, same=True)

    def _seeds(self, run: Run, microbatch: Microbatch) -> Gradients:
        batch = self._batch
        if not (seeds := batch._seeds.get(run.chunk)):
            return {}
        start = sum(map(len, batch._phases[run.chunk].sent))
        spans, collector = batch._spans(run.microbatches[0], self._call.stack), batch._collectors
        part = functools.partial(collector[run.chunk].part, spans=spans)
        return {
            start + i: part(i, each) for i, each in seeds.items() if start + i in microbatch.active
        }
