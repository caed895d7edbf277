"""The chunks of a cut model as layers, which a stage loads and runs like any other."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pipeactor.compute.keys import Keys
from pipeactor.core import trees
from pipeactor.core.layer import ModelLayer, Shared
from pipeactor.frontend.cut.cut import Cut
from pipeactor.frontend.cut.flow import LARGE_BYTES
from pipeactor.frontend.layout import ParamLayout, Part
from pipeactor.frontend.model import Model
from pipeactor.frontend.traced import chunk_state, leaf_shapes
from pipeactor.frontend.traced.graph_server import CallType, ChunkGraphs
from pipeactor.frontend.traced.initialization import make_parts
from pipeactor.frontend.traced.routing import message, read_message
from pipeactor.ir import builder
from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import typed
from pipeactor.ir.primitives import JIT, Axes, traits_of


def chunks(
    model: Model, cut: Cut, graphs: ChunkGraphs, closed: Sequence[Any], seed: int
) -> list[ModelLayer]:
    """A layer for each chunk. It refers to its own arrays alone, so only those are pickled with it.

    Its params are a list: its parts of the user's params, and then of the closed-over arrays.
    """
    layer = model.layer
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
            options["init"] = ChunkInit(layer.init, parts, ties, frozen)
        if layer.specs is not None or any(leaf.spec for leaf in cut.params.leaves.values()):
            options["specs"] = [leaf.spec for leaf in leaves] + [None] * len(frozen)
        if cut.state is not None:
            options["state"] = (
                functools.partial(_make_state, make_state, seed, cut.state, index)
                if state is None
                else chunk_state.make(
                    _take(state, cut.state.parts[index]), cut.state.leaves.values()
                )
            )
        fn = functools.partial(_run, graphs, index, sum(to == index for _, to in cut.edges))
        # A keyword that is bound is not asked of the stage, which then makes no key for it.
        fn = fn if cut.function.wants_key else functools.partial(fn, key=None)
        fn = fn if cut.wants_train else functools.partial(fn, train=False)
        trainable = [leaf.trainable for leaf in leaves] + [False] * len(frozen)
        paths = (*(leaf.path for leaf in leaves), *[""] * len(frozen))
        sizes = (trees.nbytes(cut.closed.leaves[part.leaf]) for part in cut.closed.parts[index])
        small = (i for i, size in enumerate(sizes, len(parts)) if size < LARGE_BYTES)
        options["constants"] = frozenset(small)
        made.append(ModelLayer(fn, trainable=trainable, remat=layer.remat, paths=paths, **options))
    return made


def _run(
    graphs: ChunkGraphs,
    index: int,
    edges_in: int,
    params: Any,
    x: Any,
    *,
    key: Any,
    train: bool,
    state: Any = None,
) -> Any:
    """A chunk's function. The header comes from the chunk before it, and goes to the next."""
    received = list(map(read_message, x if edges_in > 1 else [x]))
    header = received[-1][1]
    key_type = None if key is None else jax.ShapeDtypeStruct(key.shape, key.dtype)
    chunk = graphs.get(index, CallType(header, train, key_type, state and state["types"]))
    graph, old = chunk.graph, state["arrays"] if state else []
    args = [*params, *old, *[key] * (key is not None), *(a for own, _ in received for a in own)]
    results = graph.program(graph.ops, graph.inputs, graph.outputs)(*args)
    made = map(typed, results, (graph.avals[value] for value in graph.outputs))
    new = list(itertools.islice(made, chunk.kept))
    if chunk.result is None:
        sent = (list(itertools.islice(made, count)) for count in chunk.sent)
        messages = [message(each, None if i else header) for i, each in enumerate(sent)]
        y = tuple(messages) if len(messages) > 1 else messages[0]
    else:
        y = trees.unflatten(chunk.result.fill(made))
    return y if state is None else (y, chunk_state.make(new, chunk.state_types, chunk.moved))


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


@dataclass(frozen=True, eq=False)
class ChunkInit:
    """Makes a chunk's params: its `parts` of what the model's `init` gives, and then `frozen`."""

    init: Callable[[Any], Any]
    parts: Sequence[Part]
    ties: Sequence[str | None]
    frozen: list[Any]

    def __call__(self, key: Any, held: Mapping[str | None, Any] = {}) -> list[Any]:
        """`held` has the tied arrays that an earlier chunk on the same stage has made."""
        new = [part for part, tie in zip(self.parts, self.ties, strict=True) if tie not in held]
        made = iter(make_parts(self.init, key, new))
        arrays = [held[tie] if tie in held else next(made) for tie in self.ties]
        return _tied(arrays, self.ties) + self.frozen

    def unsharded(self, key: Any) -> list[Any]:
        """For the caller, in which the stages' mesh has axes but no devices."""
        if jax.sharding.get_abstract_mesh().empty:
            return self(key)
        make = functools.partial(make_parts, self.init, parts=self.parts)
        try:
            graph = builder.trace(make, [key], JIT)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it looks at the key's value
            return self(key)

        def apply(op: Op, operands: list[Any]) -> list[Any]:
            return operands if traits_of(op.eqn).axes is Axes.CONSTRAINT else op.apply(operands)

        arrays = map(typed, graph(key, apply=apply), (graph.avals[v] for v in graph.outputs))
        return _tied(list(arrays), self.ties) + self.frozen


def _make_state(make: Any, seed: int, layout: ParamLayout, chunk: int) -> dict[str, Any]:
    arrays = make_parts(make, Keys(seed).for_init(0), layout.parts[chunk])
    return chunk_state.make(arrays, layout.leaves.values())
