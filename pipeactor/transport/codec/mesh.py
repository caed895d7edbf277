"""Sends an array that is sharded over a stage's mesh as its shards.

All stages and replicas have meshes of one shape, and a rank talks to the ranks with its own shard
number. So each part goes to the device that has the same place in the other mesh.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from pipeactor.core.sharding import Spec, partition_spec, spec_of


class MeshParts(NamedTuple):
    """An array's distinct parts under `spec`, by the first of this rank's devices that has each.

    If it is `replicated`, it is divided only for the wire.
    """

    spec: Spec
    replicated: bool
    parts: dict[Any, jax.Array]


class StageMesh:
    """A rank's view of its stage's mesh. `replicate` runs on all of the stage's ranks together.

    Attributes:
        devices: Those of this rank, in the mesh's order.
    """

    def __init__(self, mesh: Mesh, replicate: Callable[[jax.Array], jax.Array]) -> None:
        self._mesh, self._replicate = mesh, replicate
        self.devices = [d for d in mesh.devices.flat if d.process_index == jax.process_index()]

    def divide(self, array: jax.Array, large: bool) -> MeshParts | None:
        """This rank's parts, or None if it sends the whole array.

        A `large` array that every rank holds is divided too, so that the network carries it once.
        """
        sharding, mesh = array.sharding, self._mesh
        if not isinstance(sharding, NamedSharding) or sharding.mesh != mesh:
            return None
        held = {shard.device: shard.data for shard in array.addressable_shards}
        if spec := spec_of(sharding):
            firsts = dict.fromkeys(self._sources(spec, array.shape))
            return MeshParts(spec, False, {device: held[device] for device in firsts})
        axis = next((i for i, size in enumerate(array.shape) if size % mesh.size == 0), None)
        if axis is None or not large or sharding.is_fully_addressable:
            return None
        spec = (*[()] * axis, mesh.axis_names)
        places = self._sharding(spec).addressable_devices_indices_map(array.shape)
        bounds = {d: index[axis].indices(array.shape[axis]) for d, index in places.items() if index}
        parts = {d: jax.lax.slice_in_dim(held[d], *bounds[d], axis=axis) for d in self.devices}
        return MeshParts(spec, True, parts)

    def assemble(
        self, spec: Spec, replicated: bool, shape: tuple[int, ...], parts: Sequence[Any]
    ) -> jax.Array:
        """The reverse of `divide`. The parts may be in host memory."""
        sources = self._sources(spec, shape)
        by_source = dict(zip(dict.fromkeys(sources), parts, strict=True))
        placed = jax.device_put([by_source[source] for source in sources], self.devices)
        array = jax.make_array_from_single_device_arrays(shape, self._sharding(spec), placed)
        return self._replicate(array) if replicated else array

    def _sources(self, spec: Spec, shape: tuple[int, ...]) -> list[Any]:
        """For each of this rank's devices, the first of them that has the same part."""
        places = self._sharding(spec).addressable_devices_indices_map(shape)
        firsts: dict[str, Any] = {}
        return [firsts.setdefault(str(places[device]), device) for device in self.devices]

    def _sharding(self, spec: Spec) -> NamedSharding:
        return NamedSharding(self._mesh, partition_spec(spec))
