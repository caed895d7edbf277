"""A rank's share of the model: its layers, their weights, and their compiled programs."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from pipeactor.compute import memory, segments
from pipeactor.compute.catalog import Catalog, Entry
from pipeactor.compute.keys import Keys
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import CompileContext
from pipeactor.compute.weights import Weights
from pipeactor.core.layer import Layer
from pipeactor.core.sharding import split_axis
from pipeactor.frontend.chunks import Chunk
from pipeactor.plan.partition import Partition
from pipeactor.protocol.messages import Load
from pipeactor.runtime.stage import ties
from pipeactor.runtime.stage.session import Session

logger = logging.getLogger("pipeactor")

_SIGNATURES_BEFORE_WARNING = 12


class StageModel:
    """The loaded layers of one stage. `layers` and `segments` are by chunk."""

    catalog: Catalog

    def __init__(
        self,
        session: Session,
        load: Load,
        partition: Partition,
        layers: Mapping[int, Layer],
        placement: Placement,
    ) -> None:
        self.partition, self.keys = partition, Keys(load.seed)
        self.cut = next((each.cut for each in layers.values() if isinstance(each, Chunk)), None)
        """If the layers are the chunks of a `Model`."""
        self.context = CompileContext(
            placement,
            compiling=lambda: session.recorder.span("compile"),
            on_new_signature=self._on_new_signature,
            unify=session.barrier.unify,
        )
        copies = session.topology.replicas * session.topology.shards
        compare = copies > 1 or load.compare_inits
        self.weights = Weights(
            layers, self.keys, placement, compare=compare, compare_given=load.compare_inits
        )
        held = sum(getattr(array, "nbytes", 0) for array in self.weights.arrays) // placement.size
        if session.topology.shards == 1:  # shards must compile alike, whatever their hosts
            ranks = placement.ranks_on_host
            self.context.spare_bytes = memory.spare_bytes(placement.device, ranks, held)
        self.layers = {
            chunk: [self.weights.layers[index] for index in partition.layers(chunk)]
            for chunk in partition.chunks_on(session.stage)
        }
        self.segments = {
            chunk: segments.segments(own, self.weights, self.context, chunk < partition.chunks - 1)
            for chunk, own in self.layers.items()
        }
        self.plain_chunks = {chunk for chunk, own in self.layers.items() if not own[0].jit}
        self.wants_key = any(loaded.wants_key for loaded in self.weights.layers.values())
        self._warned = False

    def _on_new_signature(self, where: str, count: int) -> None:
        if count >= _SIGNATURES_BEFORE_WARNING and not self._warned:
            self._warned = True
            logger.warning(
                "%s has compiled %d times, once for each new shape, dtype or static value. Pad "
                "inputs to a few fixed sizes, and keep strings that change out of jitted layers",
                where.removeprefix("one of "),
                count,
            )

    def entries(self) -> dict[int, Entry]:
        """What the other ranks must know about the layers here."""
        return {
            index: Entry(
                loaded.infos,
                loaded.only({i.position: i for i in loaded.infos if i.trainable})
                if loaded.jit
                else None,
                loaded.jit,
                {i: split_axis(self.weights.shardings[slot]) for i, slot in loaded.slots.items()},
            )
            for index, loaded in self.weights.layers.items()
        }

    def finalize(self, session: Session, entries: list[Entry]) -> None:
        """Take every layer's entry, and give all holders of a tied leaf the same value."""
        self.catalog = Catalog(entries, self.partition.layer_stages)
        ties.share_values(session, self.catalog, self.weights, list(self.catalog.ties))
