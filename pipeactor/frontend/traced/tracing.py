"""Traces a `Model` to a graph, on the shapes of its weights and of an input."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from pipeactor.compute.loaded_layer import LoadedLayer
from pipeactor.core import compat, trees
from pipeactor.core.layer import Layer
from pipeactor.core.signature import Signature, split_traced
from pipeactor.frontend.layout import ParamLayout, Part
from pipeactor.frontend.traced import leaf_shapes
from pipeactor.frontend.traced.closure import Closure
from pipeactor.ir.builder import trace
from pipeactor.ir.primitives import JIT


class Role(enum.Enum):
    """What an argument of the traced function is."""

    PARAM = enum.auto()
    CLOSED = enum.auto()
    """An array that the function closes over."""
    STATE = enum.auto()
    INPUT = enum.auto()
    """Its part's `leaf` counts the arrays of the input."""
    KEY = enum.auto()


class Source(NamedTuple):
    """An input of a model's graph: its role, and which leaf or slice it is."""

    role: Role
    part: Part


@dataclass(frozen=True, eq=False)
class Function:
    """A model's function with its weights taken out, and the layouts of what it is traced on."""

    closure: Closure
    layouts: Mapping[Role, ParamLayout]
    """Of the parameters, the closed-over arrays and, if there is one, the state."""
    wants_key: bool
    wants_train: bool
    rounded: frozenset[int] = frozenset()
    """The positions of the closed-over arrays that had 64 bits, and have 32 on the stages."""


class ModelTrace:
    """The model for one signature, with the bodies of `jit` and `checkpoint` inlined.

    Its graph's outputs are the arrays of `result`, and then those of the new state.
    `on_operation` is called with each outermost operation while the function is still running.

    Attributes:
        sources: What each input of the graph is.
    """

    def __init__(
        self,
        function: Function,
        x: Signature,
        train: bool,
        key: Any = None,
        state_types: Mapping[int, Any] | None = None,
        on_operation: Callable[[JaxprEqn], None] | None = None,
    ) -> None:
        self.model, self.x, self._train = function, x, train
        shapes: dict[Source, Any] = {
            Source(role, Part(position)): leaf.abstract
            for role, layout in function.layouts.items()
            for position, leaf in layout.leaves.items()
            if leaf.original == position
        }
        shapes |= {Source(Role.STATE, Part(i)): shape for i, shape in (state_types or {}).items()}
        shapes |= {Source(Role.INPUT, Part(i)): shape for i, shape in enumerate(x.shapes())}
        if function.wants_key:
            key = jax.eval_shape(jax.random.key, 0) if key is None else key
            shapes[Source(Role.KEY, Part(0))] = jax.ShapeDtypeStruct(key.shape, key.dtype)

        def model(*arrays: Any) -> list[Any]:
            if on_operation is not None:
                compat.watch_operations(on_operation)
            return self._call(dict(zip(shapes, arrays, strict=True)))

        self.graph = trace(model, list(shapes.values()), JIT, mark_remats=True)
        self.sources = dict(zip(self.graph.inputs, shapes, strict=True))

    @property
    def new_state_types(self) -> list[Any]:
        return [self.graph.avals[value] for value in self.graph.outputs[self.result.array_count :]]

    def _call(self, arrays: Mapping[Source, Any]) -> list[Any]:
        layouts = self.model.layouts
        given = {
            role: layout.tree(
                {i: arrays[Source(role, Part(leaf.original))] for i, leaf in layout.leaves.items()}
            )
            for role, layout in layouts.items()
        }
        x = self.x.fill(array for source, array in arrays.items() if source.role is Role.INPUT)
        fn = self.model.closure.fill(given[Role.CLOSED])
        if self.model.wants_key:  # the stage has already made it the model's own
            fn = functools.partial(fn, key=arrays[Source(Role.KEY, Part(0))])
        layer = Layer(fn, state=() if Role.STATE in layouts else None)
        loaded = LoadedLayer(0, layer, (), lambda _: given[Role.PARAM], (), {})
        y, state = loaded.call((), trees.unflatten(x), given.get(Role.STATE), None, self._train)
        self.result, results = split_traced(y)
        return results + (_state_arrays(layouts[Role.STATE], state) if layer.state == () else [])


def _state_arrays(layout: ParamLayout, state: Any) -> list[Any]:
    """Each leaf has its stage for good, so the new state must have the leaves of the old one."""
    leaves, treedef = jax.tree.flatten(leaf_shapes.with_arrays(state))
    rule = "a Model's state may change its arrays, but nothing else"
    if treedef != layout.treedef:
        raise ValueError(f"{rule}: its structure was {layout.treedef}, and is now {treedef}")
    for position, leaf in enumerate(leaves):
        if position in layout.leaves and not trees.is_numeric(leaf):
            raise ValueError(f"{rule}: state{layout.leaves[position].path} is now {leaf!r}")
        old = layout.statics.get(position, leaf)
        if old is not leaf and (trees.is_numeric(leaf) or old != leaf):
            raise ValueError(f"{rule}: a leaf was {old!r}, and is now {leaf!r}")
    return split_traced([leaves[position] for position in layout.leaves])[1]
