"""Checks of the options of `Pipeline` and `Trainer`."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.core import checks, trees
from pipeactor.core.layer import Layer, Shared
from pipeactor.core.sharding import MODEL_AXIS, partition_spec, spec_of
from pipeactor.core.topology import Topology
from pipeactor.frontend.model import Model
from pipeactor.frontend.objective import Objective
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.launch.base import Launcher
from pipeactor.launch.local import Local
from pipeactor.plan.strategy import AUTO
from pipeactor.train.caller.batch_axes import checked_axes
from pipeactor.train.caller.batches import Splitting


def training(
    loss: Any,
    optimizer: Any,
    takes_targets: bool,
    *,
    schedule: str = AUTO,
    microbatches: int | None = None,
    per_microbatch: bool = False,
    chunks: int | None = None,
    batch_axes: Any = 0,
    has_aux: bool = False,
    stack: int | None = None,
    shard_optimizer: bool = False,
) -> tuple[Splitting, TrainConfig]:
    """The options that say how a step runs."""
    if loss is not None:
        checks.function("loss", loss)
    splitting = Splitting(
        None if microbatches is None else checks.integer("microbatches", microbatches),
        checked_axes(batch_axes, takes_targets),
        checks.flag("per_microbatch", per_microbatch),
    )
    objective = Objective(loss, checks.flag("has_aux", has_aux))
    stack = None if stack is None else checks.integer("stack", stack)
    shard_optimizer = checks.flag("shard_optimizer", shard_optimizer)
    return splitting, TrainConfig(objective, optimizer, schedule, chunks, stack, shard_optimizer)


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation like optax.sgd(0.1), not {optimizer!r}"
        )


def hardware(
    given: Any, replicas: int, shards: int, devices: Any, mesh: Any
) -> tuple[tuple[Layer, ...] | Model, Topology, int, dict[str, int] | None]:
    """The model, a stage's topology, each rank's devices, and the axes of a mesh, if it has one."""
    stage = Topology(1, replicas, shards)
    axes = None if mesh is None else _checked_mesh(mesh)
    size = math.prod(axes.values()) if axes else stage.shards
    count = max(size // stage.shards, 1) if devices is None else checks.integer("devices", devices)
    if axes is not None and size != count * stage.shards:
        raise ValueError(
            f"mesh={axes} has {size} devices, but a stage has devices={count} times shards={shards}"
        )
    model = given.snapshot() if isinstance(given, Model) else checked_layers(given)
    layers = [model.layer] if isinstance(model, Model) else model
    if axes is None and (count * shards > 1 or any(layer.specs is not None for layer in layers)):
        axes = {MODEL_AXIS: count * stage.shards}
    if count * shards > 1 and not isinstance(model, Model):
        model = tuple(map(_with_own_specs, model))
    return model, stage, count, axes


def _checked_mesh(mesh: Any) -> dict[str, int]:
    is_jaxs = isinstance(mesh, (jax.sharding.Mesh, jax.sharding.AbstractMesh))
    axes = mesh.shape if is_jaxs else mesh
    if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
        raise TypeError(
            f"mesh must map names to sizes, as {{'fsdp': 2, 'tensor': 2}}, not {mesh!r}"
        )
    if not axes:
        raise ValueError("mesh is empty: it needs at least one axis")
    return {name: checks.integer(f"mesh[{name!r}]", size) for name, size in axes.items()}


def _with_own_specs(layer: Layer) -> Layer:
    """An array's sharding does not travel with it, so it goes as `specs`."""
    if layer.specs is not None or not layer.jit:
        return layer
    leaves, treedef = jax.tree.flatten(layer.params)
    arrays = (leaf.array if isinstance(leaf, Shared) else leaf for leaf in leaves)
    specs = [spec_of(getattr(array, "sharding", None)) for array in arrays]
    if not any(specs):
        return layer
    return dataclasses.replace(layer, specs=jax.tree.unflatten(treedef, map(partition_spec, specs)))


def checked_layers(layers: Any) -> tuple[Layer, ...]:
    if not isinstance(layers, Iterable) or isinstance(layers, (str, dict)):
        raise TypeError(f"layers must be a list of Layer or a Model, not {type(layers).__name__}")
    layers = tuple(layers)
    if not layers:
        raise ValueError("layers is empty: a pipeline needs at least one layer")
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise TypeError(f"layers[{index}] must be a Layer, not {type(layer).__name__}")
    return layers


def checked_launcher(launcher: Any) -> Launcher:
    if launcher is not None and not isinstance(launcher, Launcher):
        raise TypeError(f"launcher must be a launcher such as Local(), not {launcher!r}")
    return launcher or Local()


def checked_counts(stages: Sequence[Any], layers: int) -> list[int]:
    counts = [checks.integer(f"stages[{i}]", count) for i, count in enumerate(stages)]
    if sum(counts) != layers:
        raise ValueError(f"stages={counts} adds up to {sum(counts)} layers, but there are {layers}")
    return counts


def model_stages(stages: Any) -> int:
    if isinstance(stages, (list, tuple)):
        raise ValueError(
            f"a Model takes stages as a count, not {stages}; pa.boundary says where to cut it"
        )
    return checks.integer("stages", stages)


def room(launcher: Launcher, devices: int, copies: int) -> int:
    """How many stages of `copies` ranks the launcher has room for, and at least one."""
    ranks = launcher._default_ranks(devices)
    if ranks is None:
        raise ValueError(f"the launcher {type(launcher).__name__} needs stages= to be given")
    return max(1, ranks // copies)


def stage_count(
    stages: Any, layers: int, chunks_per_stage: int, launcher: Launcher, devices: int, copies: int
) -> int:
    """`copies` is the number of ranks per stage."""
    if stages is None:
        stages = max(1, min(layers // chunks_per_stage, room(launcher, devices, copies)))
    count = checks.integer("stages", stages)
    if count * chunks_per_stage > layers:
        each = f" of {chunks_per_stage} pieces each" if chunks_per_stage > 1 else ""
        raise ValueError(
            f"{count} stages{each} need at least {count * chunks_per_stage} layers, "
            f"but there are only {layers}"
        )
    return count


def scalars(given: Any) -> dict[str, Any]:
    """`optimizer_args`, as Python numbers."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"optimizer_args must be a dict of scalars, not {type(given).__name__}")
    found = {}
    for name, value in (given or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"optimizer_args must have str keys, not {name!r}")
        is_array = trees.is_numeric(value) and not trees.is_key(value) and not np.ndim(value)
        found[name] = np.asarray(value).item() if is_array else value
        if not isinstance(found[name], (bool, int, float)):
            kind = trees.describe_leaf(value)
            raise TypeError(f"optimizer_args[{name!r}] must be a real scalar, not {kind}")
    return found


def check_keywords(name: str, given: Iterable[str], *takers: Callable[..., Any]) -> None:
    """Refuse a keyword that none of `takers` has."""
    parameters = (p for taker in takers for p in inspect.signature(taker).parameters.values())
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    checks.keywords(name, given, known)
