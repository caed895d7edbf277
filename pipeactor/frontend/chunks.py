"""The chunks of a cut model as layers, which a stage loads and runs like any other."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.compute.keys import Keys
from pipeactor.core import trees
from pipeactor.core.layer import ModelLayer, Shared
from pipeactor.frontend import chunk_state, leaf_shapes, numpy_work
from pipeactor.frontend.cut.assignment import ChunkAssignment
from pipeactor.frontend.cut.cut import Cut
from pipeactor.frontend.cut.flow import LARGE_BYTES
from pipeactor.frontend.initialization import make_parts
from pipeactor.frontend.layout import ParamLayout, Part
from pipeactor.frontend.model import Model
from pipeactor.frontend.routing import Header, message, read_message
from pipeactor.frontend.tracing import ModelTrace, Role, Source
from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import evaluate, typed

_TRACES_KEPT = 16


def chunks(model: Model, cut: Cut, closed: Sequence[Any], seed: int) -> list[ModelLayer]:
    """A layer for each chunk. It refers to its own arrays alone, so only those are pickled with it.

    Its params are a list: its parts of the user's params, and then of the closed-over arrays.
    """
    layer, tracer = model.layer, _Tracer(cut)
    given = [_array(leaf) for leaf in jax.tree.leaves(layer.params)]
    make_state = leaf_shapes.state_maker(model)
    state = None if make_state else jax.tree.leaves(leaf_shapes.with_arrays(layer.state))
    made = []
    for index in range(cut.chunks):
        parts = cut.params.parts[index]
        leaves = [cut.params.leaves[part.leaf] for part in parts]
        ties = [_tie(cut.params, part) for part in parts]
        frozen = _take(closed, cut.closed.parts[index])
        options: dict[str, Any] = {}
        if layer.init is None:
            options["params"] = _tied(_take(given, parts), ties) + frozen
        else:
            options["init"] = functools.partial(_init, layer.init, parts, ties, frozen)
        if layer.specs is not None:
            options["specs"] = [leaf.spec for leaf in leaves] + [None] * len(frozen)
        if cut.state is not None:
            options["state"] = (
                functools.partial(_make_state, make_state, seed, cut.state, index)
                if state is None
                else chunk_state.make(
                    _take(state, cut.state.parts[index]), cut.state.leaves.values()
                )
            )
        fn = functools.partial(_run, tracer, index)
        # A keyword that is bound is not asked of the stage, which then makes no key for it.
        fn = fn if cut.function.wants_key else functools.partial(fn, key=None)
        fn = fn if cut.function.wants_train else functools.partial(fn, train=False)
        trainable = [leaf.trainable for leaf in leaves] + [False] * len(frozen)
        paths = (*(leaf.path for leaf in leaves), *[""] * len(frozen))
        sizes = (trees.nbytes(cut.closed.leaves[part.leaf]) for part in cut.closed.parts[index])
        small = (i for i, size in enumerate(sizes, len(parts)) if size < LARGE_BYTES)
        options["constants"] = frozenset(small)
        made.append(ModelLayer(fn, trainable=trainable, remat=layer.remat, paths=paths, **options))
    return made


class _Tracer:
    """Traces the model on a stage, once for all its chunks, since a jaxpr cannot be pickled."""

    def __init__(self, cut: Cut) -> None:
        self.cut = cut
        self.assignment = functools.lru_cache(_TRACES_KEPT)(self._assign)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tracer, (self.cut,)

    def _assign(
        self, text: str | None, train: bool, key: Any, types: str | None, _: Any
    ) -> ChunkAssignment:
        header = Header.of(self.cut, self.cut.example) if text is None else Header.decode(text)
        state = self.cut.state
        state_types = (
            None if state is None or types is None else chunk_state.read_types(state, types)
        )
        trace = ModelTrace(self.cut.function, header.x, train, key, state_types)
        numpy_work.require_no_rounding(trace)
        return ChunkAssignment(self.cut, trace, header.deliveries)


def _run(
    tracer: _Tracer, index: int, params: Any, x: Any, *, key: Any, train: bool, state: Any = None
) -> Any:
    """A chunk's function. The header comes from the chunk before it, and goes to the next."""
    cut = tracer.cut
    incoming = [edge for edge in cut.edges if edge[1] == index]
    outgoing = [edge for edge in cut.edges if edge[0] == index]
    received = list(map(read_message, x if len(incoming) > 1 else [x]))
    header = received[-1][1]
    key_type = None if key is None else jax.ShapeDtypeStruct(key.shape, key.dtype)
    # Stages that are threads share a tracer, but a trace may name the devices of one.
    thread = threading.get_ident()
    assignment = tracer.assignment(header, train, key_type, state and state["types"], thread)
    traced = assignment.program
    values = {source: value for value, source in traced.sources.items()}
    kept = [values[source] for source in cut.held(index, Role.STATE)]

    arrays = dict(traced.graph.constants)
    weights = cut.held(index, Role.PARAM, Role.CLOSED)
    arrays.update(zip(map(values.__getitem__, weights), params, strict=True))
    arrays.update(zip(kept, state["arrays"] if state else (), strict=True))
    if key is not None:
        arrays[values[Source(Role.KEY, Part(0))]] = key
    for edge, (given, _) in zip(incoming, received, strict=True):
        arrays.update(zip(assignment.sent[edge], given, strict=True))

    sent = [assignment.sent[edge] for edge in outgoing] or [traced.results]
    written = [traced.writes[value] for value in kept]
    wanted = [*written, *(value for each in sent for value in each)]
    made = zip(wanted, evaluate(assignment.nodes[index], Op.apply, arrays, wanted), strict=True)
    arrays = {value: typed(array, traced.graph.avals[value]) for value, array in made}
    results = [[arrays[value] for value in each] for each in sent]
    if outgoing:
        messages = [message(each, None if i else header) for i, each in enumerate(results)]
        y = tuple(messages) if len(outgoing) > 1 else messages[0]
    else:
        y = trees.unflatten(traced.trace.result.fill(results[0]))
    if state is None:
        return y
    return y, chunk_state.make([arrays[value] for value in written], traced.trace.new_state_types)


def _array(leaf: Any) -> Any:
    return leaf.array if isinstance(leaf, Shared) else leaf


def _take(leaves: Sequence[Any], parts: Sequence[Part]) -> list[Any]:
    """These parts of the leaves. Slices are NumPy views, since JAX's would be copies."""

    def take(part: Part) -> Any:
        leaf = leaves[part.leaf]
        return part.of(leaf if part.axis is None or trees.is_key(leaf) else np.asarray(leaf))

    return list(map(take, parts))


def _tie(layout: ParamLayout, part: Part) -> str | None:
    return None if len(layout.holders(part)) == 1 else f"{part.leaf}:{part.start}"


def _tied(arrays: Sequence[Any], ties: Sequence[str | None]) -> list[Any]:
    return [a if tie is None else Shared(tie, a) for a, tie in zip(arrays, ties, strict=True)]


def _init(
    init: Callable[[Any], Any],
    parts: Sequence[Part],
    ties: Sequence[str | None],
    frozen: list[Any],
    key: Any,
) -> list[Any]:
    return _tied(make_parts(init, key, parts), ties) + frozen


def _make_state(make: Any, seed: int, layout: ParamLayout, chunk: int) -> dict[str, Any]:
    arrays = make_parts(make, Keys(seed).for_init(0), layout.parts[chunk])
    return chunk_state.make(arrays, layout.leaves.values())
