"""Finding the operation that made a NaN or an infinity, as `jax.jit` does under `jax_debug_nans`.

JAX cannot do it for a program that was compiled ahead, so this runs it again, op by op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from pipeactor.compute.placement import Placement
from pipeactor.core import user_code
from pipeactor.core.signature import is_inexact
from pipeactor.ir import builder
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import CALLS, REMAT, body_of, name_of, params_of, scan_counts


def raise_at_source(
    error: Exception, placement: Placement, fn: Callable[..., Any], args: Sequence[Any]
) -> None:
    """If `error` is JAX's for an invalid result of `fn(*args)`, raise one that says where."""
    debugging = jax.debug_nans.value or jax.debug_infs.value
    if not (debugging and type(error).__name__.endswith("FloatingPointError")):
        return
    if not placement.replicated.is_fully_addressable:  # the other processes would not join in
        return
    search = _Search(nan=jax.debug_nans.value, inf=jax.debug_infs.value)
    with placement.tracing(), jax.debug_nans(False), jax.debug_infs(False):
        search.run(builder.trace(fn, list(map(placement.abstract, args))), args, ())


class _Search:
    def __init__(self, *, nan: bool, inf: bool) -> None:
        self._tests = {"nan": jnp.isnan} if nan else {}
        self._tests |= {"inf": jnp.isinf} if inf else {}

    def run(self, graph: Graph, args: Sequence[Any], outer: tuple[JaxprEqn, ...]) -> list[Any]:
        def apply(op: Op, operands: list[Any]) -> list[Any]:
            eqn, results = op.eqn, op.apply(operands)
            if kind := self._invalid(results):
                self._enter(eqn, operands, (*outer, eqn))
                given = ", whose operand already has one" if self._invalid(operands) else ""
                line = user_code.line_of((*outer, eqn)).rstrip()
                message = f"invalid value ({kind}) encountered in {name_of(eqn)}{given}\n{line}"
                raise FloatingPointError(message.rstrip()) from None
            return results

        return graph(*args, apply=apply)

    def _invalid(self, values: Sequence[Any]) -> str | None:
        floats = [value for value in values if hasattr(value, "dtype") and is_inexact(value)]
        found = (kind for kind, test in self._tests.items() for x in floats if test(x).any())
        return next(found, None)

    def _enter(self, eqn: JaxprEqn, args: list[Any], outer: tuple[JaxprEqn, ...]) -> None:
        """Search the operation's body, if it has one."""
        name, params = name_of(eqn), params_of(eqn)
        if name in CALLS | REMAT:
            self.run(builder.from_jaxpr(body_of(eqn)), args, outer)
        elif name == "cond":
            self.run(builder.from_jaxpr(params["branches"][int(args[0])]), args[1:], outer)
        elif name == "scan":
            body, (fixed, carried) = builder.from_jaxpr(params["jaxpr"]), scan_counts(eqn)
            carry, xs = args[fixed : fixed + carried], args[fixed + carried :]
            for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
                carry = self.run(body, [*args[:fixed], *carry, *(x[i] for x in xs)], outer)[
                    :carried
                ]
        elif name == "while":
            body, first = builder.from_jaxpr(params["body_jaxpr"]), params["cond_nconsts"]
            last = first + params["body_nconsts"]
            carry = args[last:]
            while jaxpr_as_fun(params["cond_jaxpr"])(*args[:first], *carry)[0].any():
                carry = self.run(body, [*args[first:last], *carry], outer)
