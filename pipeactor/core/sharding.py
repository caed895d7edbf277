"""Helpers that tell along which axis an array is sharded, and whether it may go to the host."""

from __future__ import annotations

import os
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec


def split_axis(sharding: Any) -> int | None:
    """The axis that a spec, or a sharding on a stage's mesh, splits. A mesh has only one axis."""
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    if not isinstance(spec, PartitionSpec):
        return None
    return next((axis for axis, names in enumerate(spec) if names), None)


def stays_on_device(device: Any) -> bool:
    """Whether arrays go between ranks by pulls alone. On a CPU, host memory is the faster way."""
    if (chosen := os.environ.get("PIPEACTOR_STAY_ON_DEVICE")) in ("0", "1"):
        return chosen == "1"
    return device.platform != "cpu"


def is_host(device: Any) -> bool:
    """Whether NumPy may share the device's buffers: it is a CPU, and treated as one."""
    return device.platform == "cpu" and not stays_on_device(device)
