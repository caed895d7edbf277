"""Sums gradients over tied weights and replicas, and hands the new weights back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pipeactor.compute import replica_slices
from pipeactor.compute.replica_slices import ReplicaSlice, ReplicaSlicePrograms
from pipeactor.core.sharding import split_axes, stays_on_device
from pipeactor.plan.instructions import Plan, Run
from pipeactor.plan.schedules.actions import Kind
from pipeactor.protocol.messages import Step
from pipeactor.runtime.stage import replication, ties
from pipeactor.runtime.stage.executor import Executor
from pipeactor.runtime.stage.session import Session
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.programs.chunk import OnReady, TrainingChunk
from pipeactor.train.stage.gradient_sum import GradientSum, Place, ReplicaSliceExchange
from pipeactor.transport.collectives.agreement import Vote


class Reducer:
    """A stage's reductions of gradients, for its trainable ties and the slots that it updates.

    The replicas sum by pulls on an accelerator, or if they divide the optimizer by
    `optimizer_slices`. On CPUs they otherwise use `all_reduce`, which has shared memory.
    """

    def __init__(
        self,
        session: Session,
        model: StageModel,
        accumulators: dict[int, Any],
        owned: Sequence[int],
        tied: Sequence[ties.Tie],
        optimizer_slices: Sequence[Sequence[ReplicaSlice]] | None,
    ) -> None:
        self._model, self._accumulators, self._owned, self._tied = model, accumulators, owned, tied
        weights, replicas = model.weights, session.topology.replicas
        self.is_sharded, self._replica = optimizer_slices is not None, session.replica
        self._maximized = [slot for slot in owned if weights.infos[slot].takes_maximum]
        self._exchange: ReplicaSliceExchange | None = None
        self._sum: GradientSum | None = None
        self._wants_whole = True
        self._totals: dict[Place, Any] = {}
        if self.is_sharded or (replicas > 1 and stays_on_device(weights.placement.device)):
            divided = optimizer_slices or self._even_slices(replicas)
            by_slot = dict(zip(owned, divided, strict=True))
            self._exchange = ReplicaSliceExchange(
                by_slot, weights, ReplicaSlicePrograms(model.context)
            )

    def _even_slices(self, replicas: int) -> list[list[ReplicaSlice]]:
        weights = self._model.weights
        shapes = [weights.infos[slot].shape for slot in self._owned]
        axes = [
            replica_slices.slicing_axis(shape, split_axes(weights.shardings[slot]), replicas)
            for slot, shape in zip(self._owned, shapes, strict=True)
        ]
        return replica_slices.divide(shapes, axes, replicas)

    def require_agreement(self, session: Session) -> None:
        """Replicas that sum in different ways would wait for each other for ever."""
        way = "by pulls" if self._exchange else "in host memory"
        claim = ["summing gradients", f"the sum {way} (see PIPEACTOR_STAY_ON_DEVICE)"]
        session.agree("replicas", Vote(claim))

    def begin(
        self,
        session: Session,
        step: Step,
        executor: Executor,
        plan: Plan,
        chunks: Mapping[int, TrainingChunk],
    ) -> dict[tuple[int, int], OnReady]:
        """Before a step's passes. Gives what they must call, by chunk and microbatch."""
        if self._exchange is None:
            return {}
        self._wants_whole = not self.is_sharded or step.mode == "grad"
        ours = self._sum = GradientSum(self._exchange, session.team("replicas"), self._accumulators)
        adding = (Kind.BACKWARD, Kind.WEIGHT_GRAD)
        runs = (each for each in plan.instructions[session.stage] if isinstance(each, Run))
        last = {run.chunk: run.microbatches[0] for run in runs if run.kind in adding}
        waits = [slot for chunk in last for slot in chunks[chunk].trained_slots]
        # A leaf that is tied across stages waits for their gradients, too.
        waits += [tie.slot for tie in self._tied]
        pending = Counter(waits)

        def on_ready(ready: list[int]) -> None:
            pending.subtract(ready)
            executor.send_later(ours.send, ours.bucket([s for s in ready if not pending[s]]))

        return dict.fromkeys(last.items(), on_ready)

    def discard(self) -> None:
        """After passes that all ranks will run again: take what the others have sent for them."""
        if self._sum is not None:
            self._sum.finish()

    def finish(self, session: Session, weight: float) -> None:
        """Once all ranks' passes have gone well: sum over the tied places and the replicas."""
        if self._tied or session.topology.replicas > 1:
            with session.recorder.span("reduce"):
                self._reduce(session)
        # Every total is divided by the weight later.
        for place in self._totals:
            if place[0] in self._maximized:
                self._totals[place] = self._totals[place] * weight
        for slot in () if self._sum and not self._wants_whole else self._maximized:
            self._accumulators[slot] = self._accumulators[slot] * weight

    def _reduce(self, session: Session) -> None:
        model, totals, team = self._model, self._accumulators, session.team("replicas")
        ties.collect_gradients(session, self._tied, model.weights, totals)
        if self._exchange and self._sum and self._wants_whole:
            self._exchange.all_gather(team, "totals", self._sum.finish(), totals)
        elif self._sum:
            self._totals = self._sum.finish()
        elif team.size > 1:
            summed = [slot for slot in self._owned if slot not in self._maximized]
            for op, slots in (("sum", summed), ("max", self._maximized)):
                if slots:
                    reduced = replication.reduce_arrays(team, [totals[s] for s in slots], op)
                    totals.update(zip(slots, reduced, strict=True))

    def totals(self) -> list[Any]:
        """For the optimizer, after `finish`."""
        if self.is_sharded:
            return list(self._totals.values())
        return [self._accumulators[slot] for slot in self._owned]

    def drop_totals(self) -> None:
        self._totals = {}

    def parameters(self) -> list[Any]:
        """Those that this rank's optimizer updates."""
        arrays, exchange = self._model.weights.arrays, self._exchange
        if exchange and self.is_sharded:
            return list(exchange.take(arrays, exchange.places(self._replica)).values())
        return [arrays[slot] for slot in self._owned]

    def set_parameters(self, session: Session, parameters: Sequence[Any]) -> None:
        """Put the updated `parameters()` in place, on all replicas."""
        arrays, exchange = self._model.weights.arrays, self._exchange
        if not (exchange and self.is_sharded):
            for slot, parameter in zip(self._owned, parameters, strict=True):
                arrays[slot] = parameter
            return
        with session.recorder.span("reduce"):
            ours = dict(zip(exchange.places(self._replica), parameters, strict=True))
            # The old ones are donated, and a recovery must find arrays if a peer is lost below.
            for (slot, number), parameter in ours.items():
                if exchange.replica_slices[slot][number].span is None:
                    arrays[slot] = parameter
            exchange.all_gather(session.team("replicas"), "weights", ours, arrays)
