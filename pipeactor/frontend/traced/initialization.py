"""Runs only the part of a model's `init` that makes one stage's weights."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pipeactor.compute import memory
from pipeactor.core.layer import Shared
from pipeactor.frontend.layout import Part
from pipeactor.ir import builder, slicing
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import CUSTOM_DERIVATIVES, REMAT
from pipeactor.ir.regions import AxisRange, Region
from pipeactor.ir.stored import MissingArrayError

logger = logging.getLogger("pipeactor")

_INLINED = REMAT | CUSTOM_DERIVATIVES
"""A `jit` stays a program of its own, so that XLA rounds as it does when `init` is called."""


def make_parts(init: Callable[[Any], Any], key: Any, parts: Sequence[Part]) -> list[Any]:
    """These parts of `init(key)`. It works under a trace, too.

    An `init` that cannot be traced runs whole, and the rest of what it made is dropped.
    """
    if not parts:
        return []
    try:
        graph, leaves = _trace(init, key)
    except MissingArrayError:
        raise
    except Exception as error:  # if tracing was not the cause, the plain call raises it again
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    else:
        return _compute(graph, leaves, key, parts)
    leaves = dict(enumerate(_leaves(init(key))))
    logger.warning("init cannot be traced, so each stage briefly held every leaf (%s)", cause)
    return [_take(leaves[part.leaf], part) for part in parts]


def _leaves(tree: Any) -> list[Any]:
    return [leaf.array if isinstance(leaf, Shared) else leaf for leaf in jax.tree.leaves(tree)]


def _trace(init: Callable[[Any], Any], key: Any) -> tuple[Graph, dict[int, Any]]:
    """The graph, and by position the leaves that are not among its outputs."""

    def trace(context: Callable[[], Any]) -> tuple[Graph, dict[int, Any]]:
        concrete: dict[int, Any] = {}

        def traced(key: jax.Array) -> list[Any]:
            with context():
                leaves = _leaves(init(key))
            concrete.update(
                (i, leaf) for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.core.Tracer)
            )
            return [0 if i in concrete else leaf for i, leaf in enumerate(leaves)]

        return builder.trace(traced, [key], _INLINED), concrete

    with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return trace(contextlib.nullcontext)
    # It looks at a value. If that does not depend on the key, it can be computed on the spot.
    return trace(jax.ensure_compile_time_eval)


def _compute(graph: Graph, concrete: dict[int, Any], key: Any, parts: Sequence[Part]) -> list[Any]:
    pending = [part for part in parts if part.leaf not in concrete]
    wanted = [Region(graph.outputs[part.leaf], _span(part)) for part in pending]
    steps = slicing.plan(graph, wanted)
    keys = {region: region.span.take(key) if region.span else key for region in steps.inputs}
    # Waiting for each step keeps the temporaries of only one alive. To ask that of a tracer walks
    # the whole trace.
    after = list if isinstance(key, jax.core.Tracer) else _finished
    arrays = steps.evaluate(graph, keys, wanted, after)
    made = dict(zip(pending, arrays, strict=True))
    return [made[part] if part in made else _take(concrete[part.leaf], part) for part in parts]


def _finished(arrays: Sequence[Any]) -> Sequence[Any]:
    memory.trim_after(jax.block_until_ready(arrays))
    return arrays


def _span(part: Part) -> AxisRange | None:
    return None if part.axis is None else AxisRange(part.axis, part.start, part.stop)


def _take(leaf: Any, part: Part) -> Any:
    span = _span(part)
    return span.take(leaf) if span else leaf
