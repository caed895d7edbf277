"""`Training`, a rank's chunks, gradient accumulators and optimizer state."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.compute import dispatch, memory
from pipeactor.compute.programs import DryRun, Program
from pipeactor.compute.replacement import Replacement, put_in_place
from pipeactor.compute.segments import Call, Update
from pipeactor.core.failure import Failure, blame
from pipeactor.core.sharding import split_axes, stays_on_device
from pipeactor.core.trees import Flat
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.plan.steps import plan_step
from pipeactor.plan.strategy import ChunkSettings
from pipeactor.protocol.messages import Step
from pipeactor.runtime.stage import replication, ties
from pipeactor.runtime.stage.executor import Executor
from pipeactor.runtime.stage.session import Session
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.programs import buckets
from pipeactor.train.programs.chunk import OnReady, TrainingChunk
from pipeactor.train.stage.analysis import StageAnalyses, StaleAnalysisError
from pipeactor.train.stage.losses import LossAccumulator
from pipeactor.train.stage.optimizer_state import OptimizerState
from pipeactor.train.stage.passes import Passes
from pipeactor.train.stage.prelude import Prelude
from pipeactor.train.stage.reducer import Reducer
from pipeactor.train.stage.trained_leaves import trained_leaves
from pipeactor.train.stage.whole_batch import WholeBatch
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.collectives.agreement import Vote

logger = logging.getLogger("pipeactor")


class Outcome(NamedTuple):
    """The result of a rank's passes. It has no `losses` if any rank that it heard of has failed."""

    losses: LossAccumulator | None
    failure: Failure | None
    states: dict[int, Flat]


class StepScalars(NamedTuple):
    """What an update takes besides gradients. They are the same on all ranks."""

    weight: float
    loss: float
    optimizer_args: Mapping[str, bool | int | float]


class PendingStep(NamedTuple):
    """All that a step will change, if it commits. It must not if there is a `skip_reason`."""

    grad_norm: float
    skip_reason: str | None
    update: Any
    states: dict[int, Flat]


