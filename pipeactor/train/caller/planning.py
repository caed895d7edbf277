"""Planning each kind of batch for a cut that has been made. It follows from shapes alone."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from typing import Any

from pipeactor.core import pickling, trees
from pipeactor.core.lru import LruCache
from pipeactor.plan import search
from pipeactor.plan.profile import ChunkProfile, ModelProfile
from pipeactor.plan.strategy import Strategy
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.train.caller import dispatch
from pipeactor.train.caller.batches import Microbatches, StepArguments
from pipeactor.train.caller.dispatch import RankBatch

logger = logging.getLogger("pipeactor")

FOR_A_STEP = m.WarmUp(0, "step", 0, [], first_step=True)


class StepPlanner:
    """The strategy for each `StepArguments.kind`.

    Attributes:
        counts: Each kind's number of microbatches, which a recovery keeps under any cut.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._partition = deployment, deployment.partition
        self._known: LruCache[Hashable, Strategy] = LruCache()
        self._stacks: LruCache[Hashable, int] = LruCache()
        self._stackable: Hashable = None
        self.counts: LruCache[Hashable, int] = LruCache(1 << 14)
        self.example_kind: Hashable = None

    @property
    def known(self) -> LruCache[Hashable, Strategy]:
        if self._partition is not self._deployment.partition:
            self._partition = self._deployment.partition
            self._known.clear()
            self._stacks.clear()
        return self._known

    def forget(self) -> None:
        """For when no step is left to replay."""
        self.known.clear()
        self.counts.clear()

    def for_example(self, kind: Hashable) -> Strategy | None:
        """The strategy that the cut was chosen with, if this kind is the example's."""
        if kind != self.example_kind or (strategy := self._deployment.example_strategy) is None:
            return None
        return strategy if self.counts.get(kind) in (None, strategy.microbatches) else None

    def adopt(self, kind: Hashable, strategy: Strategy) -> Strategy:
        self.known[kind], self.counts[kind] = strategy, strategy.microbatches
        shares = [round(stage.recomputed, 2) for stage in strategy.stages]
        message = "%s over %d microbatches, %d in each program; the stages recompute %s"
        logger.debug(message, strategy.schedule, strategy.microbatches, strategy.stack, shares)
        return strategy

    async def plan(
        self,
        batch: StepArguments,
        by_rank: Sequence[RankBatch],
        count: int | None,
        request: m.WarmUp,
    ) -> Strategy | None:
        """From a trace of one of the microbatches in `by_rank`. None if that fails.

        `count` is their number, if it is not the planner's to choose. Raises ValueError if no plan
        fits.
        """
        deployment, topology = self._deployment, self._deployment.driver.topology
        if (parts := await self._probe(batch, by_rank, request)) is None:
            return None
        assert deployment.train_config is not None
        if (split := by_rank[0].split) is not None:
            traced, rows = split.bounds[1], split.bounds[-1]
            count = count or self.counts.get(batch.kind)
        else:
            traced, rows = 1, len(batch.given.fractions) if batch.given else 1
            count = len(by_rank[0].fractions)
        wanted = deployment.train_config.request(rows, topology, deployment.layers)
        wanted = wanted._replace(
            microbatches=count,
            may_stack=all(each.signature is not None for each in by_rank),
            counts=(1,) * len(parts),
            chunk_stages=deployment.partition.chunk_stages,
        )
        profile = ModelProfile(tuple(parts), deployment.weights(), traced, train=True)
        profile = with_batch(profile, batch.x, batch.targets, topology.replicas)
        advice = ". The weights stay where they are; an example= of this size would cut for it"
        strategy = search.choose(profile, deployment.devices, wanted)
        return self.adopt(batch.kind, strategy.require_fit("this batch", advice))

    async def stack(
        self, batch: StepArguments, by_rank: Sequence[RankBatch], request: m.WarmUp = FOR_A_STEP
    ) -> int:
        """The planned size, if these very microbatches can be stacked. It then compiles for it."""
        strategy = by_rank[0].strategy
        if not strategy or strategy.stack == 1 or any(e.signature is None for e in by_rank):
            return 1
        if any(len(each.fractions) % strategy.stack for each in by_rank):
            return 1
        if (key := (_signature(by_rank), strategy.stack, strategy.settings)) not in self._stacks:
            if self._stackable != key[0] and await self._probe(batch, by_rank, request) is None:
                return 1
            size = strategy.stack if self._stackable == key[0] else 1
            if size > 1:
                sized = request._replace(stack=size)
                answers = await dispatch.rehearse(self._deployment, by_rank, sized)
                for failure in (failure for failure, _ in answers.values() if failure):
                    logger.info("microbatches are not stacked: %s", failure.summary)
                    size = 1
            self._stacks[key] = size
        return self._stacks[key]

    async def _probe(
        self, batch: StepArguments, by_rank: Sequence[RankBatch], request: m.WarmUp
    ) -> list[ChunkProfile] | None:
        """Each chunk's profile on the largest microbatch. On a failure, the step will say why."""
        deployment, topology = self._deployment, self._deployment.driver.topology
        largest = by_rank if batch.given is None else dispatch.pack(deployment, batch.largest, True)
        firsts = (topology.rank(topology.coords(rank)[0], 0) for rank in range(topology.size))
        probe = request._replace(mode="probe")
        answers = await dispatch.rehearse(deployment, [largest[rank] for rank in firsts], probe)
        if any(failure or found is None for failure, found in answers.values()):
            return None
        by_chunk = {c: p for _, own in answers.values() for c, p in pickling.loads(own).items()}
        if all(each.with_tail(1).stackable for each in by_chunk.values()):
            self._stackable = _signature(by_rank)
        return [by_chunk[chunk] for chunk in sorted(by_chunk)]


def with_batch(profile: ModelProfile, x: Any, targets: Any, replicas: int = 1) -> ModelProfile:
    """With a replica's part of x on the first stage, and of the targets on the last."""
    parts = list(profile.parts)
    for index, tree in ((0, x), (-1, targets)):
        leaves = trees.flatten(tree.pieces if isinstance(tree, Microbatches) else tree).leaves
        nbytes = sum(trees.nbytes(leaf) for leaf in leaves if trees.is_numeric(leaf)) / replicas
        parts[index] = parts[index]._replace(batch_bytes=parts[index].batch_bytes + nbytes)
    return profile._replace(parts=tuple(parts))


def _signature(by_rank: Sequence[RankBatch]) -> Hashable:
    return tuple((each.signature, len(each.fractions)) for each in by_rank)
