"""A rank's parts of a `Model`, by the names of the whole leaves in a checkpoint of format 2."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pipeactor.checkpoint import arrays, manifest, zarr
from pipeactor.checkpoint.arrays import Record
from pipeactor.checkpoint.manifest import Manifest
from pipeactor.checkpoint.state import as_kind
from pipeactor.checkpoint.tree import StoredTree
from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.model.layout import Layout, Part, describe_types
from pipeactor.worker.optimizer_state import OptimizerState
from pipeactor.worker.replacement import Replacement, replace_array, replace_state
from pipeactor.worker.session import Session


class _Held(NamedTuple):
    """The array `holder[key]`, which is the leaf `name` or a part of it. One stage `writes` it.

    The holder of a leaf of the optimizer's is the `OptimizerState`.
    """

    name: str
    part: zarr.LeafRange | None
    holder: Any
    key: Any
    writes: bool = True


class ModelInventory:
    """`weights` has the chunks that this rank runs. The one with chunk 0 writes what all share."""

    def __init__(
        self,
        weights: Weights,
        params: Layout,
        state: Layout | None,
        optimizer: OptimizerState | None,
    ) -> None:
        self._weights, self._params, self._state = weights, params, state
        self._optimizer, self._first = optimizer, 0 in weights.layers
        self._names = _names("params", params)
        self._state_names = _names("state", state) if state else {}

    def write(self, session: Session, folder: Path) -> dict[str, Any]:
        """The manifest's parts. The stage's ranks gather each array, and the first writes it."""
        writes = session.replica == session.shard == 0
        shares = [{"leaves": self._later_places(), "files": {}, "initial_state": self._initial()}]
        for held in [*self._held_params(), *self._held_state(), *self._held_by_optimizer()]:
            if held.writes and isinstance(held.holder, OptimizerState):
                whole = held.holder.fetch(session, held.key)
            elif held.writes and session.replica == 0:
                whole = self._weights.placement.on_host(held.holder[held.key])
            else:
                continue
            if writes:
                shares.append(zarr.write(folder / manifest.ARRAYS, held.name, whole, held.part))
        return manifest.merge({manifest.ARRAYS: share} for share in shares) if writes else {}

    def read(self, folder: Path, found: Manifest) -> list[Replacement]:
        ours = {self._names[i]: arrays.record(leaf) for i, leaf in self._params.leaves.items()}
        ours |= self._later_places() | self._initial()
        for path, slot in self._optimizer.optimizer.whole_state.items() if self._optimizer else ():
            ours[f"optimizer{path}"] = arrays.record(slot)
        like = self._state and self._state.tree(dict.fromkeys(self._state.leaves, 0))
        stored = StoredTree(folder, found, ours, like, self._optimizer is not None)
        changes = [
            replace_array(self._weights, held.holder, held.key, stored.read(held.name, held.part))
            for held in self._held_params()
        ]
        for held in self._held_by_optimizer():
            if held.holder.is_held(held.key):
                changes += held.holder.replace(held.key, stored.read(held.name, held.part))
        return changes + [self._read_state(stored, chunk) for chunk in self._weights.states]

    def _read_state(self, stored: StoredTree, chunk: int) -> Replacement:
        assert self._state is not None

        def read(part: Part) -> Any:
            name = self._state_names[part.leaf]
            array = stored.read(name, _slice(self._state, part))
            return as_kind(array, "weak") if stored.records[name].get("weak") else array

        def whole_type(position: int, initial: Any) -> jax.ShapeDtypeStruct:
            leaf = stored.records[self._state_names[position]]
            dtype = initial.dtype if trees.is_key(initial) else jnp.dtype(leaf["dtype"])
            return jax.ShapeDtypeStruct(leaf["shape"], dtype, weak_type=leaf.get("weak", False))

        types = describe_types(whole_type(*item) for item in self._state.leaves.items())
        state = {"arrays": list(map(read, self._state.parts[chunk])), "types": types}
        return replace_state(self._weights, chunk, state)

    def _held_params(self) -> Iterator[_Held]:
        layout, seen = self._params, set()
        for chunk, loaded in self._weights.layers.items():
            for position, part in enumerate(layout.parts[chunk]):
                if (slot := loaded.slots[position]) not in seen:  # tied parts share a slot
                    seen.add(slot)
                    name, owns = self._names[part.leaf], layout.holders(part)[0] == chunk
                    yield _Held(name, _slice(layout, part), self._weights.arrays, slot, owns)

    def _held_state(self) -> Iterator[_Held]:
        for chunk, flat in self._weights.states.items():
            assert self._state is not None
            held = trees.unflatten(flat)["arrays"]
            for index, part in enumerate(self._state.parts[chunk]):
                yield _Held(self._state_names[part.leaf], _slice(self._state, part), held, index)

    def _held_by_optimizer(self) -> Iterator[_Held]:
        if self._optimizer is None:
            return
        optimizer = self._optimizer.optimizer
        for key, (path, slicing, span) in optimizer.state_slices.items():
            part = zarr.LeafRange(*span, slicing.bounds) if slicing and span else None
            writes = self._first or optimizer.state_owners[key] is not None
            yield _Held(f"optimizer{path}", part, self._optimizer, key, writes)

    def _later_places(self) -> dict[str, Record]:
        """The records of the leaves that the user has tied to an earlier one."""
        return {
            self._names[i]: arrays.record(leaf) | {"tied_to": [0, self._names[leaf.original]]}
            for i, leaf in self._params.leaves.items()
            if leaf.original != i
        }

    def _initial(self) -> dict[str, Record]:
        leaves = self._state.leaves if self._state else {}
        return {self._state_names[i]: arrays.record(leaf) for i, leaf in leaves.items()}


def _names(prefix: str, layout: Layout) -> dict[int, str]:
    return arrays.leaf_names(prefix, {i: leaf.path for i, leaf in layout.leaves.items()})


def _slice(layout: Any, part: Part) -> zarr.LeafRange | None:
    if part.axis is None:
        return None
    bounds = [0, *(each.stop for each in layout.parts_of(part.leaf))]
    return zarr.LeafRange(part.axis, part.start, part.stop, bounds)
