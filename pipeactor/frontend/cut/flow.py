"""Sorts a model's operations into those that one chunk runs and those that chunks may repeat.

The *trunk* is what is computed once and sent on: whatever combines weights with data, is costly,
or has a side effect, and all that follows from it. The rest (a cast of a weight, a mask, positions)
is computed by each chunk that needs it. Between the two are *summaries*, scalars of the weights
such as the terms of a penalty, which are computed where the weights are.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.core import trees
from pipeactor.core.signature import is_inexact
from pipeactor.frontend.cut import order
from pipeactor.frontend.cut.split_trace import SplitTrace
from pipeactor.frontend.traced.tracing import Role
from pipeactor.ir import cost
from pipeactor.ir.graph import Op

LARGE_BYTES = 4 << 20
"""From this size on, any leaf is a weight. A smaller frozen one may be a mask or a table."""
_FLOPS_WORTH_SENDING = 64
"""For each entry of the largest array on the way to a value that depends on data alone."""
_NOTHING: frozenset[int] = frozenset()


class DataRule(enum.IntEnum):
    """What counts as a model's data."""

    ARRAYS = enum.auto()
    """The input's arrays, without its scalars."""
    VARYING = enum.auto()
    """All of the input, the key and the state, for a model that starts from noise or a scalar."""
    ALL = enum.auto()
    """Every argument, for a model in which nothing else would be a trunk."""


