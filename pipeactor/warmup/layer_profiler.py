"""The profile of each layer on an example, found without making the layers' parameters."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from pipeactor.compute import segments
from pipeactor.compute.keys import Keys
from pipeactor.compute.loaded_layer import LoadedLayer
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import CompileContext, DryRun
from pipeactor.compute.segments import Call, Update
from pipeactor.compute.weights import Weights
from pipeactor.core import signature, trees
from pipeactor.core.layer import Layer
from pipeactor.core.trees import Flat
from pipeactor.frontend.layer_summary import LayerSummary, summarize
from pipeactor.frontend.objective import Objective, RowFraction, guess_targets
from pipeactor.plan.profile import ChunkProfile, joined
from pipeactor.train.programs.chunk import ChunkProbe, Targets, TrainingChunk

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
        self.profiles: dict[int, ChunkProfile] = {}

    def summaries(self) -> dict[int, LayerSummary]:
        return {index: summarize(self._weights, index) for index in self._weights.layers}

    def walk(
        self,
        layers: Sequence[int],
        x: Flat,
        active: Active,
        loss: tuple[Flat | None, RowFraction] | None = None,
    ) -> tuple[Flat, Active]:
        """Their output, with shapes for the arrays of a jitted one.

        With `loss`, the last of them counts the loss too. Targets of None are guessed.
        """
        for index in layers:
            loaded, given = self._weights.layers[index], (x, active)
            x, active, found = (
                self._trace([loaded], *given) if loaded.jit else self._time(loaded, x)
            )
            arrays = (a for a in x.leaves if type(a) is signature.Abstract or trees.is_numeric(a))
            found = found._replace(sent_bytes=sum(map(trees.nbytes, arrays)))
            self.profiles[index] = found
        if loss is None or self._objective is None:
            return x, active
        with self._context.placement.tracing():
            targets = guess_targets(self._objective, x) if loss[0] is None else loss[0]
        if targets is not None and loaded.jit:
            self.profiles[index] = self._trace([loaded], *given, (targets, loss[1])).profile
        elif targets is not None:
            self.profiles[index] = joined(
                [found, self._trace([], x, (), (targets, loss[1])).profile]
            )
        return x, active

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
    ) -> ChunkProbe:
        objective = self._objective if targets else None
        chunk = TrainingChunk(layers, self._weights, self._context, objective, {})
        return chunk.probe(x, active, self._call, targets)
