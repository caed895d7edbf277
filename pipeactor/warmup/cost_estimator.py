"""The cost of each layer on an example, found without making the layers' parameters."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from pipeactor.compute import segments
from pipeactor.compute.keys import Keys
from pipeactor.compute.loaded_layer import LeafInfo, LoadedLayer
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import CompileContext, DryRun, Launch
from pipeactor.compute.segments import Call, Update
from pipeactor.compute.weights import Weights
from pipeactor.core import signature
from pipeactor.core.layer import Layer
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import Objective, Share
from pipeactor.ir import estimate
from pipeactor.train.programs.chunk import TrainingChunk
from pipeactor.train.programs.target_shapes import guess_targets

_NOISE_SECONDS = 2e-3
"""A plain layer that is quicker than this counts as free, so that noise does not move the cut."""


class CostEstimator:
    """Counts each layer's work, as a chunk of its own. With an `objective`, in training."""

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
        self._call = Call(weights.states, key, train, Update.DROP)
        self._accumulators = dict(enumerate(weights.arrays))
        self._dry_runs: dict[int, DryRun] = {}
        self._timings: dict[int, float] = {}

    def apply(self, index: int, x: Flat, active: tuple[int, ...]) -> tuple[Flat, tuple[int, ...]]:
        """The layer's output, and the positions among its arrays that will want a gradient."""
        loaded, call = self._weights.layers[index], self._call_for(index)
        if not loaded.jit:
            return self._time(loaded, x, call), ()
        if self._objective is not None:
            return self._train([loaded], x, active, call)
        (segment,) = segments.segments([loaded], self._weights, self._context)
        return segment(x, call), ()

    def _call_for(self, index: int) -> Call:
        dry_run = self._dry_runs.setdefault(index, DryRun())
        return self._call._replace(states=dict(self._call.states), dry_run=dry_run)

    def apply_loss(
        self, last: int, y: Flat, active: tuple[int, ...], targets: Flat | None, share: Share
    ) -> None:
        """Add the loss to the layer `last`. Targets of None are guessed."""
        if self._objective is None:
            return
        if targets is None:
            with self._context.placement.tracing():
                targets = guess_targets(self._objective, y)
        if targets is not None:
            self._train([], y, active, self._call_for(last), (targets, share))

    def leaves(self, index: int) -> Sequence[LeafInfo]:
        return self._weights.layers[index].infos

    def costs(self) -> dict[int, float]:
        """By layer, in nominal seconds."""
        placement = self._context.placement

        def cost(queued: Launch) -> float:
            shapes = [placement.abstract(arg) for arg in queued.args]
            return estimate.seconds(queued.program.fn, shapes, placement.device.platform)

        with placement.tracing():
            return {
                index: self._timings.get(index, 0.0) + sum(map(cost, run.launches)) / placement.size
                for index, run in self._dry_runs.items()
            }

    def _time(self, loaded: LoadedLayer, x: Flat, call: Call) -> Flat:
        segment = segments.PlainSegment(loaded, self._weights, self._context)
        for _ in range(2):  # a first run may pay for imports and caches
            started = time.perf_counter()
            y = segment(x, call)
            if (elapsed := time.perf_counter() - started) < _NOISE_SECONDS:
                return y
        self._timings[loaded.index] = elapsed
        return y

    def _train(
        self,
        layers: list[LoadedLayer],
        x: Flat,
        active: tuple[int, ...],
        call: Call,
        targets: Any = None,
    ) -> tuple[Flat, tuple[int, ...]]:
        objective = self._objective if targets else None
        chunk = TrainingChunk(layers, self._weights, self._context, objective, self._accumulators)
        y, microbatch = chunk.forward(x, active, call, targets)
        if microbatch is None:
            return y, ()
        arrays = signature.split(y)[1]
        gradients = {} if targets else {i: arrays[i] for i in microbatch.active}
        chunk.backward(microbatch, gradients, False)
        return y, microbatch.active
