"""The parameters and layer state that one rank holds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from pipeactor.compute import loading, memory
from pipeactor.compute.compiler import Tuning
from pipeactor.compute.keys import Keys
from pipeactor.compute.loaded_layer import LeafInfo, LoadedLayer
from pipeactor.compute.placement import Placement
from pipeactor.core import layer as layer_module
from pipeactor.core import signature, trees
from pipeactor.core.failure import blame
from pipeactor.core.layer import Layer
from pipeactor.core.trees import Flat
from pipeactor.ir import stored


class Weights:
    """The parameters and layer state of one rank.

    An array's slot is its index in `arrays`. The places of a tied leaf on this rank share one.

    Attributes:
        arrays, infos, shardings: By slot. A plain layer's arrays stay as given, with no sharding.
        states: The state of the layers that have one, by layer.
        fingerprints: Of what each layer's `init` made, if several processes must agree on it.
            With `compare_given`, also of the parameters that a layer came with.
    """

    def __init__(
        self,
        owned: Mapping[int, Layer],
        keys: Keys,
        placement: Placement,
        *,
        compare: bool = False,
        compare_given: bool = False,
        shapes_only: bool = False,
    ) -> None:
        self.placement = placement
        self.layers: dict[int, LoadedLayer] = {}
        self.arrays: list[Any] = []
        self.infos: list[LeafInfo] = []
        self.shardings: list[Sharding | None] = []
        self.states: dict[int, Flat] = {}
        self.fingerprints: dict[int, tuple[Any, ...]] = {}
        self._tie_slots: dict[str, int] = {}
        self._keys, self._compare, self._shapes_only = keys, compare, shapes_only
        self._compare_given = compare_given
        for index, layer in sorted(owned.items()):
            self._load(index, layer)

    def _load(self, index: int, layer: Layer) -> None:
        traits, placement = layer._traits(index), self.placement
        postpone = layer.jit and (placement.size > 1 or self._shapes_only)
        key = functools.partial(self._keys.for_init, traits.key_index)
        with blame(f"init of {traits.name}", index):
            with placement.tracing() if postpone else contextlib.nullcontext():
                own = layer if postpone else layer._sharing(self._tied_arrays())
                made = loading.make_params(own, key, postpone=postpone)
            if layer.state is not None:
                state = layer.state() if loading.is_function(layer.state) else layer.state
                layer_module.check_tree("state", state)
                self.states[index] = self.place_state(trees.flatten(state), layer.jit)
        with blame(traits.name, index, argument=True):
            infos = loading.describe(index, layer, made)
            specs = loading.specs(layer, made, infos, placement.axes) if layer.jit else []
            shardings = list(map(placement.sharding, specs))
            if self._compare_given if layer.init is None else self._compare:
                self.fingerprints[index] = tuple(loading.fingerprint(made, placement))
            arrays = self._make(key, made, infos, shardings) if layer.jit else None
        slots = {}
        for i, info in enumerate(infos):
            slot = len(self.arrays)
            if info.tie is not None:
                slot = self._tie_slots.setdefault(info.tie, slot)
            if slot == len(self.arrays):
                self.infos.append(info)
                self.arrays.append(_read_only(made.leaves[info.position]))
                self.shardings.append(None)
            if arrays is not None and self.shardings[slot] is None:
                first = self.infos[slot] is info
                self.shardings[slot] = shardings[i]
                self.arrays[slot] = arrays[i] if first else self.place(slot, self.arrays[slot])
            slots[info.position] = slot
        self.layers[index] = LoadedLayer(index, layer, made.leaves, made.rebuild, infos, slots)

    def _tied_arrays(self) -> dict[str, Any]:
        return {tie: self.arrays[slot] for tie, slot in self._tie_slots.items()}

    def _make(
        self,
        make_key: Callable[[], jax.Array],
        made: loading.UnplacedParams,
        infos: list[LeafInfo],
        shardings: list[Sharding],
    ) -> list[Any]:
        if self._shapes_only:
            return [signature.Abstract(info.shape, info.dtype, False) for info in infos]
        leaves = [made.leaves[info.position] for info in infos]
        pending = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]
        computed: dict[int, Any] = {}
        if pending and (recipe := made.recipe):
            # Each device computes only its own part, so no leaf is ever whole anywhere.
            key = self.placement.put(make_key())
            run = recipe.function(recipe.inputs, recipe.outputs)
            layouts = [shardings[i] for i in pending]
            program = self.placement.compile(
                run, [key], out_shardings=layouts, tuning=Tuning.REPRODUCIBLE
            )
            self.placement.before_launch()
            computed = dict(zip(pending, program(key), strict=True))
        for i, info in enumerate(infos):
            if info.tie in self._tie_slots:  # an earlier layer's array serves for it
                computed[i] = None
            elif not info.trainable and stored.was_read(leaves[i]):  # nothing will overwrite it
                computed[i] = self.placement.put(leaves[i], shardings[i])
            elif i not in computed:  # the original goes at once, so that no two of each exist
                computed[i] = self._own(leaves[i], shardings[i])
                leaves[i] = made.leaves[info.position] = computed[i]
                memory.trim_after([computed[i]])
        return [computed[i] for i in range(len(infos))]

    def slot_at(self, layer: int, array: int) -> int:
        """The slot of a layer's array, by its index among that layer's arrays."""
        loaded = self.layers[layer]
        return loaded.slots[loaded.infos[array].position]

    def place(self, slot: int, array: Any) -> Any:
        """A whole array, laid out as that slot is."""
        sharding = self.shardings[slot]
        return _read_only(array) if sharding is None else self._own(array, sharding)

    def _own(self, array: Any, sharding: Sharding) -> jax.Array:
        """A copy that nobody else can change, and that a program may be given to overwrite."""
        if isinstance(array, (np.ndarray, np.generic)):
            array = trees.narrowed(array)
        elif isinstance(array, trees.NUMBERS):
            array = jnp.asarray(array)
        return self.placement.copy(self.placement.put(array, sharding))

    def place_state(self, state: Flat, jit: bool) -> Flat:
        if not jit:
            return state
        layout, arrays = signature.split(state)
        return layout.fill([self._own(array, self.placement.replicated) for array in arrays])

    def whole(self, slot: int) -> Any:
        return self.placement.local(self.arrays[slot])

    def states_on_host(self) -> dict[int, Any]:
        return {
            index: trees.unflatten(Flat(skeleton, list(map(self.placement.on_host, leaves))))
            for index, (skeleton, leaves) in self.states.items()
        }

    def params(self) -> dict[int, Any]:
        arrays = [self.placement.on_host(array) for array in self.arrays]
        return {index: loaded.params(arrays) for index, loaded in self.layers.items()}


def _read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array
