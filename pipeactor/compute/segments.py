"""Running layers forward: each run of jitted layers as one program, plain layers one by one."""

from __future__ import annotations

import copy
import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from pipeactor.compute.compiler import Tuning
from pipeactor.compute.dispatch import InFlight
from pipeactor.compute.loaded_layer import LoadedLayer
from pipeactor.compute.programs import CompileContext, DryRun, Program, SignatureCache
from pipeactor.compute.weights import Weights
from pipeactor.core import signature, trees
from pipeactor.core.failure import Blame, blame
from pipeactor.core.signature import Abstract, Signature
from pipeactor.core.trees import Flat
from pipeactor.ir import builder
from pipeactor.ir.graph import Graph


class Update(enum.Enum):
    """What becomes of a layer's new state."""

    DROP = enum.auto()
    REPLACE = enum.auto()
    """It replaces the old one in `states`, which itself stays intact."""
    IN_PLACE = enum.auto()
    """As REPLACE, but the old one is private and may be overwritten."""


class Call(NamedTuple):
    """The state, key and mode of one pass through the layers."""

    states: dict[int, Flat]
    key: Any
    train: bool
    update: Update
    dry_run: DryRun | None = None
    stack: int = 1
    """How many microbatches the input holds."""
    in_flight: InFlight | None = None
    """If given, a training chunk's programs are not awaited one by one."""
    differentiate: bool = True
    """False for a training pass that no backward pass follows."""
    prelude: bool = True
    """False if the input has already been through the plain layers."""

    def launch(self, program: Program, args: Sequence[Any]) -> list[Any]:
        return program(args) if self.dry_run is None else self.dry_run.launch(program, args)


class _SequenceState(Flat):
    """What a program gave for the next call of its sequence, which need not inspect each leaf."""

    signature: Signature
    arrays: list[Any]

    @classmethod
    def taken(cls, signature: Signature, results: Iterator[Any]) -> _SequenceState:
        arrays = list(itertools.islice(results, signature.array_count))
        state = cls(*signature.fill(arrays))
        state.signature, state.arrays = signature, arrays
        return state


class LayerGroup:
    """Consecutive jitted layers, and how their arguments line up as one list of arrays.

    If their y `leaves` for another chunk, it keeps its layout. Otherwise this rank gets all of it.
    """

    def __init__(
        self,
        layers: Sequence[LoadedLayer],
        weights: Weights,
        context: CompileContext,
        leaves: bool = False,
    ) -> None:
        self.layers, self.weights, self.context, self.leaves = layers, weights, context, leaves
        self.slots = sorted({slot for loaded in layers for slot in loaded.slots.values()})
        self.stateful = [loaded.index for loaded in layers if loaded.has_state]
        self.wants_key = any(loaded.wants_key for loaded in layers)
        self.layer = layers[0].index if len(layers) == 1 else None
        if len(layers) > 1:
            self.where = f"one of layers {layers[0].index} to {layers[-1].index}"
        else:
            self.where = layers[0].where if layers else "loss"

    def parameters(self) -> list[Any]:
        return list(map(self.weights.arrays.__getitem__, self.slots))

    def inputs(self, x: Flat, call: Call, *more: Flat) -> tuple[tuple[Signature, ...], list[Any]]:
        """The signatures and arrays of x, each state, the key, and `more`."""
        try:
            layout, arrays = signature.split(x)
        except Exception as error:
            if not self.layers:
                raise
            raise Blame(self.layers[0].where, self.layers[0].index) from error
        adopt = self.context.placement.adopt
        layouts, arrays = [layout], adopt(arrays)
        key = [trees.flatten(call.key)] if self.wants_key else []
        for flat in (*map(call.states.__getitem__, self.stateful), *key, *more):
            if type(flat) is _SequenceState:
                layout, others = flat.signature, flat.arrays
            else:
                layout, others = signature.split(flat)
                others = adopt(others)
            layouts.append(layout)
            arrays += others
        return tuple(layouts), arrays

    def shapes(self, layouts: Sequence[Signature]) -> list[Any]:
        shapes = [*self.parameters(), *(shape for layout in layouts for shape in layout.shapes())]
        return [self.context.placement.abstract(shape) for shape in shapes]

    def trace(
        self,
        layouts: Sequence[Signature],
        args: Sequence[Any],
        train: bool,
        only: Sequence[LoadedLayer] | None = None,
    ) -> tuple[Any, list[Any], list[Any]]:
        """Apply the layers to `parameters() + inputs()`. Gives y, the new states, and `more`."""
        source = iter(args)
        arrays = dict(zip(self.slots, source, strict=False))
        x, *rest = [trees.unflatten(layout.fill(source)) for layout in layouts]
        states = {index: rest.pop(0) for index in self.stateful}
        key = rest.pop(0) if self.wants_key else None
        for loaded in self.layers if only is None else only:
            x, state = loaded.trace(arrays, x, states.get(loaded.index), key, train)
            if loaded.has_state:
                states[loaded.index] = state
        return x, list(states.values()), rest

    def outputs(self, layouts: Sequence[Signature], results: Iterator[Any], call: Call) -> Flat:
        """Take y and then the new states from a program's results."""
        placement = self.context.placement
        y = layouts[0].fill((placement.leaving if self.leaves else placement.each_local)(results))
        for index, layout in zip(self.stateful, layouts[1:], strict=False):
            if call.update is Update.IN_PLACE:
                call.states[index] = _SequenceState.taken(layout, results)
            else:
                call.states[index] = layout.fill(results)
        return y


