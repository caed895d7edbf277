"""A rank's parts of a `Model`, by the names of the whole leaves in a checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pipeactor.checkpoint.format import arrays, manifest, zarr
from pipeactor.checkpoint.format.arrays import Record
from pipeactor.checkpoint.format.manifest import Manifest
from pipeactor.checkpoint.format.matching import Matcher, omitted
from pipeactor.checkpoint.format.tree import StoredTree
from pipeactor.checkpoint.stage.capture import Piece, detached
from pipeactor.checkpoint.stage.frozen import OwnedLeaf
from pipeactor.compute.replacement import Replacement, replace_array, replace_state
from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.core.trees import as_kind
from pipeactor.frontend.layout import Layout, Part, describe_types
from pipeactor.runtime.stage.session import Session
from pipeactor.train.stage.optimizer_state import OptimizerState


class _Held(NamedTuple):
    """The array `holder[key]`, which is the leaf `name` or a part of it. One stage `writes` it.

    The holder of a leaf of the optimizer's is the `OptimizerState`.
    """

    name: str
    part: zarr.LeafRange | None
    holder: Any
    key: Any
    writes: bool = True
    frozen: bool = False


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

    def owned(self) -> list[OwnedLeaf]:
        return [OwnedLeaf(0, x.name, x.key, x.part) for x in self._held_params() if x.writes]

    def gather(self, session: Session, trainable_only: bool, copy: bool) -> Iterator[Piece]:
        """The stage's ranks gather each array, and the first gets it to write.

        Without `copy`, it must be written before the model changes.
        """
        writes = session.replica == session.shard == 0
        unstored = (self._frozen() if trainable_only else {}) | self._later_places()
        about = {"leaves": unstored, "files": {}, "initial_state": self._initial()}
        if writes:
            yield lambda _: {manifest.ARRAYS: about}
        for held in [*self._held_params(), *self._held_state(), *self._held_by_optimizer()]:
            if not held.writes or held.name in unstored:
                continue
            if isinstance(held.holder, OptimizerState):
                whole = held.holder.fetch(session, held.key)
            elif session.replica == 0:
                whole = self._weights.placement.on_host(held.holder[held.key])
            if writes:
                whole = detached(whole) if copy and not held.frozen else whole
                yield functools.partial(_write, held.name, whole, held.part)

    def read(self, matcher: Matcher, found: Manifest) -> list[Replacement]:
        ours = {self._names[i]: arrays.record(leaf) for i, leaf in self._params.leaves.items()}
        ours |= self._later_places() | self._initial()
        for path, slot in self._optimizer.optimizer.whole_state.items() if self._optimizer else ():
            ours[f"optimizer{path}"] = arrays.record(slot)
        like = self._state and self._state.tree(dict.fromkeys(self._state.leaves, 0))
        with StoredTree(matcher, found) as stored:
            provided, changes = stored.match(ours, like, self._optimizer is not None), []
            for held in self._held_params():
                if held.name in provided:
                    value = stored.read(held.name, held.part)
                    changes.append(replace_array(self._weights, held.holder, held.key, value))
            for held in self._held_by_optimizer():
                if held.name in provided and held.holder.is_held(held.key):
                    changes += held.holder.replace(held.key, stored.read(held.name, held.part))
            states = [self._read_state(stored, provided, chunk) for chunk in self._weights.states]
        return changes + states

    def _read_state(self, stored: StoredTree, provided: set[str], chunk: int) -> Replacement:
        assert self._state is not None
        present = trees.unflatten(self._weights.states[chunk])

        def read(part: Part, held: Any) -> Any:
            if (name := self._state_names[part.leaf]) not in provided:
                return held
            array = stored.read(name, _slice(self._state, part))
            return as_kind(array, "weak") if stored.records[name].get("weak") else array

        def whole_type(position: int, held: Any) -> jax.ShapeDtypeStruct:
            if (name := self._state_names[position]) not in provided:
                return held
            leaf = stored.records[name]
            dtype = held.dtype if trees.is_key(held) else jnp.dtype(leaf["dtype"])
            return jax.ShapeDtypeStruct(leaf["shape"], dtype, weak_type=leaf.get("weak", False))

        types = [whole_type(*item) for item in self._state.read_types(present["types"]).items()]
        parts = list(map(read, self._state.parts[chunk], present["arrays"]))
        state = {"arrays": parts, "types": describe_types(types)}
        return replace_state(self._weights, chunk, state)

    def _held_params(self) -> Iterator[_Held]:
        layout, seen = self._params, set()
        for chunk, loaded in self._weights.layers.items():
            for position, part in enumerate(layout.parts[chunk]):
                if (slot := loaded.slots[position]) not in seen:  # tied parts share a slot
                    seen.add(slot)
                    name, owns = self._names[part.leaf], layout.holders(part)[0] == chunk
                    span, frozen = _slice(layout, part), not layout.leaves[part.leaf].trainable
                    yield _Held(name, span, self._weights.arrays, slot, owns, frozen)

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

    def _frozen(self) -> dict[str, Record]:
        leaves = self._params.leaves.items()
        return {self._names[i]: omitted(arrays.record(x)) for i, x in leaves if not x.trainable}

    def _initial(self) -> dict[str, Record]:
        leaves = self._state.leaves if self._state else {}
        return {self._state_names[i]: arrays.record(leaf) for i, leaf in leaves.items()}


def _write(name: str, array: Any, part: zarr.LeafRange | None, folder: Path) -> dict[str, Any]:
    return {manifest.ARRAYS: zarr.write(folder / manifest.ARRAYS, name, array, part)}


def _names(prefix: str, layout: Layout) -> dict[int, str]:
    return arrays.leaf_names(prefix, {i: leaf.path for i, leaf in layout.leaves.items()})


def _slice(layout: Any, part: Part) -> zarr.LeafRange | None:
    if part.axis is None:
        return None
    bounds = [0, *(each.stop for each in layout.parts_of(part.leaf))]
    return zarr.LeafRange(part.axis, part.start, part.stop, bounds)
