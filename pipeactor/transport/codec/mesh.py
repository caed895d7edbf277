"""Sends an array that is sharded over a stage's mesh as its shards.

All stages and replicas have meshes of one shape, and a rank talks to the ranks with its own shard
number. So each part goes to the device that has the same place in the other mesh.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeactor.core.sharding import split_axis


class MeshParts(NamedTuple):
    """An array's parts along `axis`. If it is `replicated`, it is divided only for the wire."""

    axis: int
    replicated: bool
    parts: list[jax.Array]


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
        if (axis := split_axis(sharding)) is not None:
            return MeshParts(axis, False, [held[device] for device in self.devices])
        axis = next((i for i, size in enumerate(array.shape) if size % mesh.size == 0), None)
        if axis is None or not large or sharding.is_fully_addressable:
            return None
        places = self._sharding(axis).addressable_devices_indices_map(array.shape)
        bounds = {d: index[axis].indices(array.shape[axis]) for d, index in places.items() if index}
        parts = [jax.lax.slice_in_dim(held[d], *bounds[d], axis=axis) for d in self.devices]
        return MeshParts(axis, True, parts)

    def assemble(self, axis: int, replicated: bool, parts: Sequence[Any]) -> jax.Array:
        """The reverse of `divide`. The parts may be in host memory."""
        shape = list(parts[0].shape)
        shape[axis] *= self._mesh.size
        placed = jax.device_put(list(parts), self.devices)
        array = jax.make_array_from_single_device_arrays(tuple(shape), self._sharding(axis), placed)
        return self._replicate(array) if replicated else array

    def _sharding(self, axis: int) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, *self._mesh.axis_names))
