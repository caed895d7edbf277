"""`TrainingChunk`, which runs a chunk's forward and backward passes on microbatches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeactor.compute.loaded_layer import LoadedLayer
from pipeactor.compute.programs import CompileContext, Program, SignatureCache
from pipeactor.compute.segments import Call, LayerGroup, segments
from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.core.failure import blame
from pipeactor.core.sharding import Spec
from pipeactor.core.signature import Signature, abstract
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import Objective, RowFraction
from pipeactor.ir.profile import with_gradients
from pipeactor.plan.profile import ChunkProfile
from pipeactor.plan.strategy import ChunkSettings
from pipeactor.train.programs.backward import Backward
from pipeactor.train.programs.buckets import Buckets
from pipeactor.train.programs.chunk_function import ChunkFunction
from pipeactor.train.programs.forward import Forward

Gradients = dict[int, Any]
"""By position among a tree's arrays. An absent one is zero, and is never multiplied."""

Targets = tuple[Flat, RowFraction]

OnReady = Callable[[list[int]], None]
"""Is given the slots to whose accumulators a chunk has added for the last time in a step."""


@dataclass
class _Variant:
    forward: Forward
    backwards: dict[tuple[Any, ...], Backward] = field(default_factory=dict)
    buckets: dict[Program, Buckets] = field(default_factory=dict)


@dataclass(slots=True)
class Microbatch:
    """What a chunk remembers about a microbatch between its passes."""

    variant: _Variant
    call: Call
    kept: list[Any]
    on_ready: OnReady | None = None
    deferred: Backward | None = None
    of_inputs: Gradients | None = None
    """Set if the backward pass has already run, fused with the forward pass."""

    @property
    def active(self) -> tuple[int, ...]:
        return self.variant.forward.active_out


class Substitute(NamedTuple):
    """What a chunk computes in place of its layers: `primal(group, layouts, train, *options)`.

    It is given the trees `more` after the chunk's own arguments.
    """

    primal: Callable[..., ChunkFunction]
    options: tuple[Hashable, ...]
    more: Sequence[Flat]
    per_microbatch: bool = True


class ChunkProbe(NamedTuple):
    """The shapes of a chunk's y, the positions among them that want a gradient, and its cost."""

    y: Flat
    active: tuple[int, ...]
    profile: ChunkProfile


