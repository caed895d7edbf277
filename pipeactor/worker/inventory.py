"""A rank's parameters and optimizer state, by layer and by the names that a checkpoint uses."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from pipeactor.checkpoint.arrays import Record, record
from pipeactor.checkpoint.state import as_kind, kind_of
from pipeactor.compute.loaded_layer import LeafInfo
from pipeactor.core import trees
from pipeactor.worker.stage_model import StageModel
from pipeactor.worker.training import Training

Replacement = Callable[[], None]
"""Puts a stored value in the place of the present one. Until then it waits in host memory."""


class Inventory:
    """The layer None stands for the optimizer's leaves that belong to the whole model."""

    def __init__(self, model: StageModel, training: Training | None) -> None:
        self._catalog, self._weights = model.catalog, model.weights
        self.has_optimizer = training is not None
        self._places: dict[int | None, dict[str, tuple[Any, Any]]] = {None: {}}
        """By layer and name, the container of an array and its key there."""
        for index, loaded in model.weights.layers.items():
            self._places[index] = {
                name: (model.weights.arrays, loaded.slots[info.position])
                for info, name in self._names(index).items()
                if model.catalog.is_original(info)
            }
        if training is not None:
            for path, owner in training.optimizer.state_owners.items():
                layer = None if owner is None else training.trained[owner].layer
                self._places[layer][f"optimizer{path}"] = (training.optimizer.state, path)

    def _names(self, layer: int) -> dict[LeafInfo, str]:
        infos = self._catalog.entries[layer].infos
        uses = Counter(info.path for info in infos)  # a class may give two children one key
        return {i: f"params{i.path}" + f"#{i.position}" * (uses[i.path] > 1) for i in infos}

    def arrays(self, layer: int | None) -> dict[str, Any]:
        """A tied leaf is here only at its earliest place."""
        return {name: holder[key] for name, (holder, key) in self._places[layer].items()}

    def later_places(self, layer: int | None) -> dict[str, Record]:
        """The records of the tied leaves that are stored at an earlier place."""
        records = {}
        for info, name in ({} if layer is None else self._names(layer)).items():
            if info.tie is not None and not self._catalog.is_original(info):
                first = self._catalog.ties[info.tie][0]
                place = [first.layer, self._names(first.layer)[first]]
                records[name] = record(info) | {"tied_to": place}
        return records

    def replacements(self, layer: int | None, stored: Mapping[str, Any]) -> list[Replacement]:
        made: list[Replacement] = []
        make: Callable[[], Any]
        for name, (holder, key) in self._places[layer].items():
            if holder is self._weights.arrays and self._weights.shardings[key] is None:
                value = as_kind(stored[name], kind_of(holder[key]))  # a plain layer's
                make = functools.partial(self._weights.place, key, value)
            else:
                make = self._on_devices(stored[name], holder[key])
            made.append(functools.partial(_assign, holder, key, make))
        return made

    def state_replacement(self, layer: int, state: Any) -> Replacement:
        weights = self._weights
        make = functools.partial(
            weights.place_state, trees.flatten(state), weights.layers[layer].jit
        )
        return functools.partial(_assign, weights.states, layer, make)

    def _on_devices(self, value: Any, like: jax.Array) -> Callable[[], Any]:
        placement, shape, sharding = self._weights.placement, like.shape, like.sharding
        if trees.is_key(like) or like.weak_type:
            value = as_kind(value, kind_of(like))
            return lambda: placement.copy(placement.put(value, sharding))
        # Only this process's parts are kept, each in memory of its own, which may be donated.
        indices = sharding.addressable_devices_indices_map(shape)
        parts = {device: np.array(value[index]) for device, index in indices.items()}
        return lambda: jax.make_array_from_single_device_arrays(
            shape, sharding, [jax.device_put(part, device) for device, part in parts.items()]
        )


def _assign(holder: Any, key: Any, make: Callable[[], Any]) -> None:
    holder[key] = make()
