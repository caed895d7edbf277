"""Warnings about what is allowed, but would train something else than its author meant."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any

from pipeactor.compute.catalog import Catalog
from pipeactor.core import layer as layer_module
from pipeactor.core.layer import Layer

logger = logging.getLogger("pipeactor")


def about_keywords(layers: Sequence[Layer]) -> None:
    for index, layer in enumerate(layers):
        if names := layer_module.misplaced_keywords(layer):
            logger.warning(
                "%s is never given %s; declare it as keyword-only: fn(params, x, *, %s)",
                layer_module.describe(index, layer),
                " or ".join(names),
                ", ".join(names),
            )
            return  # the same function tends to be many layers


def about_parameters(catalog: Catalog) -> None:
    if not any(info.trainable for entry in catalog.entries for info in entry.infos):
        logger.warning(
            "the model has nothing to train: no jitted layer has a trainable array of floats "
            "(a Python number among the params is static)"
        )


def about_uncut(name: str, value: Any, rows: int) -> None:
    """`value` has no array to cut, but the rest of the batch is cut."""
    if isinstance(value, (list, tuple)) and len(value) == rows:
        _warn_once(
            f"{name} is a {type(value).__name__} with an item for each row, but only arrays are "
            f"cut, so every microbatch gets all of it; pass numpy.array({name}) or Microbatches"
        )


_warn_once = functools.cache(logger.warning)