class TracedSegment(NamedTuple):
    """A segment for one signature. `state` and `donated` are positions among its inputs."""

    graph: Graph
    layouts: list[Signature]
    program: Program
    state: range
    donated: list[int]


class JittedSegment:
    """Consecutive jitted layers that run as one program, traced once for each signature."""

    def __init__(self, group: LayerGroup) -> None:
        self.group = group
        self._cache: SignatureCache[TracedSegment] = SignatureCache(group.context, group.where)

    def __call__(self, x: Flat, call: Call) -> Flat:
        return self.launch(*self.traced(x, call), call)

    def traced(self, x: Flat, call: Call) -> tuple[TracedSegment, list[Any]]:
        """The trace for such an input, and the call's own arguments for its program."""
        with blame(self.group.where, self.group.layer):
            layouts, arrays = self.group.inputs(x, call)
            key = (layouts, call.train, call.update if self.group.stateful else Update.DROP)
            specs = self.group.context.placement.specs(arrays)
            return self._cache.get((key, specs), lambda: self._trace(*key)), arrays

    def launch(self, traced: TracedSegment, arrays: list[Any], call: Call) -> Flat:
        group = self.group
        with blame(group.where, group.layer):
            results = call.launch(traced.program, group.parameters() + arrays)
            return group.outputs(traced.layouts, iter(results), call)

    def _trace(self, layouts: Sequence[Signature], train: bool, update: Update) -> TracedSegment:
        group, out_layouts = self.group, []

        def forward(*args: Any) -> list[Any]:
            y, states, _ = group.trace(layouts, args, train)
            results = []
            for tree in [y] if update is Update.DROP else [y, *states]:
                layout, arrays = signature.split_traced(tree)
                out_layouts.append(layout)
                results += arrays
            return results

        graph = builder.trace(forward, group.shapes(layouts))
        first = len(group.slots) + layouts[0].array_count
        count = sum(layout.array_count for layout in layouts[1 : 1 + len(group.stateful)])
        state, donate = range(first, first + count), []
        if update is Update.IN_PLACE:
            # Only a buffer that a new state fits into is of use.
            room = Counter(
                _size(graph, value) for value in graph.outputs[out_layouts[0].array_count :]
            )
            for position in state:
                if room[size := _size(graph, graph.inputs[position])]:
                    room[size] -= 1
                    donate.append(position)
        function = graph.function(graph.inputs, graph.outputs, effects=True)
        placement, leaving = group.context.placement, group.leaves * out_layouts[0].array_count
        shardings = placement.free_layouts([graph.avals[v] for v in graph.outputs[:leaving]])
        shardings += [placement.replicated] * (len(graph.outputs) - leaving)
        tuning = None if train else Tuning.INFERENCE
        program = Program(
            group.context, function, shardings, donate, tuning=tuning, leaving=leaving, trims=True
        )
        return TracedSegment(graph, out_layouts, program, state, donate)


def _size(graph: Graph, value: int) -> tuple[Any, Any]:
    return graph.avals[value].shape, graph.avals[value].dtype


class PlainSegment:
    """A layer with `jit=False`, which runs as ordinary Python."""

    def __init__(self, loaded: LoadedLayer, weights: Weights, context: CompileContext) -> None:
        self._loaded, self._weights, self._context = loaded, weights, context

    def __call__(self, x: Flat, call: Call) -> Flat:
        loaded, context = self._loaded, self._context
        if call.dry_run is not None:
            x = Flat(x.skeleton, [_zeros(leaf) for leaf in x.leaves])
        with blame(loaded.where, loaded.index):
            x = Flat(x.skeleton, list(context.placement.each_local(x.leaves)))
            state = None
            if loaded.has_state:
                state = trees.unflatten(call.states[loaded.index])
                if call.update is not Update.IN_PLACE:
                    state = copy.deepcopy(state)
            arrays = {slot: self._weights.whole(slot) for slot in loaded.slots.values()}
            y, state = loaded.call(arrays, trees.unflatten(x), state, call.key, call.train)
            if loaded.has_state and call.update is not Update.DROP:
                call.states[loaded.index] = trees.flatten(state)
            flat = trees.flatten(y)
        return context.unify(flat)


def _zeros(leaf: Any) -> Any:
    if type(leaf) is not Abstract:
        return leaf
    return jax.numpy.zeros(leaf.shape, leaf.dtype)


Segment = JittedSegment | PlainSegment


def segments(
    layers: Sequence[LoadedLayer], weights: Weights, context: CompileContext, leaves: bool = False
) -> list[Segment]:
    """With `leaves`, the result is for another chunk, and may stay split over the mesh."""
    made: list[Segment] = []
    for jit, group in itertools.groupby(layers, lambda loaded: loaded.jit):
        if jit:
            own = list(group)
            made.append(
                JittedSegment(LayerGroup(own, weights, context, leaves and own[-1] is layers[-1]))
            )
        else:
            made += [PlainSegment(loaded, weights, context) for loaded in group]
    return made


def private_copy(state: Flat, context: CompileContext) -> Flat:
    arrays = iter(context.placement.copies([x for x in state.leaves if isinstance(x, jax.Array)]))
    leaves = [next(arrays) if isinstance(x, jax.Array) else copy.deepcopy(x) for x in state.leaves]
    return Flat(state.skeleton, leaves)
