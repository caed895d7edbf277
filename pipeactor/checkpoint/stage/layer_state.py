"""Saving and restoring the layers' state, which a stage holds either whole or in slices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pipeactor.checkpoint.format.matching import Matcher
from pipeactor.checkpoint.format.reader import CheckpointReader, Request
from pipeactor.checkpoint.format.records import LeafKey, Record, leaf_names, record
from pipeactor.checkpoint.format.state_codec import StateCodec, combine
from pipeactor.checkpoint.stage.held_arrays import held_by, leaf_keys
from pipeactor.compute.replacement import Replacement, replace_state
from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.core.trees import as_kind, kind_of
from pipeactor.errors import CheckpointError
from pipeactor.frontend.layout import ParamLayout, Part
from pipeactor.frontend.traced import chunk_state


class StateToSave(NamedTuple):
    """A rank's state. `initial` and `trees` are as `CheckpointReader` will have them."""

    arrays: list[tuple[Request, Any]]
    initial: dict[LeafKey, Record]
    trees: dict[int, Any]


class WholeStates:
    """Each layer has a state of its own, whose structure may change. Make it before any does."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._codecs = {
            layer: StateCodec(state, weights.layers[layer].where)
            for layer, state in weights.states.items()
        }

    def to_save(self) -> StateToSave:
        found = StateToSave([], {}, {})
        for layer, codec in self._codecs.items():
            found.trees[layer], arrays = codec.encode(self._present(layer))
            found.arrays.extend(((LeafKey(layer, name), None), x) for name, x in arrays.items())
            found.initial.update(self._initial(layer))
        return found

    def read(self, reader: CheckpointReader, matcher: Matcher) -> list[Replacement]:
        read = self._read_tree if reader.is_list else self._read_leaves
        return [change for layer in self._weights.layers for change in read(reader, matcher, layer)]

    def _read_tree(
        self, reader: CheckpointReader, matcher: Matcher, layer: int
    ) -> list[Replacement]:
        """The stored tree replaces ours whole, unless the layer began with other leaves."""
        theirs, ours = _of_layer(reader.initial_state, layer), self._initial(layer)
        matcher.match(theirs, ours)
        is_stored, codec = layer in reader.state_trees, self._codecs.get(layer)
        if matcher.strict and is_stored != (codec is not None):
            name = matcher.name(LeafKey(layer, "state"))
            raise CheckpointError(f"{matcher.folder} is for another model: only one has the {name}")
        if codec is None:
            return []
        state = _decode(reader, layer, codec) if is_stored else ()
        is_alike = is_stored and theirs.keys() == ours.keys()
        if not matcher.strict and not (is_alike and codec.covers(state)):
            state, missing = combine(self._present(layer), state)
            matcher.missing += [matcher.name(LeafKey(layer, name)) for name in missing]
        return [replace_state(self._weights, layer, state)] if is_stored else []

    def _read_leaves(
        self, reader: CheckpointReader, matcher: Matcher, layer: int
    ) -> list[Replacement]:
        """A `Model` stores no tree, so its arrays go into the one that the layer has now."""
        state = self._present(layer) if layer in self._codecs else None
        leaves = _arrays_by_key(state)
        ours = {key: record(jnp.asarray(leaf)) for key, leaf in leaves.items()}
        keys = sorted(matcher.match(_of_layer(reader.initial_state, layer), ours))
        for index, array in reader.read([(key, None) for key in keys]):
            old = leaves[keys[index]]
            is_number = type(old) in trees.NUMBERS
            leaves[keys[index]] = array.item() if is_number else as_kind(array, kind_of(old))
        values = iter(leaves.values())
        state = jax.tree.map(lambda leaf: next(values) if _is_array(leaf) else leaf, state)
        return [replace_state(self._weights, layer, state)] if keys else []

    def _present(self, layer: int) -> Any:
        return trees.unflatten(self._weights.states[layer])

    def _initial(self, layer: int) -> dict[LeafKey, Record]:
        arrays = self._codecs[layer].initial_arrays if layer in self._codecs else {}
        return {LeafKey(layer, name): leaf for name, leaf in arrays.items()}


class SlicedState:
    """All layers share one state, of fixed structure, and hold the parts that `layout` gives."""

    def __init__(self, weights: Weights, layout: ParamLayout) -> None:
        self._weights, self._layout = weights, layout
        self._keys = leaf_keys("state", layout)
        self._held = list(held_by(weights.layers, "state", layout))
        self._initial = {self._keys[number]: record(x) for number, x in layout.leaves.items()}

    def to_save(self) -> StateToSave:
        states = self._present()
        arrays = [
            ((held.key, held.span), states[held.location.layer]["arrays"][held.location.array])
            for held in self._held
            if held.is_owner
        ]
        return StateToSave(arrays, self._initial, {})

    def read(self, reader: CheckpointReader, matcher: Matcher) -> list[Replacement]:
        wholes, parts = (self._read_tree if reader.is_list else self._read_slices)(reader, matcher)
        changes = []
        for layer, old in self._present().items():
            arrays = list(map(parts.get, self._layout.parts[layer], old["arrays"]))
            types = chunk_state.read_types(self._layout, old["types"]) | wholes
            state = chunk_state.make(arrays, types.values())
            changes.append(replace_state(self._weights, layer, state))
        return changes

    def _read_slices(
        self, reader: CheckpointReader, matcher: Matcher
    ) -> tuple[dict[int, Any], dict[Part, Any]]:
        """The stored type of each whole leaf, by number, and the arrays for this rank."""
        provided = matcher.match(reader.initial_state, self._initial)
        wholes, parts = {}, {}
        for number, key in self._keys.items():
            if key in provided:
                stored, initial = reader.leaves[key], self._layout.leaves[number]
                dtype = initial.dtype if trees.is_key(initial) else jnp.dtype(stored["dtype"])
                weak = stored.get("weak", False)
                wholes[number] = jax.ShapeDtypeStruct(stored["shape"], dtype, weak_type=weak)
        wanted = [held for held in self._held if held.key in provided]
        for index, array in reader.read([(held.key, held.span) for held in wanted]):
            part = wanted[index].part
            parts[part] = as_kind(array, "weak") if wholes[part.leaf].weak_type else array
        return wholes, parts

    def _read_tree(
        self, reader: CheckpointReader, matcher: Matcher
    ) -> tuple[dict[int, Any], dict[Part, Any]]:
        """The same from a single layer's checkpoint, whose arrays only its tree can name."""
        like = trees.flatten(self._layout.tree(dict.fromkeys(self._layout.leaves, 0)))
        state = _decode(reader, 0, StateCodec(like, "the model")) if reader.state_trees else None
        stored = {key: jnp.asarray(leaf) for key, leaf in _arrays_by_key(state).items()}
        provided = matcher.match({key: record(x) for key, x in stored.items()}, self._initial)
        wholes = {number: stored[key] for number, key in self._keys.items() if key in provided}
        wanted = (held.part for held in self._held if held.key in provided)
        return wholes, {part: part.of(wholes[part.leaf]) for part in wanted}

    def _present(self) -> dict[int, Any]:
        return {layer: trees.unflatten(state) for layer, state in self._weights.states.items()}


def _of_layer(leaves: Mapping[LeafKey, Record], layer: int) -> dict[LeafKey, Record]:
    return {key: leaf for key, leaf in leaves.items() if key.layer == layer}


def _decode(reader: CheckpointReader, layer: int, codec: StateCodec) -> Any:
    keys = list(_of_layer(reader.of_kind("state"), layer))
    arrays = {keys[i].name: array for i, array in reader.read([(key, None) for key in keys])}
    return codec.decode(reader.state_trees[layer], arrays)


def _arrays_by_key(state: Any) -> dict[LeafKey, Any]:
    """A state's arrays and numbers, by the names that a `Model` gives them."""
    pairs = jax.tree.leaves_with_path(state)
    paths = {i: jax.tree_util.keystr(path) for i, (path, x) in enumerate(pairs) if _is_array(x)}
    return {LeafKey(0, name): pairs[i][1] for i, name in leaf_names("state", paths).items()}


def _is_array(leaf: Any) -> bool:
    return trees.is_numeric(leaf) or isinstance(leaf, trees.NUMBERS)
