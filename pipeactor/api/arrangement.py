"""Choosing the front end for what the user gave, and the stage of each layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeactor.api import options
from pipeactor.core.layer import Layer
from pipeactor.core.topology import Topology
from pipeactor.frontend.cut_model import CutModel
from pipeactor.frontend.layer_list import LayerList
from pipeactor.frontend.model import Model
from pipeactor.frontend.partitioned_model import PartitionedModel
from pipeactor.launch.base import Launcher
from pipeactor.plan.cut import even_cut
from pipeactor.plan.partition import Partition
from pipeactor.warmup.caller import Example


class Arrangement(NamedTuple):
    """A model and its stages. `counts` are the layers of each stage, if the user chose them."""

    topology: Topology
    model: PartitionedModel
    partition: Partition
    counts: list[int] | None


@dataclass
class Arranger:
    """Turns a value of `stages=` into an `Arrangement`, at the start and for each resize.

    Attributes:
        stage: The topology of one stage.
        place_chunks: From a number of stages to the stage of each chunk.
    """

    given: tuple[Layer, ...] | Model
    stage: Topology
    devices: int
    launcher: Launcher
    place_chunks: Callable[[int], tuple[int, ...]]
    example: Example | None
    seed: int
    train: bool
    _first_cut: CutModel | None = None

    def arrange(self, stages: Any) -> Arrangement:
        """Raises ValueError or TypeError if the model cannot fill those stages."""
        chunks, counts = len(self.place_chunks(1)), None
        model: PartitionedModel
        if isinstance(self.given, Model):
            with self.launcher._sparing_accelerators():  # tracing may start JAX's backends
                model = self._cut(self.given, stages, chunks)
                layers, stages = model.layers, model.stages
        else:
            model = LayerList(layers := self.given)
        if isinstance(stages, (list, tuple)):
            if chunks > 1:
                raise ValueError("a schedule with several pieces per stage takes stages as a count")
            counts = options.checked_counts(stages, len(layers))
            stages = len(stages)
        room = self.launcher, self.devices, self.stage.size
        count = options.stage_count(stages, len(layers), chunks, *room)
        chunk_stages = self.place_chunks(count)
        sizes = counts or even_cut(len(layers), len(chunk_stages))
        partition = Partition.of(sizes, chunk_stages, model.edges)
        topology = Topology(count, self.stage.replicas, self.stage.shards)
        return Arrangement(topology, model, partition, counts)

    def preload(self, stages: Any) -> Callable[[], None]:
        """Let the ranks' imports overlap the cutting of a `Model`. Gives what undoes it."""
        if not isinstance(self.given, Model):
            return lambda: None
        topology = Topology(self._model_stages(stages), self.stage.replicas, self.stage.shards)
        return self.launcher._preload(topology, self.devices)

    def _model_stages(self, stages: Any) -> int:
        if self.example is None:
            raise ValueError("a Model needs example=, an input to trace it on and cut it by")
        if stages is None:
            return options.room(self.launcher, self.devices, self.stage.size)
        return options.model_stages(stages)

    def _cut(self, model: Model, stages: Any, chunks_per_stage: int) -> CutModel:
        count = self._model_stages(stages)
        assert self.example is not None
        cut = CutModel(
            model if self._first_cut is None else self._first_cut.as_it_was(),
            self.example.first().inputs[0],
            count,
            chunks_per_stage,
            train=self.train,
            devices=self.devices * self.stage.shards,
            seed=self.seed,
            or_fewer=stages is None,
            whole_loss=self.example.has_loss_to_find,
        )
        self._first_cut = self._first_cut or cut
        return cut
