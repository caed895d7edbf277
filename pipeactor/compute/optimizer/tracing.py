"""Traces `init` and `update` for the whole model, on shapes alone."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from pipeactor.compute.graph import Graph
from pipeactor.compute.optimizer.branches import BranchlessGraph
from pipeactor.compute.optimizer.gradient import gradient, sum_dtype
from pipeactor.compute.optimizer.state import StateLayout, StateSlice

MAX_TYPE_CHANGES = 8


class TracedOptimizer:
    """The optimizer's `init` and `update` as graphs.

    `init` maps params to state; `update` maps params, state, accumulators and divisor to params
    and state.

    An update may change the types in its state, as a float32 rate does to a bfloat16 moment.
    Both graphs use the types at which the state settles, so one program serves every step.
    """

    def __init__(self, optimizer: Any, model: Any) -> None:
        pairs = jax.tree.leaves_with_path(model)
        self._treedef: Any = jax.tree.structure(model)
        self._optimizer = optimizer
        self.names = [f"params{jax.tree_util.keystr(path)}" for path, _ in pairs]
        self.params = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for _, leaf in pairs]
        try:
            jax.eval_shape(self._find_initial_layout, self.params)
            self.update = self._trace_until_settled()
            self.init: Graph = BranchlessGraph(self._init, self.params)
        except Exception as error:
            raise ValueError(
                "optimizer must work as init(params) and update(grads, state, params) under "
                f"jax.jit, with no extra arguments; it failed with {type(error).__name__}: {error}"
            ) from error
        self.state = {path: StateSlice(path) for path in self.layout.slots}

    def _find_initial_layout(self, params: list[jax.Array]) -> None:
        self.layout = StateLayout.of(self._optimizer.init(self._treedef.unflatten(params)))

    def _init(self, *params: jax.Array) -> list[jax.Array]:
        return self.layout.store(self._optimizer.init(self._treedef.unflatten(params)))

    def _trace_until_settled(self) -> Graph:
        accumulators = [jax.ShapeDtypeStruct(p.shape, sum_dtype(p.dtype)) for p in self.params]
        divisor = jax.ShapeDtypeStruct((), jnp.result_type(float))
        for _ in range(MAX_TYPE_CHANGES):
            before = self.layout
            state = [slot.abstract() for slot in before.slots.values()]
            # A new function each time, or JAX would answer from its cache of traces.
            graph = BranchlessGraph(
                lambda *args: self._update(*args), [*self.params, *state, *accumulators, divisor]
            )
            if self.layout.slots == before.slots:
                return graph
        raise ValueError("the types in its state change with every update")

    def _update(self, *args: jax.Array) -> list[jax.Array]:
        """One step. Leaves the layout of the new state in `self.layout`."""
        count = len(self.params)
        leaves, arrays, accumulators = args[:count], args[count : -count - 1], args[-count - 1 : -1]
        params = self._treedef.unflatten(leaves)
        grads = self._treedef.unflatten(
            [
                gradient(total, args[-1], p.dtype)
                for total, p in zip(accumulators, leaves, strict=True)
            ]
        )
        updates, state = self._optimizer.update(grads, self.layout.load(arrays), params)
        updated = jax.tree.leaves(optax.apply_updates(params, updates))
        for name, old, new in zip(self.names, leaves, updated, strict=True):
            if new.shape != old.shape:
                raise ValueError(f"an update reshapes {name} from {old.shape} to {new.shape}")
        self.layout = self.layout.after(state)
        return [*updated, *self.layout.store(state)]
