"""Helpers for code that runs unchanged on one device and on several.

The collectives take an optional axis. With the name of a `shard_map`, `pmap` or `vmap` axis they
are those of `jax.lax`; with `None` they return their argument. Importing this starts no backend.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

__all__ = [
    "all_gather",
    "global_ranks",
    "is_distributed",
    "pmax",
    "pmean",
    "pmin",
    "process_id",
    "psum",
    "split_key_to_devices",
]


def psum(x: Any, axis_name: Hashable | None = None) -> Any:
    """Sum the pytree `x` over the axis, or return it if there is none."""
    return x if axis_name is None else jax.lax.psum(x, axis_name)


def pmean(x: Any, axis_name: Hashable | None = None) -> Any:
    """Average the pytree `x` over the axis, or return it if there is none."""
    return x if axis_name is None else jax.lax.pmean(x, axis_name)


def pmin(x: Any, axis_name: Hashable | None = None) -> Any:
    """Take the minimum of the pytree `x` over the axis, or return it if there is none."""
    return x if axis_name is None else jax.lax.pmin(x, axis_name)


def pmax(x: Any, axis_name: Hashable | None = None) -> Any:
    """Take the maximum of the pytree `x` over the axis, or return it if there is none."""
    return x if axis_name is None else jax.lax.pmax(x, axis_name)


def all_gather(x: Any, axis_name: Hashable | None = None, **options: Any) -> Any:
    """Gather the pytree `x` over the axis, or return it if there is none.

    `options` go to `jax.lax.all_gather`. With `tiled=True` the result has the same number of
    dimensions with and without an axis.
    """
    return x if axis_name is None else jax.lax.all_gather(x, axis_name, **options)


def split_key_to_devices(key: jax.Array, devices: Sequence[jax.Device] | Mesh) -> jax.Array:
    """Return `jax.random.split(key, len(devices))`, with key i on device i.

    A typed key gives typed keys, and a raw key raw ones. Given a mesh, the keys are sharded over
    all its axes. If the devices span several processes, each of them must pass the same key.
    """
    sharding = _one_row_each(devices)
    keys = jax.random.split(key, sharding.num_devices)
    if not jax.dtypes.issubdtype(keys.dtype, jax.dtypes.prng_key):
        return _place(np.asarray(keys), sharding)
    data = _place(np.asarray(jax.random.key_data(keys)), sharding)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys))


def is_distributed() -> bool:
    """Whether `jax.distributed` has been initialised in this process."""
    return jax.distributed.is_initialized()


def process_id() -> int:
    """This process's index in its `jax.distributed` world, or 0 if it is in none."""
    return jax.process_index() if is_distributed() else 0


def global_ranks(*, mesh: Mesh | None = None) -> jax.Array:
    """Return each local device's index in `jax.devices()`, with entry i on local device i.

    With `mesh`, its devices take the place of the local ones.
    """
    devices = jax.local_devices() if mesh is None else list(mesh.devices.flat)
    # Device ids will not do: they are not consecutive across processes.
    everywhere = jax.devices()
    ranks = np.array([everywhere.index(device) for device in devices], np.int32)
    return _place(ranks, _one_row_each(devices if mesh is None else mesh))


def _one_row_each(devices: Sequence[jax.Device] | Mesh) -> NamedSharding:
    if isinstance(devices, Mesh):
        return NamedSharding(devices, PartitionSpec(devices.axis_names))
    listed = np.array(devices, dtype=object)
    if listed.ndim != 1 or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must be a sequence of JAX devices, not {devices!r}")
    if not 0 < len(listed) == len(set(listed)):
        raise ValueError(f"devices must hold at least one device, and none twice: {devices!r}")
    return _one_row_each(Mesh(listed, ("devices",)))


def _place(rows: np.ndarray, sharding: NamedSharding) -> jax.Array:
    # Unlike device_put, this needs no word from the other processes.
    return jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)
