"""What a simulated rank has in place of JAX and a disk.

Its weights are the list of batches that it has learned from. Every tree that a pass writes is
stamped with its batch, edge, microbatch and weights, so a rank notices one that is not its own.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from pipeactor import schedules
from pipeactor.core import trees
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.errors import CheckpointError
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.plan.instructions import Run
from pipeactor.plan.lower import lower
from pipeactor.plan.partition import Partition
from pipeactor.plan.schedules.actions import Kind
from pipeactor.protocol import messages as m
from pipeactor.runtime.stage.executor import Executor
from pipeactor.runtime.stage.session import Session
from pipeactor.train.stage.losses import LossAccumulator
from pipeactor.train.stage.training import Outcome, PendingStep
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.collectives import agreement
from pipeactor.transport.collectives.agreement import Vote
from pipeactor.transport.collectives.team import complete

if TYPE_CHECKING:
    from scripts.simulation.ranks import Rank


class Learner:
    """Stands in for `StageModel`, `Training` and `Checkpoints`."""

    def __init__(self, rank: Rank, partition: Partition, config: TrainConfig) -> None:
        self._rank, self.partition, self._config = rank, partition, config
        self._require = rank.world.require
        self.learned: tuple[int, ...] = ()
        self._has_optimizer_state = False
        self._gradients: list[tuple[int, int]] = []
        self._batch = -1
        chunks = range(partition.chunks)
        self.segments = {chunk: [self._segment(chunk)] for chunk in chunks}
        self.layers = {chunk: [SimpleNamespace(jit=True)] for chunk in chunks}
        self.plain_chunks, self.wants_key, self.weights = (), False, SimpleNamespace(states={})

    # Inference.

    def _segment(self, chunk: int) -> Callable[[Flat, Any], Flat]:
        ins, outs = self.partition.into(chunk), self.partition.out_of(chunk)

        def segment(x: Flat, _: Any) -> Flat:
            self._rank.launch("an inference pass")
            given = [trees.unflatten(each) for each in trees.separate(x, len(ins))]
            y = f"{given[0].partition(' ')[0]} {self.learned}"
            for edge, tree in zip(ins, given, strict=True):
                expected = y.partition(" ")[0] if edge.source == CALLER else y
                self._require(tree == expected, f"a call on {y} was sent {tree}")
            return trees.join([trees.flatten(y)] * max(len(outs), 1))

        return segment

    # Loading.

    def finalize(self, session: Session, summaries: Any) -> None:
        self._share_ties(session, "tied leaves")

    def init_optimizer(self, session: Session) -> None:
        self._rank.launch("the optimizer's init")
        self._require(not self._has_optimizer_state, "a rank held two optimizer states")
        self._has_optimizer_state = True
        session.agree("stages", Vote(["optimizer"]))

    def drop_optimizer_state(self, session: Session) -> None:
        self.drop_gradients()
        self._has_optimizer_state = False
        session.agree("stages", Vote(["optimizer"]))

    # A step.

    def run_passes(self, session: Session, step: m.Step, batch: Payload) -> Outcome:
        """Its instructions take one microbatch each on even steps, and two on odd ones."""
        self._require(not self._gradients, "a step began with an earlier one's gradients")
        count, size, losses = len(step.fractions), 1 + step.step % 2, LossAccumulator()
        groups = [tuple(range(count))[start : start + size] for start in range(0, count, size)]
        name, stages = step.schedule, session.topology.stages
        plan = lower(schedules.build(name, stages, len(groups)), self.partition, groups)

        def run_pass(run: Run, inputs: list[Flat]) -> list[Flat]:
            if step.mode != "evaluate" or run.kind is Kind.FORWARD:
                self._rank.launch(f"a {run.kind.value} pass")
            for edge, (_, (tree,)) in zip(run.reads, inputs, strict=True):
                if edge.source == CALLER:  # every stage is sent the batch's number
                    self._batch = tree
                else:
                    self._expect(tree, (*edge, run.microbatches))
            for index in run.microbatches:
                if run.kind is Kind.FORWARD and not run.writes:
                    losses.add(LossAccumulator(self._batch, 1.0, trees.flatten(None)))
                elif run.kind in (Kind.BACKWARD, Kind.WEIGHT_GRAD) and step.mode != "evaluate":
                    self._gradients.append((run.chunk, index))
            return [trees.flatten(self._stamp((*edge, run.microbatches))) for edge in run.writes]

        self._expected = count * len(self.partition.chunks_on(session.stage))
        executor = Executor(session, ())
        executor.load(batch, self.partition)
        executor.run(plan, run_pass)
        return Outcome(None if executor.draining else losses, executor.failure, {})

    def _stamp(self, what: object) -> str:
        return f"{what} of batch {self._batch} on the weights {self.learned}"

    def _expect(self, stamp: str, what: object) -> None:
        self._require(stamp == self._stamp(what), f"{stamp} was taken for {self._stamp(what)}")

    def _gather(self, session: Session, team: str, what: str) -> None:
        self._rank.compute(f"before {what}")
        for stamp in complete(agreement.all_gather(session.team(team), self._stamp(what))):
            self._expect(stamp, what)
        self._rank.compute(f"after {what}")

    def _share_ties(self, session: Session, what: str) -> None:
        team, last = session.team("stages"), session.topology.stages - 1
        if last and session.stage == 0:
            complete(team.send(None, last, what))
        elif last and session.stage == last:
            complete(team.recv(0, what))

    def reduce_gradients(self, session: Session, weight: float) -> None:
        whole = len(set(self._gradients)) == len(self._gradients) == self._expected
        self._require(whole, "a gradient was missing or counted twice")
        self._gather(session, "replicas", "the replicas' sum")

    def gradients(self, session: Session, weight: float) -> dict[int, Any]:
        return dict.fromkeys(self.partition.layers_on(session.stage), self._batch)

    def merge_states(self, session: Session, step: m.Step, states: Any) -> Any:
        return states

    def prepare_update(self, session: Session, states: Any, scalars: Any) -> PendingStep:
        self._require(self._has_optimizer_state, "a step ran without an optimizer state")
        self._gather(session, "replicas", "merging states")
        self._rank.launch("the optimizer's first round")
        self._gather(session, "stages", "the optimizer's exchange")
        skip_reason = "its gradient is not finite" if self._batch % 7 == 6 else None
        return PendingStep(1.0, skip_reason, self._batch, states)

    def apply_update(self, session: Session, pending: PendingStep) -> None:
        self._rank.launch("the update")
        self.learned += (pending.update,)
        self.drop_gradients()
        self._share_ties(session, "updated tied leaves")

    def drop_gradients(self) -> None:
        self._gradients.clear()

    # Checkpoints. A folder maps each revision to its parts, and "current" to the manifest.

    def begin(self, request: m.Save) -> None:
        self._rank.compute("beginning a save")
        folder = self._rank.disk[request.folder]
        self._rank.disk[request.folder] = {"current": folder.get("current"), request.revision: {}}

    def write(self, session: Session, request: m.Save) -> str:
        self._rank.launch("writing a checkpoint")
        self._require(self._has_optimizer_state, "a save ran without an optimizer state")
        return json.dumps(self.learned)

    def capture(self, session: Session, request: m.Save) -> Callable[[], str]:
        fraction = self.write(session, request)

        def write() -> str:
            self._rank.compute("writing in the background")
            return fraction

        return write

    def publish(self, request: m.Save, fractions: list[str]) -> None:
        self._rank.compute("renaming the manifest")
        self._require(len(set(fractions)) == 1, f"a checkpoint mixes the weights {fractions}")
        folder = self._rank.disk[request.folder]
        if request.revision not in folder or not self._rank.alive:
            raise CheckpointError("another save has overtaken this one")
        learned = tuple(json.loads(fractions[0]))
        folder["current"] = SimpleNamespace(
            revision=request.revision,
            step=request.step,
            extra=None,
            learned=learned,
            trainable_only=False,
        )

    def discard(self, request: m.Save) -> None:
        self._rank.disk[request.folder].pop(request.revision, None)

    def read(
        self, session: Session, request: m.Restore
    ) -> tuple[Any, list[str], Callable[[], None]]:
        self._rank.compute("reading a checkpoint")
        recovering = "snapshots-" in request.folder
        self._require(
            not (recovering and self._has_optimizer_state), "a rank held two optimizer states"
        )
        if (found := self._rank.disk[request.folder].get("current")) is None:
            raise CheckpointError("no checkpoint can be read")

        def apply() -> None:
            self._rank.launch("putting a checkpoint in place")
            self.learned, self._has_optimizer_state = found.learned, True
            self._share_ties(session, "restored tied leaves")

        return found, [], apply

    def require_same_base(self, session: Session, request: m.Restore, found: Any) -> None:
        """No simulated checkpoint leaves out frozen weights, so none has a base to compare."""
