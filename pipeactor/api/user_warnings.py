"""Warnings about what is allowed, but would train something else than its author meant."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

from pipeactor.core import layer as layer_module
from pipeactor.core.layer import Layer
from pipeactor.errors import PipelineError
from pipeactor.frontend.layout import ParamLayout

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


def about_parameters(layout: ParamLayout) -> None:
    if not any(leaf.trainable for leaf in layout.leaves.values()):
        logger.warning(
            "the model has nothing to train: no jitted layer has a trainable array of floats "
            "(a Python number among the params is static)"
        )


@contextlib.contextmanager
def behind(earlier: object) -> Iterator[None]:
    """If an `earlier` exception is ending a `with` block, the close's error must not hide it."""
    try:
        yield
    except PipelineError as error:
        if earlier is None:
            raise
        logger.error("a background save has failed, too: %s", error)
