"""The caller's side of stacking: joining equal microbatches, and settling the size of a stack."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeactor.compute import signature
from pipeactor.core import trees
from pipeactor.core.recent import Recent
from pipeactor.core.trees import Flat
from pipeactor.plan.stacking import ChunkWork, choose_stack, possible_stacks
from pipeactor.protocol import messages as m

if TYPE_CHECKING:
    from pipeactor.controller.deployment import Deployment, RankBatch

logger = logging.getLogger("pipeactor")

FOR_A_STEP = m.WarmUp(0, "step", 0, [], first_step=True)


def join(microbatches: Sequence[Any]) -> tuple[Any, Hashable] | None:
    """One tree whose arrays have a new axis 0, and what a program for them depends on.

    None unless the microbatches have the same shapes, and the same scalars and other leaves.
    """
    first, *others = flats = [trees.flatten(each) for each in microbatches]
    if any(each.skeleton != first.skeleton for each in others):
        return None
    leaves = []
    for column in zip(*(flat.leaves for flat in flats), strict=True):
        leaf = column[0]
        if not getattr(leaf, "ndim", 0):
            if not all(is_same(leaf, other) for other in column):
                return None
            leaves.append(leaf)
        elif {(type(a), getattr(a, "shape", ()), getattr(a, "dtype", None)) for a in column} == {
            (np.ndarray, leaf.shape, leaf.dtype)
        } and trees.is_numeric(leaf):
            leaves.append(np.array(column))
        else:
            return None
    try:
        layout = signature.split(first)[0]
    except Exception:  # the stage will say what is wrong
        return None
    return trees.unflatten(Flat(first.skeleton, leaves)), layout


def is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, (np.ndarray, np.generic)):
        return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())
    return isinstance(one, (str, int, float)) and repr(one) == repr(other)


class StackSizes:
    """The size for each kind of batch. It follows from shapes alone, never from a timing."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._sizes: Recent[Hashable, int] = Recent()

    async def choose(self, by_rank: Sequence[RankBatch], request: m.WarmUp = FOR_A_STEP) -> int:
        """A new kind of batch is traced on the ranks and, if it is to be stacked, compiled."""
        key = tuple((each.signature, len(each.shares)) for each in by_rank)
        if any(each.signature is None for each in by_rank):
            return 1
        if key not in self._sizes:
            answers = await self._deployment.rehearse(by_rank, request._replace(mode="probe"))
            if any(failure for failure, _ in answers.values()):  # the step will say why
                return 1
            size = self._size(by_rank, [answers[rank][1] for rank in sorted(answers)])
            if size > 1:
                answers = await self._deployment.rehearse(by_rank, request._replace(stack=size))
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
        counts = [len(each.shares) for each in by_rank]
        if config.stack is not None:
            return max(size for size in possible_stacks(counts) if size <= config.stack)
        work = {chunk: ChunkWork(*each) for by_chunk in found for chunk, each in by_chunk.items()}
        return choose_stack(partition, config.schedule, counts, work)
