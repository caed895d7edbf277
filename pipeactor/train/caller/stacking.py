"""Choosing how many microbatches each program takes, for each kind of batch."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from typing import Any

from pipeactor.core.lru import LruCache
from pipeactor.plan.stacking import choose_stack, possible_stacks
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.train.caller import dispatch
from pipeactor.train.caller.dispatch import RankBatch

logger = logging.getLogger("pipeactor")

FOR_A_STEP = m.WarmUp(0, "step", 0, [], first_step=True)


class StackSizes:
    """The size for each kind of batch. It follows from shapes alone, never from a timing."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._sizes: LruCache[Hashable, int] = LruCache()

    async def choose(self, by_rank: Sequence[RankBatch], request: m.WarmUp = FOR_A_STEP) -> int:
        """A new kind of batch is traced on the ranks and, if it is to be stacked, compiled."""
        kinds = ((each.signature, len(each.fractions)) for each in by_rank)
        key = self._deployment.partition, *kinds
        if any(each.signature is None for each in by_rank):
            return 1
        if key not in self._sizes:
            answers = await dispatch.rehearse(
                self._deployment, by_rank, request._replace(mode="probe")
            )
            if any(failure for failure, _ in answers.values()):  # the step will say why
                return 1
            size = self._size(by_rank, [answers[rank][1] for rank in sorted(answers)])
            if size > 1:
                answers = await dispatch.rehearse(
                    self._deployment, by_rank, request._replace(stack=size)
                )
                for failure, _ in answers.values():
                    if failure:
                        logger.info("microbatches are not stacked: %s", failure.summary)
                        size = 1
            logger.debug("each program takes %d of the microbatches", size)
            self._sizes[key] = size
        return self._sizes[key]

    def _size(self, by_rank: Sequence[RankBatch], found: Sequence[dict[int, Any]]) -> int:
        partition, config = self._deployment.partition, self._deployment.train_config
        assert config is not None
        if any(each is None for by_chunk in found for each in by_chunk.values()):
            return 1
        counts = [len(each.fractions) for each in by_rank]
        if config.stack is not None:
            return max(size for size in possible_stacks(counts) if size <= config.stack)
        profiles = {chunk: each for by_chunk in found for chunk, each in by_chunk.items()}
        return choose_stack(partition, config.schedule, counts, profiles)
