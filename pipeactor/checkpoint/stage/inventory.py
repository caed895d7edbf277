"""Everything of a checkpoint that one rank holds: parameters, layer state and optimizer state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.checkpoint.format.matching import Matcher
from pipeactor.checkpoint.format.reader import CheckpointReader
from pipeactor.checkpoint.format.records import LeafKey, Record, record
from pipeactor.checkpoint.format.zarr import LeafRange, NamedArray
from pipeactor.checkpoint.stage.held_arrays import HeldArray, held_by, leaf_keys
from pipeactor.checkpoint.stage.layer_state import SlicedState, StateToSave, WholeStates
from pipeactor.compute.replacement import Replacement, replace_array
from pipeactor.core import trees
from pipeactor.runtime.stage.session import Session
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.stage.optimizer_state import OptimizerState


class _OptimizerArray(NamedTuple):
    """A leaf of the optimizer's state, or a slice of one, which `OptimizerState` calls `name`."""

    key: LeafKey
    span: LeafRange | None
    name: str
    is_owner: bool


class Inventory:
    """A rank's arrays, by their names in a checkpoint. Without `optimizer`, its state is left out.

    The stage with the first layer saves what belongs to no stage, such as the optimizer's counts.
    """

    def __init__(
        self, model: StageModel, state: WholeStates | SlicedState, optimizer: OptimizerState | None
    ) -> None:
        self._layout, self._weights = model.layout, model.weights
        self._state, self._optimizer = state, optimizer
        self._is_list, self._is_first = self._layout.is_list, 0 in model.weights.layers
        self._params: dict[int, HeldArray] = {}
        """By slot, which the places of a tied leaf on this rank share."""
        for held in held_by(model.weights.layers, "params", self._layout):
            self._params.setdefault(model.weights.slot_at(*held.location), held)

    def owned_params(self) -> dict[int, HeldArray]:
        """Those that this stage saves, by slot."""
        return {slot: held for slot, held in self._params.items() if held.is_owner}

    def gather(
        self, session: Session, trainable_only: bool, copy: bool
    ) -> tuple[dict[str, Any], Iterator[NamedArray]]:
        """The stage's section of the manifest, but for its arrays, and those arrays.

        All of the stage's ranks must exhaust the iterator, but only the first gets anything.
        Without `copy`, the arrays must be written before the model changes.
        """
        state = StateToSave([], {}, {}) if session.replica else self._state.to_save()
        arrays = self._arrays(session, state, trainable_only, copy)
        if session.replica or session.shard:
            return {}, arrays
        records = self._param_records(omit_frozen=trainable_only) if self._is_first else {}
        without_data = {k: leaf for k, leaf in records.items() if {"tied_to", "omitted"} & {*leaf}}
        section = {
            "leaves": self.by_stored_name(without_data),
            "initial_state": self.by_stored_name(state.initial),
            "state_trees": state.trees,
        }
        return section, arrays

    def by_stored_name(self, by_key: Mapping[LeafKey, Any]) -> dict[str, Any]:
        return {key.stored_name(self._is_list): value for key, value in by_key.items()}

    def _arrays(
        self, session: Session, state: StateToSave, trainable_only: bool, copy: bool
    ) -> Iterator[NamedArray]:
        weights, on_host = self._weights, self._weights.placement.on_host

        def named(
            key: LeafKey, span: LeafRange | None, array: Any, changes: bool
        ) -> Iterator[NamedArray]:
            if session.replica or session.shard:
                return
            if copy and changes:
                array = _detached(array, in_place=key.kind == "state")
            yield NamedArray(key.stored_name(self._is_list), array, span)

        for slot, held in {} if session.replica else self.owned_params().items():
            if (trainable := weights.infos[slot].trainable) or not trainable_only:
                yield from named(held.key, held.span, on_host(weights.arrays[slot]), trainable)
        for (key, span), array in state.arrays:
            yield from named(key, span, on_host(array), True)
        for key, span, name, is_owner in self._optimizer_arrays():
            if self._optimizer and is_owner:
                yield from named(key, span, self._optimizer.fetch(session, name), True)

    def read(self, reader: CheckpointReader, matcher: Matcher) -> list[Replacement]:
        """The changes that a restore will make. Raises CheckpointError if it does not fit."""
        weights, optimizer = self._weights, self._optimizer
        provided = matcher.match(reader.of_kind("params"), self._param_records())
        changes = self._state.read(reader, matcher)
        if optimizer is not None:
            ours = {
                _optimizer_key(p): record(x) for p, x in optimizer.optimizer.whole_state.items()
            }
            if reader.is_list != self._is_list:
                reader.rename_optimizer_leaves(ours)
            provided |= matcher.match(reader.of_kind("optimizer"), ours)
        wanted: list[HeldArray | _OptimizerArray] = [*self._params.values()]
        wanted += [x for x in self._optimizer_arrays() if optimizer and optimizer.is_held(x.name)]
        wanted = [held for held in wanted if held.key in provided]
        for index, array in reader.read([(held.key, held.span) for held in wanted]):
            if isinstance(held := wanted[index], HeldArray):
                slot = weights.slot_at(*held.location)
                changes.append(replace_array(weights, weights.arrays, slot, array))
            elif optimizer is not None:
                changes += optimizer.replace(held.name, array)
        return changes

    def _param_records(self, omit_frozen: bool = False) -> dict[LeafKey, Record]:
        """Of the whole model. A tied leaf has data only at its earliest place."""
        keys, records = leaf_keys("params", self._layout), {}
        for number, leaf in self._layout.leaves.items():
            records[keys[number]] = found = record(leaf)
            if leaf.original != number:
                found["tied_to"] = list(keys[leaf.original])
            elif omit_frozen and not leaf.trainable:
                found["omitted"] = True
        return records

    def _optimizer_arrays(self) -> Iterator[_OptimizerArray]:
        if self._optimizer is None:
            return
        optimizer = self._optimizer.optimizer
        for name, (path, slicing, span) in optimizer.state_slices.items():
            own = LeafRange(*span, slicing.bounds) if slicing and span else None
            is_owner = self._is_first or optimizer.state_owners[name] is not None
            yield _OptimizerArray(_optimizer_key(path), own, name, is_owner)


def _optimizer_key(path: str) -> LeafKey:
    return LeafKey(None, f"optimizer{path}")


def _detached(array: Any, in_place: bool) -> Any:
    """What `Placement.on_host` gave, in memory that no later step donates or changes.

    It is copied at most once. `in_place` says that its owner may overwrite a NumPy array.
    """
    if trees.is_key(array) or getattr(array, "weak_type", False):  # NumPy would lose their types
        return jnp.copy(array)
    data = np.asarray(array)  # from an accelerator a copy, and on the CPU a view
    overwritten = in_place and not isinstance(array, jax.Array)
    return data if data.flags.owndata and not overwritten else data.copy()
