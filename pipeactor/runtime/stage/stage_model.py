"""The layers that one rank holds, with their weights and their compiled programs."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from pipeactor.compute import segments
from pipeactor.compute.keys import Keys
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import CompileContext
from pipeactor.compute.weights import Weights
from pipeactor.core.layer import Layer
from pipeactor.frontend.layer_summary import LayerSummary, summarize
from pipeactor.frontend.layout import ParamLayout
from pipeactor.frontend.partitioned_model import TracedLayouts
from pipeactor.plan.partition import Partition
from pipeactor.protocol.messages import Load
from pipeactor.runtime.stage import ties
from pipeactor.runtime.stage.session import Session

logger = logging.getLogger("pipeactor")

_SIGNATURES_BEFORE_WARNING = 12


class StageModel:
    """The loaded layers of one stage.

    Attributes:
        layers, segments: By chunk.
        layout, summaries, ties: Of all stages' layers, so they are there only after `finalize`.
    """

    layout: ParamLayout
    summaries: list[LayerSummary]
    ties: list[ties.Tie]

    def __init__(
        self,
        session: Session,
        load: Load,
        partition: Partition,
        layers: Mapping[int, Layer],
        traced: TracedLayouts,
        placement: Placement,
    ) -> None:
        self.partition, self.keys = partition, Keys(load.seed)
        self._traced, self.state_layout = traced, traced.state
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

    def summarize(self) -> dict[int, LayerSummary]:
        """What the other ranks must know about the layers here."""
        return {index: summarize(self.weights, index) for index in self.weights.layers}

    def finalize(self, session: Session, summaries: list[LayerSummary]) -> None:
        """Take every layer's summary, and give all holders of a tied leaf the same value."""
        self.summaries, self.layout = summaries, self._traced.param_layout(summaries)
        self.ties = ties.find(self.layout, self.partition.layer_stages, session.stage, self.weights)
        ties.share_values(session, self.ties, self.weights)
