"""The profile of each layer on an example, found without making the layers' parameters."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from pipeactor.compute import segments
from pipeactor.compute.keys import Keys
from pipeactor.compute.loaded_layer import LeafInfo, LoadedLayer
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import CompileContext, DryRun
from pipeactor.compute.segments import Call, Update
from pipeactor.compute.weights import Weights
from pipeactor.core import signature, trees
from pipeactor.core.layer import Layer
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import Objective, RowFraction
from pipeactor.ir.profile import profile, with_gradients
from pipeactor.plan.profile import ChunkProfile, Device
from pipeactor.train.programs.chunk import Targets, TrainingChunk
from pipeactor.train.programs.target_shapes import guess_targets

_NOISE_SECONDS = 2e-3
"""A plain layer that is quicker than this counts as free, so that noise does not move the cut."""

Active = tuple[int, ...]
"""The positions among a tree's arrays that will want a gradient."""


class LayerProfiler:
    """Profiles each layer as a chunk of its own. With an `objective`, in training.

    Attributes:
        profiles: By layer.
    """

    def __init__(
        self,
        layers: Mapping[int, Layer],
        seed: int,
        placement: Placement,
        objective: Objective | None,
    ) -> None:
        keys, train = Keys(seed), objective is not None
        self._context, self._objective = CompileContext(placement), objective
        self._weights = weights = Weights(layers, keys, placement, shapes_only=True)
        wants_key = any(loaded.wants_key for loaded in weights.layers.values())
        key = keys.for_call(0) if wants_key else None
        self._call = Call(weights.states, key, train, Update.DROP, DryRun())
        self.device = Device.nominal(placement.device.platform, placement.size)
        self.profiles: dict[int, ChunkProfile] = {}

    def apply(self, index: int, x: Flat, active: Active) -> tuple[Flat, Active]:
        """The layer's output, with shapes for the arrays of a jitted one."""
        loaded = self._weights.layers[index]
        y, active, found = self._trace([loaded], x, active) if loaded.jit else self._time(loaded, x)
        arrays = (a for a in y.leaves if isinstance(a, signature.Abstract) or trees.is_numeric(a))
        self.profiles[index] = found._replace(sent_bytes=sum(map(trees.nbytes, arrays)))
        return y, active

    def apply_loss(
        self, last: int, y: Flat, active: Active, targets: Flat | None, fraction: RowFraction
    ) -> None:
        """Add the loss to the layer `last`. Targets of None are guessed."""
        if self._objective is None:
            return
        if targets is None:
            with self._context.placement.tracing():
                targets = guess_targets(self._objective, y)
        if targets is not None:
            loss = self._trace([], y, active, (targets, fraction))[2]
            self.profiles[last] = ChunkProfile._make(
                map(sum, zip(self.profiles[last], loss, strict=True))
            )

    def leaves(self, index: int) -> Sequence[LeafInfo]:
        return self._weights.layers[index].infos

    def _time(self, loaded: LoadedLayer, x: Flat) -> tuple[Flat, Active, ChunkProfile]:
        segment = segments.PlainSegment(loaded, self._weights, self._context)
        for _ in range(2):  # a first run may pay for imports and caches
            started = time.perf_counter()
            y = segment(x, self._call)
            if (elapsed := time.perf_counter() - started) < _NOISE_SECONDS:
                return y, (), ChunkProfile()
        return y, (), ChunkProfile(measured_seconds=elapsed)

    def _trace(
        self, layers: list[LoadedLayer], x: Flat, active: Active, targets: Targets | None = None
    ) -> tuple[Flat, Active, ChunkProfile]:
        objective = self._objective if targets else None
        chunk = TrainingChunk(layers, self._weights, self._context, objective, {})
        y, (graph, count) = chunk.probe(x, self._call, targets)
        infos = (self._weights.infos[slot] for slot in chunk.group.slots)
        trained = [i for i, info in enumerate(infos) if info.trainable and self._call.train]
        sources = (graph.inputs[i] for i in (*trained, *(count + i for i in active)))
        values = with_gradients(graph, sources)
        outputs = graph.outputs[: signature.split(y)[0].array_count]
        active = tuple(i for i, value in enumerate(outputs) if value in values)
        return y, active, profile(graph, count, values)
