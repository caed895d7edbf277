"""A rank's side of `set_params`, `optimizer_state` and `set_optimizer_state`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeactor.compute.replacement import Replacement, put_in_place, replace_array, replace_state
from pipeactor.core import new_values, pickling, trees
from pipeactor.core.failure import blame
from pipeactor.core.new_values import GivenTree
from pipeactor.core.trees import as_kind, kind_of
from pipeactor.protocol import messages as m
from pipeactor.protocol.commit import Prepared
from pipeactor.protocol.events import Outgoing
from pipeactor.runtime.stage.session import Session, done
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.stage.training import Training
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload

logger = logging.getLogger("pipeactor")

_VALUES = (*trees.NUMBERS, str, bytes, np.ndarray, np.generic)


class NewValues(NamedTuple):
    """The new values for one stage. Each item for a layer begins with the layer's index.

    Attributes:
        params: The index among the layer's arrays, and the array.
        state: The index among a chunk's arrays of state, the leaf's name, and the array.
        statics: The path and the value of a leaf that is not an array, and so may not change.
        optimizer: The name of a leaf or slice of the optimizer's state, and the array.
    """

    params: list[tuple[int, int, Any]]
    state: list[tuple[int, int, str, Any]]
    statics: list[tuple[int, str, Any]]
    optimizer: list[tuple[str, Any]]


@dataclass
class SetParamsTransaction:
    """Takes new weights or optimizer state, which wait in host memory until the decision."""

    session: Session
    payload: Payload
    model: StageModel
    training: Training | None
    _changes: list[Replacement] = field(default_factory=list)

    def prepare(self) -> Prepared:
        weights = self.model.weights
        with blame("set_params", argument=True):
            new = NewValues(*payloads.unpack_tree(self.payload))
            self.payload.frames.clear()
            self._check_statics(new)
            self._changes += self._replace_states(new)
            while new.params:
                layer, index, array = new.params.pop()
                slot = weights.slot_at(layer, index)
                self._changes.append(replace_array(weights, weights.arrays, slot, array))
            while new.optimizer and self.training:
                self._changes += self.training.optimizer_state.replace(*new.optimizer.pop())
        return Prepared()

    def _check_statics(self, new: NewValues) -> None:
        present: dict[int, dict[str, Any]] = {}
        for layer, path, leaf in new.statics:
            if layer not in present:
                loaded = self.model.weights.layers[layer]
                tree = loaded.params(dict.fromkeys(loaded.slots.values()))
                present[layer] = GivenTree("", tree, jit=loaded.jit).rest()
            require_unchanged(f"params[{layer}]", path, leaf, present[layer])

    def _replace_states(self, new: NewValues) -> list[Replacement]:
        weights = self.model.weights
        states = {chunk: trees.unflatten(weights.states[chunk]) for chunk, *_ in new.state}
        for chunk, index, name, value in new.state:
            old = states[chunk]["arrays"][index]
            array = new_values.fitted(name, value, old)
            states[chunk]["arrays"][index] = as_kind(array, kind_of(old))
        return [replace_state(weights, chunk, state) for chunk, state in states.items()]

    def commit(self) -> None:
        if self.training is None:
            put_in_place(self._changes)
        else:
            self.training.replace(self.session, self._changes)

    def abort(self) -> None:
        self._changes.clear()


def require_unchanged(
    name: str, path: str, new: Any, present: Mapping[str, Any], getter: str = "params"
) -> None:
    """Refuse a new value for a leaf that is not an array. `present` has those leaves by path."""
    name += path
    if path not in present:
        raise ValueError(f"the tree must be shaped like {getter}(), which has no leaf at {name}")
    old = present[path]
    if (same := _is_same(old, new)) is None:
        logger.warning(
            "set_%s keeps %s, which is not an array, although it may differ", getter, name
        )
    elif not same:
        raise ValueError(
            f"{name} is {old!r}, which is not an array and so cannot be set to {new!r}; put None "
            "there, or make it an array from the start"
        )


def _is_same(old: Any, new: Any) -> bool | None:
    """Whether they are equal, or None if unknown: a pickled copy need not equal its original."""
    if isinstance(old, _VALUES):
        return np.array_equal(old, new) or repr(old) == repr(new)
    if type(old).__name__ != type(new).__name__:
        return False
    if hasattr(old, "__name__") and hasattr(new, "__name__"):
        return old.__name__ == new.__name__
    with contextlib.suppress(Exception):
        if (old == new) is True or _stable_pickle(old) == _stable_pickle(new):
            return True
    return None


def _stable_pickle(leaf: Any) -> bytes:
    """The pickle of a copy, since a first pickle may differ, as a jitted function's does."""
    return pickling.dumps(pickling.loads(pickling.dumps(leaf)))


def optimizer_state(session: Session, request: m.FetchOptimizer, training: Training) -> Outgoing:
    """Rank 0 gives the state's layout, and each stage's first rank its leaves or slices."""
    optimizer, leaves = training.optimizer, []
    if request.places_only:
        places = [
            (name, path, span and tuple(span))
            for name, (path, _, span) in optimizer.state_slices.items()
        ]
        types = (optimizer.state_layout, optimizer.initial_state) if session.rank == 0 else None
        return done(request, (types, places))
    for name, (path, _, span) in optimizer.state_slices.items():
        if optimizer.state_owners[name] is not None or session.stage == 0:
            leaf = training.optimizer_state.fetch(session, name)
            if session.replica == session.shard == 0:
                leaves.append((path, span and (span.axis, span.start), leaf))
    return done(request, (optimizer.state_layout if session.rank == 0 else None, leaves))
