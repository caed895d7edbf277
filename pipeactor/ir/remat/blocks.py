"""Dividing operations into blocks, each of which can be recomputed from its inputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.ir.graph import Op
from pipeactor.ir.primitives import Cost, name_of, nested, traits_of

_MADE_PER_KEPT = 8
"""A block computes at least that many times what has to be kept where it begins."""


def always(*_: Any, **__: Any) -> bool:
    """The policy of the checkpoint that `remat=True` makes. It saves nothing."""
    return False


def is_forced(op: Op) -> bool:
    return any(remat.policy is always for remat in op.remats)


def is_pure(op: Op) -> bool:
    """Whether nobody could tell if it ran twice."""
    avals = (var.aval for var in (*op.eqn.invars, *op.eqn.outvars))
    if op.eqn.effects or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return False
    return not any("callback" in name_of(eqn) for eqn, _ in nested([op.eqn]))


def divide(
    ops: Sequence[Op], nbytes: Callable[[int], float], alone: Collection[int]
) -> Iterator[Sequence[Op]]:
    """The blocks end where the user's checkpoints do, and in between where few bytes are live.

    The operations whose ids are `alone` are blocks of their own. `nbytes` gives a value's size.
    """
    for _, group in itertools.groupby(ops, lambda op: (op.remats, id(op) in alone and id(op))):
        pending = [list(group)]
        while pending:
            run = pending.pop()
            if (position := _valley(run, nbytes)) is None:
                yield run
            else:
                pending += [run[position:], run[:position]]


def _valley(run: Sequence[Op], nbytes: Callable[[int], float]) -> int | None:
    """Of the places that keep least, the nearest to the middle."""
    made_at = {value: i for i, op in enumerate(run) for value in op.outs}
    last_read = {value: i for i, op in enumerate(run) for value in op.ins if value in made_at}
    changes, made = np.zeros(len(run) + 1), np.zeros(len(run) + 1)
    for value, last in last_read.items():
        changes[made_at[value] + 1] += (size := nbytes(value))
        changes[last + 1] -= size
        made[made_at[value] + 1] += size * (
            traits_of(run[made_at[value]].eqn).cost is not Cost.FREE
        )
    kept, made = changes.cumsum(), made.cumsum()
    smaller = np.minimum(made, made[-1] - made)
    kept[(smaller <= 0) | (smaller < _MADE_PER_KEPT * kept)] = np.inf
    if kept.min() == np.inf:
        return None
    return int(np.where(kept <= 1.01 * kept.min(), smaller, -1).argmax())