class Flow:
    """A trace's operations and values, classified by whether they depend on data or weights.

    Attributes:
        trunk, summaries: Those nodes, in an order in which they can run.
        weights: The values that come from weights, and not from the trunk.
        active: The values that depend on a trainable leaf.
    """

    def __init__(self, program: SplitTrace, data: DataRule) -> None:
        self.program, self.data = program, data
        self.trunk: list[Op] = []
        self.summaries: list[Op] = []
        self.weights: set[int] = set()
        self.active: set[int] = set()
        self._origins: dict[int, frozenset[int]] = {}
        self._of_trunk: set[int] = set()
        self._of_summaries: set[int] = set()
        self._of_data: dict[int, tuple[float, int]] = {}
        """For a value that depends on data alone: the work on the way, and the largest size."""
        for value in program.sources:
            self._add_source(value)
        for node in program.graph.ops:
            self._add_node(node)
        held = {v for v, s in program.sources.items() if s.role in (Role.PARAM, Role.CLOSED)}
        reads = [self.origins(node.ins) & held for node in self.trunk]
        self.trunk = order.with_early_writes(
            order.by_weights(self.trunk, reads, list(map(program.flops_of, self.trunk))),
            program.results,
        )

    def origins(self, values: Iterable[int]) -> frozenset[int]:
        """What a chunk must have to compute `values`: sources, summaries and trunk values."""
        found = _NOTHING
        for value in values:
            more = self._origins.get(value, _NOTHING)
            found = more if not found else found if more <= found else found | more
        return found

    def _add_source(self, value: int) -> None:
        (role, part), aval = self.program.sources[value], self.program.graph.avals[value]
        if role is not Role.KEY:  # every chunk has that
            self._origins[value] = frozenset([value])
        if role in (Role.PARAM, Role.CLOSED):
            leaf = self.program.trace.model.layouts[role].leaves[part.leaf]
            if (role is Role.PARAM and is_inexact(leaf)) or trees.nbytes(leaf) >= LARGE_BYTES:
                self.weights.add(value)
            if leaf.trainable:
                self.active.add(value)
        elif self.data > DataRule.ARRAYS or (role is Role.INPUT and aval.ndim):
            self._of_data[value] = 0, cost.size(aval)

    def _add_node(self, node: Op) -> None:
        origins = self.origins(node.ins)
        of_weights = not self.weights.isdisjoint(node.ins)
        paths = [self._of_data[value] for value in node.ins if value in self._of_data]
        if paths:
            sizes = [size for _, size in paths] + [self._size(value) for value in node.outs]
            paths = [(max(paths)[0] + self.program.flops_of(node), max(sizes))]
        if not self.active.isdisjoint(node.ins):
            self.active.update(node.outs)
        if (
            not self._of_trunk.isdisjoint(node.ins)
            or node.eqn.effects
            or (paths and (of_weights or _is_costly(node, *paths[0])))
            or (self.data is DataRule.ALL and (origins or paths))
        ):
            self.trunk.append(node)
            self._of_trunk.update(node.outs)
        elif not paths and self._is_summary(node, origins):
            self.summaries.append(node)
            self._of_summaries.update(node.outs)
        else:
            self._origins.update(dict.fromkeys(node.outs, origins))
            self._of_data.update(dict.fromkeys(node.outs, paths[0]) if paths else ())
            self.weights.update(node.outs if of_weights else ())
            return
        self._origins.update({value: frozenset([value]) for value in node.outs})

    def _size(self, value: int) -> int:
        return cost.size(self.program.graph.avals[value])

    def _is_summary(self, node: Op, origins: frozenset[int]) -> bool:
        if not origins or any(self._size(value) != 1 for value in node.outs):
            return False
        sources = self.program.sources
        if any(sources[v].role in (Role.STATE, Role.INPUT) for v in origins if v in sources):
            return False
        reduces = self.program.flops_of(node) > 0 and any(
            self._size(value) > 1 for value in node.ins
        )
        return reduces or not self._of_summaries.isdisjoint(origins)

    def is_main(self, node: Op) -> bool:
        """Whether a node of the trunk is enough to make a chunk of: a layer, and not its bias."""
        if not node.outs:
            return False
        if cost.is_product(node.eqn) or cost.is_opaque(node.eqn):
            return True
        return node.eqn.primitive.name not in ("add", "sub") and self.reads_weights(node)

    def reads_weights(self, node: Op) -> bool:
        return not self.weights.isdisjoint(node.ins)

    def effort(self, node: Op, train: bool) -> float:
        """Its FLOPs, with those of its backward pass in training."""
        passes = 1 + cost.backward_passes(node, self.active if train else ())
        return passes * self.program.flops_of(node)

    def reads(self, nodes: Sequence[Op]) -> list[frozenset[int]]:
        """The origins of each node's operands, and at the end those of the model's results."""
        return [*(self.origins(node.ins) for node in nodes), self.origins(self.program.results)]

    def crossing(self, nodes: Sequence[Op]) -> np.ndarray:
        """The bytes that a cut before each node, or at the end, would send. Infinite for a ref."""
        sources = self.program.sources
        spans = {value: [i, i] for i, node in enumerate(nodes) for value in node.outs}
        for i, origins in enumerate(self.reads(nodes)):
            for value in origins:
                if value in spans or (value in sources and sources[value].role is Role.STATE):
                    spans.setdefault(value, [i, i])[1] = i
        changes = np.zeros((2, len(nodes) + 2))
        for value, (first, last) in spans.items():
            aval = self.program.graph.avals[value]
            change = trees.nbytes(aval), not _can_be_sent(aval)
            changes[:, first + 1] += change
            changes[:, last + 1] -= change
        nbytes, stuck = changes.cumsum(axis=1)[:, :-1]
        return np.where(stuck, math.inf, nbytes)


def flow_of(program: SplitTrace) -> Flow:
    """The flow with the narrowest kind of data under which the trunk is the bulk of the model."""
    narrow = Flow(program, DataRule.ARRAYS)
    if 2 * program.flops(narrow.trunk) > program.flops(program.graph.ops):
        return narrow
    wide = Flow(program, DataRule.VARYING)
    if program.flops(wide.trunk) > 2 * program.flops(narrow.trunk):
        return wide
    return narrow if program.flops(narrow.trunk) else Flow(program, DataRule.ALL)


def _is_costly(node: Op, flops: float, size: int) -> bool:
    if cost.is_product(node.eqn) or cost.is_opaque(node.eqn):
        return True
    return flops > _FLOPS_WORTH_SENDING * size


def _can_be_sent(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0
