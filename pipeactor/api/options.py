"""Checks of the options of `Pipeline` and `Trainer`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeactor.core import checks, trees
from pipeactor.core.layer import Layer
from pipeactor.launch.base import Launcher
from pipeactor.launch.local import Local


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
