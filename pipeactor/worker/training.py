"""A training step as a transaction.

The ranks run their actions, then max-reduce their status. Only if all is well do they combine
gradients and prepare the update, which changes nothing. The caller then decides, so that
`step_count` is right at once even when the step is cancelled.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pipeactor.compute.chunk import TrainingChunk
from pipeactor.compute.objective import LossAccumulator, Objective
from pipeactor.compute.programs import Program
from pipeactor.core import trees
from pipeactor.core.failure import Blame, Failure, blame
from pipeactor.errors import StageError
from pipeactor.plan.lower import Turn, turns
from pipeactor.protocol.messages import CALLER, Failed, Step
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.collectives import agreement
from pipeactor.transport.collectives.agreement import Vote
from pipeactor.transport.collectives.team import complete
from pipeactor.worker import replication, ties
from pipeactor.worker.executor import Executor
from pipeactor.worker.session import Session, done
from pipeactor.worker.stage_model import StageModel


class TrainConfig(NamedTuple):
    objective: Objective
    optimizer: Any
    schedule: str
    chunks: int | None


class Training:
    def __init__(self, session: Session, model: StageModel, train_config: TrainConfig) -> None:
        from pipeactor.compute import optimizer

        self._model, self._train_config, self._sum_dtype = model, train_config, optimizer.sum_dtype
        weights, catalog = model.weights, model.catalog
        self._accumulators: dict[int, Any] = {}
        """By slot. Empty while they would have to be zeroed."""
        self._trainable = [slot for slot, info in enumerate(weights.infos) if info.trainable]
        self._ties = [name for name, (first, *_) in catalog.ties.items() if first.trainable]
        last = len(model.chunk_stages) - 1
        self.chunks = {
            chunk: TrainingChunk(
                layers,
                weights,
                model.context,
                train_config.objective if chunk == last else None,
                self._accumulators,
            )
            for chunk, layers in model.layers.items()
        }
        self._zeros: dict[tuple[int, ...], Program] = {}
        self.trained, shapes = catalog.trained()
        owners = [catalog.layer_stages[info.layer] for info in self.trained]
        self._owned = [
            weights.layers[info.layer].slots[info.position]
            for info, owner in zip(self.trained, owners, strict=True)
            if owner == session.stage
        ]
        shardings: list[Any] = [weights.shardings[slot] for slot in self._owned]
        with blame("optimizer", argument=True):
            self.optimizer = optimizer.SplitOptimizer(
                train_config.optimizer, shapes, owners, session.stage, weights.placement, shardings
            )

    def start_optimizer(self, session: Session) -> None:
        self._accumulators.clear()  # a step that a restart cut short has added to them
        with blame("optimizer", argument=True), session.recorder.span("compile"):
            session.barrier.beat()
            self.optimizer.init(self._parameters(), lambda values: self._exchange(session, values))
            self.optimizer.compile()

    def _parameters(self) -> list[Any]:
        return [self._model.weights.arrays[slot] for slot in self._owned]

    def _exchange(self, session: Session, values: Any, failure: Failure | None = None) -> list[Any]:
        team = session.stages
        with session.recorder.span("reduce"):
            vote = Vote(["optimizer"], values, failure)
            gathered = complete(agreement.agree(team, team.new_tag(), vote))
        session.barrier.beat()
        return gathered

    def zero_missing_accumulators(self) -> None:
        slots = tuple(slot for slot in self._trainable if slot not in self._accumulators)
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
        self._accumulators.update(zip(slots, self._zeros[slots]([]), strict=True))

    def step(self, session: Session, step: Step, payload: Payload) -> None:
        """Only rank 0 answers, except that gradients come from every stage."""
        answers = session.speaks_for_stage and (session.stage == 0 or step.mode == "grad")
        update = None
        try:
            executor, losses = self._run(session, step, payload)
            result: dict[str, Any] = {"loss": losses.loss, "aux": losses.mean_metrics()}
            if step.mode != "evaluate":
                self._combine_gradients(session)
            if step.mode == "grad":
                result["grads"] = self._gradients(session, losses.weight)
            elif step.mode == "step":
                update = self._prepare(session, executor, losses, result)
            reply = done(step, result) if answers else None
        except StageError as error:  # every rank has this same one
            failure = Failure.of(error, session.rank, session.topology)
            reply = done(step)._replace(record=Failed(step.id, failure))
        if answers and reply is not None:
            session.comm.tell(CALLER, reply.record, reply.payload)
        if session.wait_for_verdict() and update is not None:
            self._apply(session, *update)
        elif step.mode != "evaluate":
            self._accumulators.clear()

    def executor(
        self, session: Session, chunks: Mapping[int, TrainingChunk], step: Step, payload: Payload
    ) -> Executor:
        """It must be run even if the batch cannot be read, since the other ranks count on it."""
        inputs = targets = ()
        failure = None
        try:
            with session.barrier.together():
                inputs, targets = self._batch(session, payload)
                if step.mode != "evaluate":
                    self.zero_missing_accumulators()
        except Exception as error:
            failure = Failure.of(error, session.rank, session.topology)
        executor = Executor(session, self._model, chunks, step, inputs, targets)
        executor.failure, executor.draining = failure, failure is not None
        return executor

    def _run(
        self, session: Session, step: Step, payload: Payload
    ) -> tuple[Executor, LossAccumulator]:
        executor = self.executor(session, self.chunks, step, payload)
        executor.run(self.turns(session, len(step.shares)))
        return executor, self._agree(session, executor)

    def turns(self, session: Session, microbatches: int) -> tuple[Turn, ...]:
        if not microbatches:  # a replica may get no rows
            return ()
        name, chunks = self._train_config.schedule, self._train_config.chunks
        return turns(name, session.topology.stages, microbatches, chunks, session.stage)

    def _batch(self, session: Session, payload: Payload) -> Any:
        plain = 0 in self.chunks and self.chunks[0].begins_plain
        return trees.unflatten(session.comm.unpack(payload, for_jit=not plain))

    def _agree(self, session: Session, executor: Executor) -> LossAccumulator:
        """Raises the same StageError on every rank, or gives them all the same accumulators."""
        team, ours = session.everyone, executor.losses
        counts = session.shard == 0 and ours.metrics is not None
        value = (ours.total, ours.weight, *ours.metrics) if counts and ours.metrics else None
        with session.recorder.span("reduce"):
            values = complete(
                agreement.agree(team, team.new_tag(), Vote(["step"], value, executor.failure))
            )
        losses = LossAccumulator()
        try:
            for total, weight, skeleton, leaves in filter(None, values):
                losses.add(LossAccumulator(total, weight, trees.Flat(skeleton, leaves)))
        except Blame as error:  # the replicas' metrics differ in shape, as every rank has just seen
            raise team.failure(error).error()  # noqa: B904 - it brings its own cause
        return losses

    def _combine_gradients(self, session: Session) -> None:
        model, accumulators = self._model, self._accumulators
        if not self._ties and session.replicas.size == 1:
            return
        with session.recorder.span("reduce"):
            ties.collect_gradients(session, model.catalog, model.weights, self._ties, accumulators)
            if session.replicas.size > 1:
                totals = replication.sum_arrays(
                    session.replicas, [accumulators[s] for s in self._owned]
                )
                accumulators.update(zip(self._owned, totals, strict=True))

    def _gradients(self, session: Session, weight: float) -> dict[int, Any] | None:
        """By layer, its tree of gradients, with a tied leaf's total at each of its places."""
        if session.replica != 0:
            return None
        weights = self._model.weights
        totals = {slot: weights.placement.local(self._accumulators[slot]) for slot in self._owned}
        totals |= ties.spread(session, self._model.catalog, weights, self._ties, totals.__getitem__)
        gradients = {
            slot: np.asarray(np.asarray(total) / (weight or 1.0), weights.infos[slot].dtype)
            for slot, total in totals.items()
        }
        return {
            index: loaded.only({i: gradients.get(slot) for i, slot in loaded.slots.items()})
            for index, loaded in weights.layers.items()
        }

    def _prepare(
        self, session: Session, executor: Executor, losses: LossAccumulator, result: dict[str, Any]
    ) -> tuple[Any, dict[int, trees.Flat]] | None:
        states, failure = executor.states, None
        if states and session.replicas.size > 1:
            try:
                states = replication.merge_states(session.replicas, states, self._model.weights)
            except (ValueError, TypeError) as error:  # the replicas' states differ in shape
                failure = Failure.of(error, session.rank, session.topology)
        accumulators = [self._accumulators[slot] for slot in self._owned]
        session.barrier.beat()
        with session.recorder.span("update"):
            pending = self.optimizer.prepare(
                self._parameters(),
                accumulators,
                losses.weight,
                lambda values: self._exchange(session, values, failure),
            )
        usable = pending.finite and math.isfinite(losses.loss)
        result.update(grad_norm=pending.grad_norm if losses.weight else 0.0, skipped=not usable)
        return (pending, states) if usable else None

    def _apply(self, session: Session, pending: Any, states: dict[int, trees.Flat]) -> None:
        weights = self._model.weights
        session.barrier.beat()
        with session.recorder.span("update"):
            self._accumulators.clear()
            parameters, accumulators = self.optimizer.apply(pending)
            for slot, parameter in zip(self._owned, parameters, strict=True):
                weights.arrays[slot] = parameter
            self._accumulators.update(zip(self._owned, accumulators, strict=True))
            self.zero_missing_accumulators()  # those of tied leaves that another stage owns
            weights.states.update(states)
        if self._ties:
            with session.recorder.span("reduce"):
                ties.share_values(session, self._model.catalog, weights, self._ties)
