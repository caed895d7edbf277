"""Detects a `custom_vjp` or `custom_jvp` rule that reads a tracer or a variable that changes.

`jax.grad(fn)` runs a rule when it is called. A cut model is traced first and differentiated later,
when a variable that the rule closes over may have another value, or be a tracer that has ended.
"""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from pipeactor.core import compat, settings, trees
from pipeactor.core.signature import is_inexact
from pipeactor.frontend.traced.tracing import ModelTrace, Role
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import nested
from pipeactor.ir.traced_rule import has_own_rule

logger = logging.getLogger("pipeactor")

OnOperation = Callable[[JaxprEqn], None]
Again = Callable[[OnOperation | None], Sequence[JaxprEqn]]
"""Traces the same function anew, and calls back with each operation as it is made."""


class LeakError(ValueError):
    """A custom derivative has captured a tracer from the model's function."""

    def __init__(self) -> None:
        super().__init__(
            "a custom derivative closes over a traced value. A Model runs the rule after its "
            "function has returned, so pass the value as an argument or a residual"
        )


def require_no_leak(trace: ModelTrace) -> None:
    """Differentiate the trace, which raises if a rule closes over one of its values."""
    leaves = trace.model.layouts[Role.PARAM].leaves
    trained = [
        i
        for i, (role, part) in enumerate(trace.sources.values())
        if role is Role.PARAM and leaves[part.leaf].trainable
    ]
    avals = [trace.graph.avals[value] for value in trace.graph.inputs]
    traced = _gradient(
        trace.graph.function(trace.graph.inputs, trace.graph.outputs), avals, trained
    )
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise LeakError


def require_fixed_rules(trace: ModelTrace, again: Callable[..., ModelTrace]) -> None:
    """`again(on_operation=None)` makes a new trace of the same model."""
    if not any(_with_rules(op.eqn for op in trace.graph.ops)):
        return
    try:
        require_no_leak(trace)
    except (LeakError, jax.errors.UnexpectedTracerError):
        raise
    except Exception:  # the loss may not need that gradient; if it does, the stage will say so
        logger.debug("the model's outputs cannot all be differentiated", exc_info=True)

    def eqns(on_operation: OnOperation | None) -> list[JaxprEqn]:
        return [op.eqn for op in again(on_operation=on_operation).graph.ops]

    if (eqn := first_changing(eqns)) is not None:
        raise ValueError(
            f"the custom derivative that is called at "
            f"{source_info_util.summarize(eqn.source_info)} reads a Python variable that "
            "changes after that call, as a loop's does. A Model runs the rule after its "
            "function has returned, so bind the value with functools.partial, or pass it as an "
            "argument"
        )


def first_unfixed(jaxpr: Any, fn: Callable[..., Any], shapes: Sequence[Any]) -> JaxprEqn | None:
    """The first call in the `jaxpr` of `fn` whose rule means something else after the trace."""

    def again(on_operation: OnOperation | None) -> Sequence[JaxprEqn]:
        def watched(*args: Any) -> Any:
            if on_operation is not None:
                compat.watch_operations(on_operation)
            return fn(*args)

        return jax.make_jaxpr(watched)(*shapes).eqns

    calls = list(_with_rules(jaxpr.eqns))
    return next(filter(_leaks, calls), None) or first_changing(again) if calls else None


def first_changing(again: Again) -> JaxprEqn | None:
    """The first call whose rule differs between the moment of the call and the end of the trace."""
    at_once: list[Any] = []
    outside = settings.current()

    def look(eqn: JaxprEqn) -> None:
        for call in _with_rules([eqn]):
            with settings.applied_to_thread(outside):  # not those of a block around the call
                at_once.append(_derivative(call))

    try:
        again(look)
    except Exception as error:  # the model itself has been traced, so looking is the cause
        logger.warning("the model's custom derivatives could not be checked: %s", error)
        return None
    # JAX remembers a rule's trace, so the late look needs calls of its own.
    pairs = zip(at_once, _with_rules(again(None)), strict=False)
    return next((eqn for early, eqn in pairs if early and early != _derivative(eqn)), None)


def _leaks(eqn: JaxprEqn) -> bool:
    try:
        return any(isinstance(each, jax.core.Tracer) for each in _both_passes(eqn).consts)
    except Exception as error:  # if training needs the rule, the stage will say what is wrong
        return isinstance(error, jax.errors.UnexpectedTracerError)


def _with_rules(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    return (eqn for eqn, _ in nested(eqns) if has_own_rule(eqn))


def _derivative(eqn: JaxprEqn) -> tuple[str, list[bytes]] | None:
    """What the rule computes now, or None if it cannot be traced by itself."""
    with contextlib.suppress(Exception):
        traced = _both_passes(eqn)
        constants = [jax.random.key_data(c) if trees.is_key(c) else c for c in traced.consts]
        return re.sub(r"0x[0-9a-f]+", "", str(traced)), [np.asarray(c).tobytes() for c in constants]
    return None


def _both_passes(eqn: JaxprEqn) -> Any:
    avals: list[Any] = [var.aval for var in eqn.invars]
    closed = compat.closed_over_operands(eqn)
    varied = [i for i, aval in enumerate(avals) if i >= closed and is_inexact(aval)]
    return _gradient(lambda *args: bind(eqn, *args), avals, varied)


def _gradient(fn: Callable[..., Any], avals: Sequence[Any], varied: Sequence[int]) -> Any:
    """The jaxpr of both passes of `fn`, with respect to the arguments at `varied`."""

    def both(*args: Any) -> Any:
        def floats(changed: dict[int, Any]) -> list[Any]:
            results = fn(*(changed.get(i, arg) for i, arg in enumerate(args)))
            return [y for y in results if isinstance(y, jax.Array) and is_inexact(y)]

        results, pullback = jax.vjp(floats, {i: args[i] for i in varied})
        return results, pullback(results)

    return jax.make_jaxpr(both)(*avals)
