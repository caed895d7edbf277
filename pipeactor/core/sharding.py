"""A stage's mesh, the specs of arrays on it, and whether an array may go to the host."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

MODEL_AXIS = "model"

Spec = tuple[tuple[str, ...], ...]
"""For each axis of an array up to the last that is split, the axes of the mesh that split it."""

this_stage = threading.local()
"""On a stage's compute thread, `mesh` is what stands in for the meshes of the user's script."""


def spec_of(sharding: Any) -> Spec:
    """Of a `PartitionSpec` or a `NamedSharding`. Anything else counts as replicated."""
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    entries = list(spec) if isinstance(spec, PartitionSpec) else []
    names = [e if isinstance(e, tuple) else (e,) * isinstance(e, str) for e in entries]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names[0] if len(names) == 1 else tuple(names) or None for names in spec))


def split_axes(sharding: Any) -> set[int]:
    """The axes of an array that a spec, or a sharding, splits."""
    return {axis for axis, names in enumerate(spec_of(sharding)) if names}


def require_axes(names: Any, mesh: Mapping[str, int], who: str) -> None:
    if lacking := [name for name in names if name not in mesh]:
        raise ValueError(
            f"{who} names the axis {lacking[0]!r}, but a stage's mesh is {dict(mesh)}; give mesh= "
            "with the axes of your script"
        )


def stage_mesh(names: tuple[str, ...]) -> Any:
    """The mesh of this thread's stage, for one of the user's that had these axes."""
    if (mesh := getattr(this_stage, "mesh", None)) is None:
        raise ValueError(f"a Mesh with the axes {names} can go only to the layers of a stage")
    require_axes(names, mesh.shape, "a Mesh that the model uses")
    return mesh


def stays_on_device(device: Any) -> bool:
    """Whether arrays go between ranks by pulls alone. On a CPU, host memory is the faster way."""
    if (chosen := os.environ.get("PIPEACTOR_STAY_ON_DEVICE")) in ("0", "1"):
        return chosen == "1"
    return device.platform != "cpu"


def is_host(device: Any) -> bool:
    """Whether NumPy may share the device's buffers: it is a CPU, and treated as one."""
    return device.platform == "cpu" and not stays_on_device(device)
