"""Refusing a custom derivative that changes between its call and the end of the model's function.

`jax.grad(fn)` runs a rule when it is called. A cut model is traced first and differentiated later,
when a variable that the rule closes over, such as a loop's, may have another value.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from pipeactor.compute.graph import bind, nested
from pipeactor.compute.primitives import name_of
from pipeactor.compute.signature import is_inexact
from pipeactor.core import compat, trees
from pipeactor.model.tracing import ModelTrace

logger = logging.getLogger("pipeactor")


def require_fixed_rules(trace: ModelTrace, again: Callable[..., ModelTrace]) -> None:
    """`again(on_operation=None)` makes a new trace of the same model."""
    if not any(_with_rules(op.eqn for op in trace.ops)):
        return
    at_once: list[Any] = []
    try:
        again(on_operation=lambda eqn: at_once.extend(map(_derivative, _with_rules([eqn]))))
    except compat.UnsupportedJaxError as error:
        logger.warning("%s", error)
        return
    # JAX remembers a rule's trace, so the late look needs calls of its own.
    for early, eqn in zip(at_once, _with_rules(op.eqn for op in again().ops), strict=False):
        if early != _derivative(eqn):
            raise ValueError(
                f"the custom derivative that is called at "
                f"{source_info_util.summarize(eqn.source_info)} reads a Python variable that "
                "changes after that call, as a loop's does. A Model runs the rule after its "
                "function has returned, so bind the value with functools.partial, or pass it as an "
                "argument"
            )


def _with_rules(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn, _ in nested(eqns):
        if name_of(eqn) in ("custom_jvp_call", "custom_vjp_call") and not compat.is_jaxs_rule(eqn):
            yield eqn


def _derivative(eqn: JaxprEqn) -> tuple[str, list[bytes]] | None:
    """What the rule computes now, or None if it cannot be traced by itself."""
    avals: list[Any] = [var.aval for var in eqn.invars]
    closed = compat.closed_over_operands(eqn)
    varied = [i for i, aval in enumerate(avals) if i >= closed and is_inexact(aval)]

    def differentiate(*args: Any) -> Any:
        def call(changed: dict[int, Any]) -> list[Any]:
            return bind(eqn, *(changed.get(i, arg) for i, arg in enumerate(args)))

        primals = {i: args[i] for i in varied}
        # Neither runs a backward rule, which runs late under `jax.grad` too.
        if "custom_vjp_call" == name_of(eqn) != eqn.primitive.name:  # this form has no `jvp`
            return jax.tree.leaves(jax.vjp(call, primals))
        return jax.jvp(call, (primals,), (primals,))

    try:
        traced = jax.make_jaxpr(differentiate)(*avals)
        constants = [jax.random.key_data(c) if trees.is_key(c) else c for c in traced.consts]
        return re.sub(r"0x[0-9a-f]+", "", str(traced)), [np.asarray(c).tobytes() for c in constants]
    except Exception:  # if training needs the rule, the stage will say what is wrong with it
        return None
