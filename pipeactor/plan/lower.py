"""A stage's actions, with all that the executor would otherwise work out at every step."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from pipeactor import schedules
from pipeactor.schedules import Action, Kind


@dataclass(frozen=True, slots=True)
class Turn:
    """One action.

    Attributes:
        source, target: The pieces that it receives from and sends to, if any.
        split: Whether it is an input gradient, which leaves the weight gradient for later.
        fuse: If it is a forward pass with the loss, and its backward pass is next, that `split`.
    """

    name: str
    chunk: int
    microbatch: int
    forward: bool
    weights_only: bool
    split: bool
    source: int | None
    target: int | None
    fuse: bool | None


@functools.lru_cache(maxsize=128)
def turns(
    schedule: str, stages: int, microbatches: int, chunks: int | None, stage: int
) -> tuple[Turn, ...]:
    built = schedules.build(schedule, stages, microbatches, chunks)
    actions = built.actions[stage]
    pairs = itertools.zip_longest(actions, actions[1:])
    return tuple(_turn(action, following, built.pieces) for action, following in pairs)


def _turn(action: Action, following: Action | None, pieces: int) -> Turn:
    kind, piece, microbatch = action
    forward, weights_only = kind is Kind.FORWARD, kind is Kind.WEIGHT_GRAD
    way = 1 if forward else -1
    source, target = (
        neighbour if 0 <= neighbour < pieces and not weights_only else None
        for neighbour in (piece - way, piece + way)
    )
    fuse = None
    if forward and target is None and following is not None and following[1:] == action[1:]:
        fuse = following.kind is Kind.INPUT_GRAD
    split = kind is Kind.INPUT_GRAD
    return Turn(kind.value, piece, microbatch, forward, weights_only, split, source, target, fuse)
