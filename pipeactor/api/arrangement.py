"""Deciding the stage of each layer, at the start and for each resize, before any weight is made."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeactor import schedules
from pipeactor.api import explain_rows, options
from pipeactor.api.budgets import Budgets, is_list
from pipeactor.core.layer import Layer
from pipeactor.core.topology import Topology
from pipeactor.frontend import weight_sizes
from pipeactor.frontend.cut_model import CutModel
from pipeactor.frontend.layer_list import LayerList
from pipeactor.frontend.layer_summary import LayerSummary, layout_of_layers
from pipeactor.frontend.model import Model
from pipeactor.frontend.partitioned_model import PartitionedModel
from pipeactor.frontend.traced_model import TracedModel
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.launch.base import Launcher
from pipeactor.plan import search
from pipeactor.plan.cut import even_cut
from pipeactor.plan.partition import Partition
from pipeactor.plan.profile import ChunkProfile, Device, ModelProfile, Weight
from pipeactor.plan.strategy import PlanRequest, Strategy
from pipeactor.train.caller.planning import with_batch
from pipeactor.warmup.caller import Example

logger = logging.getLogger("pipeactor")

_UNKNOWN_LAYER = ChunkProfile(flops=1e18)
_RUNS_WHOLE = ". The layers mix the rows, so the batch runs whole; see per_microbatch="
_ROOM_FOR_WEIGHTS = 2 / 3
"""Without an example, the rest of each budget is left for activations if it can be."""


class Arrangement(NamedTuple):
    """A model and its stages.

    Attributes:
        counts: The layers of each stage, if the user chose them.
        devices: What the cut has been made for, by stage.
        strategy: The plan for the example, if there is one.
        profile: What that was made from.
        weights: Their readers are the chunks. None until the layers' shapes are known.
    """

    topology: Topology
    model: PartitionedModel
    partition: Partition
    counts: list[int] | None
    budgets: Budgets
    devices: Sequence[Device]
    strategy: Strategy | None = None
    weights: tuple[Weight, ...] | None = None
    profile: ModelProfile | None = None


@dataclass
class Arranger:
    """Turns a value of `stages=` into an `Arrangement`.

    Attributes:
        stage: The topology of one stage.
        mesh: The axes of a stage's mesh, if it has one.
        microbatches: If the example's number of them is no longer the planner's to choose.
        must_fit: Whether to raise ValueError if no plan fits.
        verdict: How the example's rows would be split, once that is known.
    """

    given: tuple[Layer, ...] | Model
    stage: Topology
    devices: int
    mesh: dict[str, int] | None
    launcher: Launcher
    example: Example | None
    seed: int
    config: TrainConfig | None
    microbatches: int | None = None
    must_fit: bool = True
    verdict: explain_rows.Verdict | None = None

    def __post_init__(self) -> None:
        schedule, chunks = (
            (self.config.schedule, self.config.chunks) if self.config else ("1f1b", 1)
        )
        self.usual_schedule = search.schedules_for(schedule, chunks)[0]
        self._place = functools.partial(schedules.piece_stages, self.usual_schedule, chunks=chunks)

    @functools.cached_property
    def traced(self) -> TracedModel:
        assert isinstance(self.given, Model) and self.example is not None
        x = self.example.first().inputs[0]
        with self.launcher._sparing_accelerators():  # tracing may start JAX's backends
            return TracedModel(
                self.given, x, train=bool(self.config), mesh=self.mesh, seed=self.seed
            )

    def arrange(self, stages: Any, budgets: Callable[[Topology], Budgets]) -> Arrangement:
        """For ranks that have yet to start, and so for the devices that the launcher expects.

        Raises ValueError or TypeError if the model cannot fill those stages, or fit on them.
        """
        chunks, counts = len(self._place(1)), None
        if isinstance(self.given, Model):
            wanted = self._model_stages(stages)
            with self.launcher._sparing_accelerators():
                count = self.traced.stages(wanted, chunks, stages is None, self._keeps_loss_whole)
        else:
            if isinstance(stages, (list, tuple)):
                if chunks > 1:
                    raise ValueError(
                        "a schedule with several pieces per stage takes stages as a count"
                    )
                counts = options.checked_counts(stages, len(self.given))
                stages = len(stages)
            room = self.launcher, self.devices, self.stage.size
            count = options.stage_count(stages, len(self.given), chunks, *room)
        topology = dataclasses.replace(self.stage, stages=count)
        own, expected = budgets(topology), self.launcher._expected(topology.size * self.devices)
        devices = own.devices(lambda _: expected, topology, self.mesh_size)
        if isinstance(self.given, Model):
            # Only the ranks can tell for sure what they have.
            return self._of_model(topology, own, devices, must_fit=None not in own.memory)
        sizes = counts or even_cut(len(self.given), count * chunks)
        partition = Partition.of(sizes, self._place(count))
        return Arrangement(topology, LayerList(self.given), partition, counts, own, devices)

    def preload(self, stages: Any) -> Callable[[], None]:
        """Let the ranks' imports overlap the cutting of a `Model`. Gives what undoes it."""
        if not isinstance(self.given, Model):
            return lambda: None
        topology = dataclasses.replace(self.stage, stages=self._model_stages(stages))
        return self.launcher._preload(topology, self.devices)

    @property
    def mesh_size(self) -> int:
        return self.devices * self.stage.shards

    def on_ranks(self, arranged: Arrangement, found: Mapping[int, tuple[int, str]]) -> Arrangement:
        """For the devices that the ranks have found."""
        devices = arranged.budgets.devices(found.__getitem__, arranged.topology, self.mesh_size)
        if not isinstance(self.given, Model):
            return arranged._replace(devices=devices)
        if devices == arranged.devices and arranged.strategy and arranged.strategy.fits:
            return arranged
        return self._of_model(arranged.topology, arranged.budgets, devices, must_fit=True)

    def needs_measuring(self, arranged: Arrangement) -> bool:
        """Whether the stages should find the shapes of a list of layers before they load it."""
        if isinstance(self.given, Model):
            return False
        has_choice = arranged.counts is None and 1 < arranged.partition.chunks < len(self.given)
        return (has_choice and self.example is not None) or None not in arranged.budgets.memory

    def of_layers(
        self,
        arranged: Arrangement,
        parts: Sequence[ChunkProfile] | None,
        summaries: Sequence[LayerSummary] | None,
    ) -> Arrangement:
        """With each layer's profile on the example, and its shapes, as far as they are known."""
        layers, weights = arranged.model.layers, tuple[Weight, ...]()
        if summaries is not None:
            layout = layout_of_layers(summaries)
            weights = weight_sizes.of_layers(layout, summaries, self.mesh, self.config)
        given = any(layer.params is not None for layer in layers)
        known = tuple(parts or [_UNKNOWN_LAYER] * len(layers))
        profile = ModelProfile(known, weights, 1, bool(self.config), given)
        request = PlanRequest(1, 1, self.usual_schedule, self.config and self.config.chunks)
        if self.config is not None and self.config.shard_optimizer:
            request = request._replace(replicas=self.stage.replicas, shard_optimizer=True)
        if parts is not None:
            profile, request = self._for_example(profile, layers)
        if arranged.counts is not None:
            fixed = tuple(arranged.counts), arranged.partition.chunk_stages
            request = request._replace(counts=fixed[0], chunk_stages=fixed[1])
        strategy = None
        if parts is None:
            smaller = [d._replace(memory=_ROOM_FOR_WEIGHTS * d.memory) for d in arranged.devices]
            strategy = search.choose(profile, smaller, request)
        if strategy is None or not strategy.fits:
            strategy = search.choose(profile, arranged.devices, request)
        if summaries is not None and self.must_fit:
            strategy.require_fit(advice=self._advice)
        logger.info("cut the layers as %s", list(strategy.counts))
        return arranged._replace(
            partition=Partition.of(strategy.counts, strategy.chunk_stages),
            strategy=strategy if parts else None,
            weights=weight_sizes.regrouped(weights, strategy.counts) if summaries else None,
            profile=profile,
        )

    def _of_model(
        self, topology: Topology, budgets: Budgets, devices: Sequence[Device], must_fit: bool
    ) -> Arrangement:
        traced, example = self.traced, self.example
        assert example is not None
        chunks = len(self._place(topology.stages))
        with self.launcher._sparing_accelerators():
            parts = traced.parts(chunks, self._keeps_loss_whole)
            profile = traced.profile(parts, self.config, example.first().targets[0])
            profile, request = self._for_example(profile, [traced.model.layer])
            strategy = search.choose(profile, devices, request)
            if self._must_run_whole(profile, devices, request, strategy):
                strategy = self._whole(profile, devices, None)
            if must_fit and self.must_fit:
                strategy.require_fit(advice=self._advice)
            model = CutModel(traced, parts, strategy.counts)
        partition = Partition.of([1] * len(strategy.counts), strategy.chunk_stages, model.edges)
        weights = weight_sizes.regrouped(profile.weights, strategy.counts)
        known = strategy, weights, profile
        return Arrangement(topology, model, partition, None, budgets, devices, *known)

    def run_whole(self, arranged: Arrangement) -> Arrangement:
        """With the same cut, for a batch that cannot be split."""
        assert arranged.profile is not None and arranged.strategy is not None
        strategy = self._whole(arranged.profile, arranged.devices, arranged.strategy)
        if self.must_fit:
            strategy.require_fit(advice=_RUNS_WHOLE)
        return arranged._replace(strategy=strategy)

    def _whole(
        self, profile: ModelProfile, devices: Sequence[Device], cut: Strategy | None
    ) -> Strategy:
        assert self.config is not None and self.example is not None
        batch = self.example.whole()
        rows = batch.rows if batch else 1
        request = self.config.request(rows, self.stage, ())._replace(microbatches=1)
        if cut is not None:
            request = request._replace(counts=cut.counts, chunk_stages=cut.chunk_stages)
        return search.choose(profile, devices, request)

    def _must_run_whole(
        self,
        profile: ModelProfile,
        devices: Sequence[Device],
        request: PlanRequest,
        strategy: Strategy,
    ) -> bool:
        """The rows are analyzed here only if the whole batch at once might not fit."""
        assert self.example is not None
        batch, splitting = self.example.whole(), self.example.splitting
        if batch is None or batch.given or splitting is None or splitting.per_microbatch:
            return False
        if request.microbatches is not None or request.replicas > 1:  # mixing is then an error
            return False
        if self.verdict is None and not self._whole(profile, devices, strategy).fits:
            assert self.config is not None
            self.verdict = explain_rows.of_example(
                self.traced, self.config.objective, splitting, batch
            )
        return self._mixes_rows

    @property
    def _mixes_rows(self) -> bool:
        return self.verdict is not None and self.verdict.how == "whole batch"

    def _for_example(
        self, profile: ModelProfile, layers: Sequence[Layer]
    ) -> tuple[ModelProfile, PlanRequest]:
        """Given a profile of what `example.first` gives."""
        example, config = self.example, self.config
        assert example is not None
        has_plain = not all(layer.jit for layer in layers)
        first, batch = example.first(has_plain), example.whole()
        if config is None or example.splitting is None:
            return with_batch(profile, first.inputs[0], None), PlanRequest(schedule="1f1b")
        traced, rows, count = 1, 1, example.splitting.microbatches or self.microbatches
        if batch is None or batch.given is not None:
            rows = len(batch.given.fractions) if batch and batch.given else 1
            count = -(-rows // example.replicas)
        elif has_plain or example.splitting.per_microbatch:
            bounds = batch.cut(example.splitting.count(example.replicas)).bounds
            traced, rows = bounds[1], bounds[-1]
            count = example.splitting.count(1) if example.splitting.per_microbatch else count
        else:
            traced = rows = batch.rows
        request = config.request(rows, self.stage, layers)._replace(microbatches=count)
        profile = with_batch(profile, example.x, example.targets, example.replicas)
        return profile._replace(rows=traced), request

    @property
    def _advice(self) -> str:
        if self._mixes_rows:
            return _RUNS_WHOLE
        if self.example and self.example.splitting and self.example.splitting.microbatches:
            return ". Without microbatches=, the planner could use more of them"
        return ", or else more stages"

    @property
    def _keeps_loss_whole(self) -> bool:
        return self.example is not None and self.example.has_loss_to_find

    def _model_stages(self, stages: Any) -> int:
        if self.example is None:
            raise ValueError("a Model needs example=, an input to trace it on and cut it by")
        if stages is None:
            return options.room(self.launcher, self.devices, self.stage.size)
        return options.model_stages(stages)


def stages_by_lists(stages: Any, memory: Any, speeds: Any) -> Any:
    """Without `stages`, a list of budgets or of speeds says how many there are."""
    lengths = (len(each) for each in (memory, speeds) if is_list(each) and len(each))
    return next(lengths, None) if stages is None else stages
