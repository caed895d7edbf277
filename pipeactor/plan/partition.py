"""A model cut into chunks: their layers, their stages, and what flows between them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeactor.core.topology import CALLER


class Edge(NamedTuple):
    """A tree that one chunk, or the caller, gives another. Gradients take the reversed edge."""

    source: int
    target: int

    @property
    def is_gradient(self) -> bool:
        return self.source > self.target

    def reversed(self) -> Edge:
        return Edge(self.target, self.source)


@dataclass(frozen=True)
class Partition:
    """The chunks of a model, in an order in which every edge points forward.

    Chunk i has the layers from `bounds[i]` to `bounds[i + 1]`, on the stage `chunk_stages[i]`. A
    chunk with several edges in gets a tuple of trees, by source, and one with several edges out
    returns a tuple, by target.
    """

    bounds: tuple[int, ...]
    chunk_stages: tuple[int, ...]
    edges: tuple[Edge, ...]

    @classmethod
    def of(
        cls,
        counts: Sequence[int],
        chunk_stages: Sequence[int],
        shortcuts: Sequence[tuple[int, int]] = (),
    ) -> Partition:
        """Chunks of `counts` layers. Each feeds the next, and `shortcuts` are further edges."""
        for source, target in shortcuts:
            if not CALLER <= source < target < len(counts):
                raise ValueError(f"no edge can lead from chunk {source} to chunk {target}")
        pairs = {*itertools.pairwise([CALLER, *range(len(counts))]), *shortcuts}
        edges = tuple(itertools.starmap(Edge, sorted(pairs)))
        return cls((0, *itertools.accumulate(counts)), tuple(chunk_stages), edges)

    @property
    def chunks(self) -> int:
        return len(self.chunk_stages)

    @property
    def layer_stages(self) -> list[int]:
        return [stage for chunk, stage in enumerate(self.chunk_stages) for _ in self.layers(chunk)]

    def layers(self, chunk: int) -> range:
        return range(*self.bounds[chunk : chunk + 2])

    def chunks_on(self, stage: int) -> list[int]:
        return [chunk for chunk, owner in enumerate(self.chunk_stages) if owner == stage]

    def layers_on(self, stage: int) -> list[int]:
        return [layer for chunk in self.chunks_on(stage) for layer in self.layers(chunk)]

    def inputs_on(self, stage: int) -> list[Edge]:
        """The edges from the caller to a stage."""
        return [edge for edge in self.out_of(CALLER) if self.chunk_stages[edge.target] == stage]

    def stage_of(self, chunk: int) -> int:
        return CALLER if chunk == CALLER else self.chunk_stages[chunk]

    def into(self, chunk: int) -> tuple[Edge, ...]:
        return tuple(edge for edge in self.edges if edge.target == chunk)

    def out_of(self, chunk: int) -> tuple[Edge, ...]:
        return tuple(edge for edge in self.edges if edge.source == chunk)
