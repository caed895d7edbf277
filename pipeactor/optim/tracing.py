"""Traces `init` and `update` for the whole model, on shapes alone."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from pipeactor.ir.builder import trace
from pipeactor.ir.cond_to_select import cond_to_select
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import CALLS, REMAT
from pipeactor.optim import arguments
from pipeactor.optim.arguments import LOSS, Kinds
from pipeactor.optim.gradient import gradient, sum_dtype
from pipeactor.optim.state import StateLayout, StateSlice

MAX_TYPE_CHANGES = 8
MAX_GUESSES = 64

_Trace = tuple[Graph, StateLayout, Kinds]


class TracedOptimizer:
    """The optimizer's `init` and `update` as graphs.

    `init` maps params to state; `update` maps params, state, accumulators, divisor and the scalars
    of `kinds` to params and state. At first those are the loss, if `update` accepts it, and what
    else it cannot do without.

    An update may change the types in its state, as a float32 rate does to a bfloat16 moment.
    Both graphs use the types at which the state settles, so one program serves every step.
    """

    def __init__(self, optimizer: Any, model: Any) -> None:
        pairs = jax.tree.leaves_with_path(model)
        self._treedef: Any = jax.tree.structure(model)
        self._optimizer = optimizer
        self.names = [f"params{jax.tree_util.keystr(path)}" for path, _ in pairs]
        self.params = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for _, leaf in pairs]
        self._asked_for: list[str] = []
        self._guesses = 0
        try:
            jax.eval_shape(self._find_initial_layout, self.params)
            self.update, self.layout, self.kinds = self._trace_with_or_without_loss()
            self.init = _graph_of(self._init, self.params)
        except Exception as error:
            extra = "".join(f", {name}=..." for name in dict.fromkeys(self._asked_for))
            scalars = ", where each extra argument is a scalar" if extra else ""
            raise ValueError(
                f"optimizer must work as init(params) and update(grads, state, params{extra}) "
                f"under jax.jit{scalars}; it failed with {type(error).__name__}: {error}"
            ) from error
        self.state = {path: StateSlice(path) for path in self.layout.slots}

    def taking(self, kinds: Kinds) -> TracedOptimizer:
        """The same optimizer and state, with an `update` that is given these scalars."""
        other = copy.copy(self)
        try:
            other.update, other.kinds = self._trace(self.layout, kinds, settled=True)[0], kinds
        except Exception as error:
            raise ValueError(
                f"optimizer_args do not suit the optimizer: update(grads, state, params, "
                f"{arguments.describe(kinds)}) failed under jax.jit with "
                f"{type(error).__name__}: {error}"
            ) from error
        return other

    @property
    def decides_on_non_finite(self) -> bool:
        """Whether it has `optax.apply_if_finite`, whose user has said when to give up."""

        def is_guard(node: Any) -> bool:
            return isinstance(node, optax.ApplyIfFiniteState)

        state = self.layout.treedef.unflatten(self.layout.names)
        return any(map(is_guard, jax.tree.leaves(state, is_leaf=is_guard)))

    def _find_initial_layout(self, params: list[jax.Array]) -> None:
        self.initial_layout = StateLayout.of(self._optimizer.init(self._treedef.unflatten(params)))

    def _init(self, *params: jax.Array) -> list[jax.Array]:
        return self.layout.store(self._optimizer.init(self._treedef.unflatten(params)))

    def _trace_with_or_without_loss(self) -> _Trace:
        try:
            return self._trace_with_what_it_needs(((LOSS, float),))
        except Exception as error:
            with_loss = error
        try:
            return self._trace_with_what_it_needs(())
        except Exception as error:
            raise with_loss if LOSS in arguments.asked_for(error) else error from None

    def _trace_with_what_it_needs(self, kinds: Kinds) -> _Trace:
        """Their types are not known yet. Those are best that leave the state's counts integers."""
        try:
            return self._trace_until_settled(kinds)
        except Exception as error:
            names = [name for name in arguments.asked_for(error) if name not in dict(kinds)]
            if not names or LOSS in names or len(kinds) >= MAX_GUESSES:
                raise
            lack = error
        found: list[_Trace] = []
        errors: list[Exception] = []
        for guess in arguments.guesses(kinds, names):
            if (found or errors) and self._guesses >= MAX_GUESSES:
                break
            self._guesses += 1
            try:
                found.append(self._trace_with_what_it_needs(guess))
            except Exception as error:
                errors.append(error)
            if found and found[-1][1].keeps_integers_of(self.initial_layout):
                return found[-1]
        if found:
            return found[0]
        if arguments.is_refusal(errors[0], names):  # they were not its arguments after all
            raise lack
        self._asked_for[:0] = names
        raise errors[0]

    def _trace_until_settled(self, kinds: Kinds) -> _Trace:
        layout = self.initial_layout
        for _ in range(MAX_TYPE_CHANGES):
            graph, after = self._trace(layout, kinds)
            if after.slots == layout.slots:
                return graph, after, kinds
            layout = after
        raise ValueError("the types in its state change with every update")

    def _trace(
        self, layout: StateLayout, kinds: Kinds, *, settled: bool = False
    ) -> tuple[Graph, StateLayout]:
        """One step, and the layout of its new state. If `settled`, that has to fit the old one."""
        inputs = (
            self.params,
            [slot.abstract() for slot in layout.slots.values()],
            [jax.ShapeDtypeStruct(p.shape, sum_dtype(p.dtype)) for p in self.params],
            jax.ShapeDtypeStruct((), jnp.result_type(float)),
            [arguments.abstract(*pair) for pair in kinds],
        )
        flat, structure = jax.tree.flatten(inputs)
        after = layout

        # A new function each time, or JAX would answer from its cache of traces.
        def update(*args: jax.Array) -> list[jax.Array]:
            nonlocal after
            leaves, arrays, totals, divisor, scalars = jax.tree.unflatten(structure, args)
            pairs = zip(totals, leaves, strict=True)
            grads = [gradient(total, divisor, leaf.dtype) for total, leaf in pairs]
            extra = dict(zip(dict(kinds), scalars, strict=True))
            updated, state = self._apply(grads, layout.load(arrays), leaves, extra)
            if settled:
                layout.require_room_for(layout.after(state))
            else:
                after = layout.after(state)
            return [*updated, *after.store(state)]

        graph = _graph_of(update, flat)
        return graph, after

    def _apply(
        self, grads: list[jax.Array], state: Any, leaves: list[jax.Array], extra: dict[str, Any]
    ) -> tuple[list[jax.Array], Any]:
        params = self._treedef.unflatten(leaves)
        updates, state = self._optimizer.update(
            self._treedef.unflatten(grads), state, params, **extra
        )
        updated = jax.tree.leaves(optax.apply_updates(params, updates))
        for name, old, new in zip(self.names, leaves, updated, strict=True):
            if new.shape != old.shape:
                raise ValueError(f"an update reshapes {name} from {old.shape} to {new.shape}")
        return updated, state


def _graph_of(fn: Callable[..., list[jax.Array]], args: Sequence[Any]) -> Graph:
    return cond_to_select(trace(fn, args, CALLS | REMAT))