class Training:
    """Runs a step's passes, prepares its update, and applies it, as `StepTransaction` directs."""

    def __init__(self, session: Session, model: StageModel, config: TrainConfig) -> None:
        from pipeactor import optim

        self._model, self.config, self._sum_dtype = model, config, optim.sum_dtype
        weights, layout, last = model.weights, model.layout, model.partition.chunks - 1
        self._grad_accumulators: dict[int, Any] = {}
        """By slot. Empty while they would have to be zeroed."""
        self._trainable = [slot for slot, info in enumerate(weights.infos) if info.trainable]
        replicas = session.topology.replicas
        self._on_device = replicas > 1 and stays_on_device(weights.placement.device)
        self._prelude = Prelude(model)
        self.chunks = {
            chunk: TrainingChunk(
                layers,
                weights,
                model.context,
                config.objective if chunk == last else None,
                self._grad_accumulators,
                buckets.BUCKET_BYTES if self._on_device else None,
                self._prelude.length,
            )
            for chunk, layers in model.layers.items()
        }
        self.analyses = StageAnalyses(model, self.chunks, config.objective)
        # Shards launch in lockstep, and a plain layer reads its input at once.
        self._dispatch_ahead = (
            dispatch.is_ahead(weights.placement)
            and session.topology.shards == 1
            and all(loaded.jit for loaded in weights.layers.values())
        )
        self._zeros: dict[tuple[int, ...], Program] = {}
        self._warned_of: set[str] = set()
        shapes, slicings, parts = trained_leaves(layout)
        locations = [layout.locations(part)[-1] for part in parts]
        layer_stages = model.partition.layer_stages
        owners = [layer_stages[location.layer] for location in locations]
        self._owned = [weights.slot_at(*each) for each in locations if each.layer in weights.layers]
        tied = ties.find(layout, layer_stages, session.stage, weights, place=-1)
        self._ties = [tie for tie in tied if weights.infos[tie.slot].trainable]
        shardings: list[Any] = [weights.shardings[slot] for slot in self._owned]
        sharing = None
        if config.shard_optimizer and replicas > 1:
            axes = [split_axes(layout.leaves[part.leaf].spec) for part in parts]
            sharing = optim.Replicas(replicas, session.replica, axes)
        with blame("optimizer", argument=True), session.recorder.span("compile"):
            self.optimizer = optim.SplitOptimizer(
                config.optimizer,
                shapes,
                owners,
                session.stage,
                weights.placement,
                shardings,
                slicings,
                sharing,
            )
            self.optimizer.compile()
        if sharing and self.optimizer.replica_slices is None and session.rank == 0:
            logger.warning(
                "shard_optimizer has no effect, since the optimizer joins the tensors of several "
                "leaves, as optax.flatten does; every replica keeps all of its stage's state"
            )
        self.optimizer_state = OptimizerState(self.optimizer, weights)
        self._reducer = Reducer(
            session,
            model,
            self._grad_accumulators,
            self._owned,
            self._ties,
            self.optimizer.replica_slices,
        )

    def init_optimizer(self, session: Session) -> None:
        self._reducer.require_agreement(session)
        with blame("optimizer", argument=True), session.recorder.span("compile"):
            self.optimizer.init(self._reducer.parameters(), self._exchange(session))

    def replace(self, session: Session, changes: list[Replacement]) -> None:
        """On all ranks together: make `changes`, and have the optimizer follow the new weights."""
        slots = _keys_in(self._model.weights.arrays, changes)
        kept = _keys_in(self.optimizer.state, changes)
        put_in_place(changes)
        changed = {index for index, slot in enumerate(self._owned) if slot in slots}
        self.optimizer.follow(self._reducer.parameters, changed, kept, self._exchange(session))

    def drop_optimizer_state(self, session: Session) -> None:
        """Free all that a snapshot will replace, so that a recovery needs no more memory."""
        self.drop_gradients()
        self._reducer.require_agreement(session)
        with blame("optimizer", argument=True):
            self.optimizer.drop_state(self._exchange(session))

    def drop_gradients(self) -> None:
        self._grad_accumulators.clear()
        self._reducer.drop_totals()

    def discard_passes(self, step: Step) -> None:
        """On all ranks together, before they run the step's passes again."""
        if step.mode != "evaluate":
            self._reducer.discard()
        self.drop_gradients()

    def run_passes(
        self,
        session: Session,
        step: Step,
        batch: Payload,
        chunks: Mapping[int, Any] | None = None,
        dry_run: DryRun | None = None,
    ) -> Outcome:
        """Follow the step's plan to its end, even after a failure, since others count on it."""
        model, train = self._model, step.mode != "evaluate"
        plan = plan_step(model.partition, step.schedule, len(step.fractions), step.stack)
        for index, chunk in self.chunks.items():
            chunk.settings = ChunkSettings(*step.settings[index] if step.settings else ())
        # A trace's spans have to cover the device's work.
        ahead = self._dispatch_ahead and dry_run is None and session.recorder.on_span is None
        executor = Executor(
            session, model.plain_chunks, in_flight=dispatch.InFlight() if ahead else None
        )
        executor.load(batch, model.partition, step.stack)
        if train:
            executor.attempt(self._zero_missing_accumulators)
        call = self.call_for(step)._replace(dry_run=dry_run, in_flight=executor.in_flight)

        def begin() -> dict[tuple[int, int], OnReady]:
            return self._reducer.begin(session, step, executor, plan, self.chunks) if train else {}

        try:
            if step.split is not None:
                whole = self.whole_batch(session, step, call, executor)
                whole.run(plan, begin)
                losses: LossAccumulator | None = whole.losses
            else:
                arguments = model.keys, call, step, executor.targets, session.recorder, begin()
                executor.run(plan, passes := Passes(chunks or self.chunks, *arguments))
                losses = None if executor.draining else executor.attempt(passes.read_losses)
        finally:
            for chunk in self.chunks.values():
                chunk.end_step()
        return Outcome(None if executor.draining else losses, executor.failure, call.states)

    def call_for(self, step: Step) -> Call:
        train, states = step.mode != "evaluate", dict(self._model.weights.states)
        if step.prelude == "after":
            states |= self._prelude.states
        update = Update.REPLACE if train else Update.DROP
        return Call(states, None, train, update, stack=step.stack, prelude=step.prelude == "with")

    def whole_batch(
        self, session: Session, step: Step, call: Call, executor: Executor
    ) -> WholeBatch:
        assert step.split is not None
        analysis = self.analyses.kept[step.split[0]]
        if analysis.states != self.analyses.state_types():
            executor.fail(StaleAnalysisError())
        parts = self._model, self.chunks, self.config.objective
        return WholeBatch(session, *parts, analysis, step, call, executor)

    def run_prelude(self, session: Session, step: Step, batch: Payload) -> list[Any]:
        return self._prelude.run(session, self.chunks, step, self.call_for(step), batch)

    def merge_states(
        self, session: Session, step: Step, states: dict[int, Flat]
    ) -> dict[int, Flat]:
        """The replicas average the states of the layers that have seen only their own rows."""
        if not states or session.topology.replicas == 1:
            return states
        apart = (
            step.split is not None
            and self.analyses.kept[step.split[0]].assumptions.size is not None
        )
        apart = apart or (step.split is None and not step.is_whole)
        own = [i for i in states if apart or (i < self._prelude.length and step.prelude == "after")]
        return replication.merge_states(session.team("replicas"), states, self._model.weights, own)

    def reduce_gradients(self, session: Session, weight: float) -> None:
        """Give each leaf's owner the total of all its places and replicas."""
        self._reducer.finish(session, weight)

    def gradients(self, session: Session, weight: float) -> dict[int, Any] | None:
        """By layer, its tree of gradients, with a tied leaf's total at each of its places."""
        if session.replica != 0:
            return None
        weights = self._model.weights
        totals = {slot: self._grad_accumulators[slot] for slot in self._owned}
        totals |= ties.spread(session, self._ties, totals.__getitem__)

        def mean(slot: int) -> np.ndarray:
            total, dtype = weights.placement.on_host(totals[slot]), weights.infos[slot].dtype
            return np.asarray(
                np.asarray(total) / weight if weight else np.zeros(total.shape), dtype
            )

        gradients = {slot: mean(slot) for slot in totals}
        return {
            index: loaded.only({i: gradients.get(slot) for i, slot in loaded.slots.items()})
            for index, loaded in weights.layers.items()
        }

    def prepare_update(
        self, session: Session, states: dict[int, Flat], scalars: StepScalars
    ) -> PendingStep:
        weight, loss, optimizer_args = scalars
        with blame("optimizer", argument=True):
            programs = self.optimizer.programs_for(
                optimizer_args, lambda: session.recorder.span("compile")
            )
        if session.rank == 0:
            for name in sorted(programs.unread.intersection(optimizer_args) - self._warned_of):
                self._warned_of.add(name)
                logger.warning("the optimizer ignores optimizer_args[%r]", name)
        with session.recorder.span("update"):
            parameters, totals = self._reducer.parameters(), self._reducer.totals()
            exchange = self._exchange(session)
            update = self.optimizer.prepare(
                parameters, totals, weight, exchange, loss, optimizer_args
            )
            # The update overwrites the weights, so it must not run out of memory half-way.
            placement = self._model.weights.placement
            devices = placement.mesh.local_devices
            tied = sum(self._model.weights.arrays[tie.slot].nbytes for tie in self._ties)
            placement.ceiling.make_room(programs.scratch_bytes * len(devices) + tied)
            memory.require_room(devices, programs.scratch_bytes)
            reason = self._skip_reason(update, scalars, exchange)
        return PendingStep(update.grad_norm, reason, update, states)

    def _skip_reason(
        self, update: Any, scalars: StepScalars, exchange: Callable[[Any], list[Any]]
    ) -> str | None:
        """The same on all ranks."""
        if not scalars.weight:
            return "the whole batch has the weight zero"
        if self.optimizer.decides_on_non_finite:
            return None
        of_loss = None if math.isfinite(scalars.loss) else f"the loss is {scalars.loss}"
        if update.finite:
            return of_loss
        stage, leaf, is_handled = self.optimizer.examine(update, exchange)
        of_gradient = f"the gradient of {leaf} on stage {stage} is not finite"
        return None if is_handled else ", and ".join(filter(None, [of_loss, of_gradient]))

    def apply_update(self, session: Session, pending: PendingStep) -> None:
        weights = self._model.weights
        with session.recorder.span("update"):
            self.drop_gradients()
            parameters, zeroed = self.optimizer.apply(pending.update)
            pending.update.arrays.clear()  # the weights that arrive below take the gradients' room
            self._grad_accumulators.update(zip(self._owned, zeroed, strict=False))
            weights.states.update(pending.states)
        self._reducer.set_parameters(session, parameters)
        if self._ties:
            with session.recorder.span("reduce"):
                ties.share_values(session, self._ties, weights)
        # Ahead of the next step, which tries again and reports a failure. Shards must do it alike.
        if session.topology.shards == 1 and len(self._grad_accumulators) < len(self._trainable):
            with session.recorder.span("update"), contextlib.suppress(jax.errors.JaxRuntimeError):
                self._zero_missing_accumulators()

    def _exchange(self, session: Session) -> Callable[[Any], list[Any]]:
        return functools.partial(
            _exchange, session, "grid" if self._reducer.is_sharded else "stages"
        )

    def _zero_missing_accumulators(self) -> None:
        slots = tuple(slot for slot in self._trainable if slot not in self._grad_accumulators)
        if not slots:
            return
        if slots not in self._zeros:
            weights = self._model.weights
            infos = [weights.infos[slot] for slot in slots]
            self._zeros[slots] = Program(
                self._model.context,
                lambda: [jnp.zeros(info.shape, self._sum_dtype(info.dtype)) for info in infos],
                [weights.shardings[slot] for slot in slots],
            )
        self._grad_accumulators.update(zip(slots, self._zeros[slots]([]), strict=True))


def _keys_in(holder: Any, changes: Sequence[Replacement]) -> set[Any]:
    return {change.key for change in changes if change.holder is holder}


def _exchange(session: Session, team: str, values: Any) -> list[Any]:
    """Every member's scalars for the optimizer."""
    with session.recorder.span("reduce"):
        return session.agree(team, Vote(["optimizer"], values))
