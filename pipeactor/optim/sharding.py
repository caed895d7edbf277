"""`shard_optimizer`: divides a stage's optimizer state among its replicas, as ZeRO does.

A replica then counts as a stage of its own. Most leaves go to one replica whole. A few are sliced,
to even out the replicas, unless the optimizer would then have to send their tensors around.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pipeactor.compute import replica_slices
from pipeactor.compute.replica_slices import ReplicaSlice
from pipeactor.ir.regions import Slicing
from pipeactor.ir.slicing import SlicedGraph
from pipeactor.optim import ownership
from pipeactor.optim.slices import in_slices
from pipeactor.optim.tracing import TracedOptimizer


class Replicas(NamedTuple):
    """A stage's replicas, and this rank's place among them.

    `split_axes` has, for each parameter of every stage, the axes that the mesh splits.
    """

    size: int
    rank: int
    split_axes: Sequence[Collection[int]]


class Division(NamedTuple):
    """An optimizer whose parameters are the slices of those that the stages hold.

    Attributes:
        replica_slices: Of each parameter of a stage. In order, they are `traced.params`.
        state_homes: For each leaf of `traced.state`, the index of its slice, or None.
        state_parts: For each state leaf that a stage holds, its parts' names in `traced.state`.
            Replicated leaves are left out.
    """

    traced: TracedOptimizer
    replica_slices: list[list[ReplicaSlice]]
    state_homes: list[int | None]
    state_parts: dict[str, dict[str, ReplicaSlice]]


class Divider:
    """Divides an optimizer in the same way on every rank.

    `owners` has the stage of each of its parameters, and `homes` the parameter of each state leaf.
    """

    def __init__(
        self,
        staged: TracedOptimizer,
        owners: Sequence[int],
        homes: Sequence[int | None],
        replicas: Replicas,
    ) -> None:
        self._staged, self._owners, self._replicas = staged, owners, replicas
        self._homes = dict(zip(staged.state, homes, strict=True))
        self._axes = [
            replica_slices.slicing_axis(param.shape, split_axes, replicas.size)
            if param.size
            else None
            for param, split_axes in zip(staged.params, replicas.split_axes, strict=True)
        ]

    def evenly(self) -> Division:
        division, unfit = self._attempt(self._divide(()))
        kept: set[int] = set()
        if unfit:  # find all such leaves at once, since each attempt rewrites the whole graph
            kept = self._attempt(list(map(self._halves, range(len(self._axes)))))[1]
        while unfit:
            kept |= unfit
            division, unfit = self._attempt(self._divide(kept))
        return division

    def by_whole_leaves(self) -> Division:
        return self._attempt(self._divide(range(len(self._axes))))[0]

    def _halves(self, index: int) -> list[ReplicaSlice]:
        if (axis := self._axes[index]) is None:
            return [ReplicaSlice(0)]
        size = self._staged.params[index].shape[axis]
        return [ReplicaSlice(0, span) for span in Slicing(axis, (0, size // 2, size)).spans]

    def _divide(self, kept: Collection[int]) -> list[list[ReplicaSlice]]:
        divided: dict[int, list[ReplicaSlice]] = {}
        for stage in set(self._owners):
            own = [index for index, owner in enumerate(self._owners) if owner == stage]
            shapes = [self._staged.params[index].shape for index in own]
            axes = [None if index in kept else self._axes[index] for index in own]
            divided.update(
                zip(own, replica_slices.divide(shapes, axes, self._replicas.size), strict=True)
            )
        return [divided[index] for index in range(len(self._owners))]

    def _attempt(self, divided: list[list[ReplicaSlice]]) -> tuple[Division, set[int]]:
        """Also the parameters that must not be sliced like this."""
        sources = [index for index, own in enumerate(divided) for _ in own]
        replicas = [replica_slice.replica for own in divided for replica_slice in own]
        slicings = {
            index: Slicing(spans[0].axis, (0, *(span.stop for span in spans)))
            for index, own in enumerate(divided)
            if (spans := [replica_slice.span for replica_slice in own if replica_slice.span])
        }
        traced = in_slices(self._staged, slicings, strict=False)
        homes = ownership.state_owners(traced, None)
        unfit: set[int] = set()
        parts: dict[str, dict[str, ReplicaSlice]] = defaultdict(dict)
        for number, (name, (whole, _, span)) in enumerate(traced.state.items()):
            source, home = self._homes[whole], homes[number]
            if source is None and span is not None:
                raise ValueError(f"state{whole}, which all stages keep, would be sliced")
            if source is None:
                homes[number] = None
                continue
            if home is None or sources[home] != source:
                # A checkpoint has it with its parameter, so it must stay on that one's stage.
                home = homes[number] = sources.index(source)
                if traced.update.avals[traced.update.inputs[len(sources) + number]].size > 1:
                    unfit.add(source)
            parts[whole][name] = ReplicaSlice(replicas[home], span)
        unfit |= {sources[replica_slice] for replica_slice in _sending_tensors(traced, homes)}
        return Division(traced, divided, homes, parts), unfit & slicings.keys()


def _sending_tensors(traced: TracedOptimizer, state_homes: list[int | None]) -> set[int]:
    """The parameters for which a good part of their size would go to all other ranks."""
    graph = traced.update
    assert isinstance(graph, SlicedGraph)
    homes = ownership.spread_homes(graph, ownership.update_input_homes(traced, state_homes))
    return {
        homes[value]
        for value in graph.joined & homes.keys()
        if math.prod(graph.avals[value].shape) > max(1, traced.params[homes[value]].size // 8)
    }