class TrainingChunk:
    """The passes of one chunk. They replace entries of the rank's `accumulators`, by slot.

    With `bucket_bytes`, the last backward pass of a step finishes that many bytes at a time. The
    layers before the number `first_jitted` are a prelude, which is not differentiated.

    Attributes:
        settings: How the present step trades time for memory here.
    """

    def __init__(
        self,
        layers: Sequence[LoadedLayer],
        weights: Weights,
        context: CompileContext,
        objective: Objective | None,
        accumulators: dict[int, Any],
        bucket_bytes: int | None = None,
        first_jitted: int = 0,
    ) -> None:
        self._bucket_bytes, self.settings = bucket_bytes, ChunkSettings()
        start = sum(loaded.index < first_jitted for loaded in layers)
        self._prelude = segments(layers[:start], weights, context)
        self.group = group = LayerGroup(layers[start:], weights, context, objective is None)
        self._objective, self._accumulators, self._context = objective, accumulators, context
        self._trained = [i for i, slot in enumerate(group.slots) if weights.infos[slot].trainable]
        self._accumulator_slots = [group.slots[i] for i in self._trained]
        self._variants: SignatureCache[_Variant] = SignatureCache(context, group.where)
        self._parts: SignatureCache[_Variant] = SignatureCache(context)
        self._hoisted: tuple[Program | None, list[Any]] = None, []
        """Of one variant at a time, so that more shapes take no more memory."""
        self.wants_key = any(loaded.wants_key for loaded in layers)
        self._where, self._layer = group.where, group.layer
        if objective is not None and group.layers:
            self._where, self._layer = f"{group.where} or loss", None

    def forward(
        self,
        x: Flat,
        active: tuple[int, ...],
        call: Call,
        targets: Targets | None = None,
        fuse: bool | None = None,
        on_ready: OnReady | None = None,
        part: Substitute | None = None,
    ) -> tuple[Flat, Microbatch | None]:
        """With the loss, y is `(total, weight, metrics)`, and `fuse` runs the backward pass too.

        `fuse` is then whether to leave the weight gradient for later. `on_ready` is for the
        microbatch whose weight gradient comes last.
        """
        x, group = self.prelude(x, call) if call.prelude else x, self.group
        if not group.layers and targets is None and part is None:
            return x, None
        with (culprit := blame(self._where, self._layer)):
            layouts, arrays = self._inputs(x, call, targets, part)
            trained = self._trained if call.train and call.differentiate else ()
            specs, settings = self._context.placement.specs(arrays), self._settings_for(call, part)

            def trace() -> _Variant:
                primal = self._primal(layouts, call, part)
                return _Variant(Forward(primal, call.stack, trained, active, specs, settings))

            key = (layouts, active, call.train, call.differentiate, call.stack, specs, settings)
            variant = (
                self._parts.get((key, part[:2]), trace) if part else self._variants.get(key, trace)
            )
            forward = variant.forward
            args = self._fixed(forward, call, culprit) + arrays
            microbatch = Microbatch(variant, call, [], on_ready) if forward.active_out else None
            if microbatch is None or fuse is None:
                results = _launch(call, forward.program, args, culprit)
                if microbatch is not None:
                    values = args + results
                    microbatch.kept = [values[i] for i in forward.saved_places]
            else:
                fuse = fuse and not forward.loops
                backward = self._backward(variant, (), fuse)
                launch = self._launch_only if fuse else self._accumulate
                results = launch(microbatch, backward.fused, args, culprit)
                microbatch.of_inputs, rest = self._take(backward, results[len(forward.results) :])
                self._finish(microbatch, backward if fuse else None, rest)
            return group.outputs(forward.primal.out_layouts, iter(results), call), microbatch

    def prelude(self, x: Flat, call: Call) -> Flat:
        for segment in self._prelude:
            x = segment(x, call)
        if self._prelude:  # they are read or pulled later, and a plain layer may reuse its buffers
            x = Flat(x.skeleton, [np.array(a) if type(a) is np.ndarray else a for a in x.leaves])
        return x

    def _settings_for(self, call: Call, part: Substitute | None) -> ChunkSettings:
        """A pass that keeps nothing has nothing to recompute, but its logits are as large."""
        settings = self.settings._replace(frugal=False)
        if part is not None and not part.per_microbatch:
            return ChunkSettings(hoists=False)
        if call.train and call.differentiate:
            return settings
        return settings._replace(rewritten=settings.loss_slices > 1, recomputed=0.0)

    def probe(
        self,
        x: Flat,
        active: Sequence[int],
        call: Call,
        targets: Targets | None = None,
        part: Substitute | None = None,
    ) -> ChunkProbe:
        """Only trace a forward pass, on one microbatch."""
        group, context = self.group, self._context
        with blame(self._where, self._layer), context.compiling(), context.placement.tracing():
            layouts, _ = self._inputs(x, call, targets, part)
            primal = self._primal(layouts, call, part)
            trained = self._trained if call.train else ()
            found = primal.profile(group.shapes(layouts), trained, active)
            profile = found.of()
            if profile.with_tail(1).stackable and not primal.can_be_stacked(found.graph):
                profile = profile._replace(stackable=False)
        y, graph, count = primal.out_layouts[0], found.graph, len(group.slots)
        sources = (graph.inputs[i] for i in (*trained, *(count + i for i in active)))
        values, outputs = with_gradients(graph, sources), graph.outputs[: y.array_count]
        return ChunkProbe(
            y.fill(map(abstract, y.shapes())),
            tuple(i for i, value in enumerate(outputs) if value in values),
            profile._replace(sent_bytes=graph.nbytes(outputs)),
        )

    def end_step(self) -> None:
        """Forget what has been made from the weights."""
        self._hoisted = None, []

    def backward(self, microbatch: Microbatch, of_outputs: Gradients, split: bool) -> Gradients:
        """Add to the accumulators or, if `split`, leave that to `weight_gradient`."""
        if microbatch.of_inputs is not None:
            return microbatch.of_inputs
        if not of_outputs and not microbatch.variant.forward.has_loss:
            return {}
        with (culprit := blame(f"the backward pass of {self._where}", self._layer)):
            call, forward = microbatch.call, microbatch.variant.forward
            gradients = self._context.placement.adopt(list(of_outputs.values()))
            specs, split = self._context.placement.specs(gradients), split and not forward.loops
            backward = self._backward(microbatch.variant, tuple(of_outputs), split, specs)
            args = self._fixed(forward, call, culprit) + microbatch.kept + gradients
            launch = self._launch_only if split else self._accumulate
            results = launch(microbatch, backward.program, args, culprit)
            of_inputs, rest = self._take(backward, results)
            if split:
                values = args + results
                rest = [values[i] for i in backward.deferred_places]
            self._finish(microbatch, backward if split else None, rest)
            return of_inputs

    def weight_gradient(self, microbatch: Microbatch) -> None:
        if microbatch.deferred is not None and self._accumulator_slots:
            with (culprit := blame(f"the backward pass of {self._where}", self._layer)):
                call, forward = microbatch.call, microbatch.variant.forward
                args = self._fixed(forward, call, culprit) + microbatch.kept
                self._accumulate(microbatch, microbatch.deferred.deferred, args, culprit)
                self._finish(microbatch, None, [])

    @property
    def trained_slots(self) -> list[int]:
        return self._accumulator_slots

    @staticmethod
    def _launch_only(
        microbatch: Microbatch, program: Program, args: list[Any], culprit: blame
    ) -> list[Any]:
        return _launch(microbatch.call, program, args, culprit)

    def _accumulate(
        self, microbatch: Microbatch, program: Program, args: list[Any], culprit: blame
    ) -> list[Any]:
        """Run a program that ends in the accumulators, both ways. Gives its other results."""
        call, slots, on_ready = microbatch.call, self._accumulator_slots, microbatch.on_ready
        args = args + self._totals()

        def finish(own: list[int], totals: Sequence[Any]) -> None:
            if call.dry_run is None:
                self._accumulators.update(zip(own, totals, strict=True))
                if on_ready is not None:
                    on_ready(own)

        if on_ready is None or self._bucket_bytes is None:
            results = _launch(call, program, args, culprit)
            finish(slots, results[len(results) - len(slots) :])
            return results[: len(results) - len(slots)]
        known = microbatch.variant.buckets
        if program not in known:
            with self._context.compiling(), self._context.placement.tracing():
                known[program] = Buckets(program, args, len(slots), self._bucket_bytes)
        return known[program].run(
            args,
            lambda part, arrays: _launch(call, part, arrays, culprit),
            lambda positions, totals: finish([slots[i] for i in positions], totals),
        )

    def _inputs(
        self, x: Flat, call: Call, targets: Targets | None, part: Substitute | None
    ) -> tuple[tuple[Signature, ...], list[Any]]:
        more = (targets[0], trees.flatten(targets[1])) if targets else part.more if part else ()
        return self.group.inputs(x, call, *more)

    def _primal(
        self, layouts: Sequence[Signature], call: Call, part: Substitute | None
    ) -> ChunkFunction:
        if part is None:
            return ChunkFunction(self.group, self._objective, layouts, call.train)
        return part.primal(self.group, layouts, call.train, *part.options)

    def _fixed(self, forward: Forward, call: Call, culprit: blame) -> list[Any]:
        parameters = self.group.parameters()
        if forward.hoisted is None:
            return parameters
        if self._hoisted[0] is not forward.hoisted:
            self.end_step()
            self._hoisted = forward.hoisted, _launch(call, forward.hoisted, parameters, culprit)
        return parameters + self._hoisted[1]

    def _backward(
        self,
        variant: _Variant,
        given: tuple[int, ...],
        split: bool,
        specs: tuple[Spec, ...] = (),
    ) -> Backward:
        if (key := (given, split, specs)) not in variant.backwards:
            with self._context.compiling(), self._context.placement.tracing():
                backward = Backward(variant.forward, given, self._totals(), split)
            variant.backwards[key] = backward
        return variant.backwards[key]

    def _totals(self) -> list[Any]:
        return list(map(self._accumulators.__getitem__, self._accumulator_slots))

    def _take(self, backward: Backward, results: list[Any]) -> tuple[Gradients, list[Any]]:
        leaving = self._context.placement.leaving(results)
        return dict(zip(backward.reached, leaving, strict=False)), results[len(backward.reached) :]

    def _finish(self, microbatch: Microbatch, deferred: Backward | None, rest: list[Any]) -> None:
        microbatch.deferred, microbatch.kept = deferred, rest if deferred else []


def _launch(call: Call, program: Program, args: Sequence[Any], culprit: blame) -> list[Any]:
    if call.in_flight is None:
        return call.launch(program, args)
    results = program.launch(args)
    if (first := next((result for result in results if result.size), None)) is not None:
        call.in_flight.add(first, culprit)
    return results
