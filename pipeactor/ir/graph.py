"""A traced function as a flat list of operations, which can be cut into several programs."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from pipeactor.core import trees
from pipeactor.ir.primitives import jaxprs_in, name_of, params_of

CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})
"""Primitives that only call a body. Once differentiation is over they can be inlined."""

REMAT = frozenset({"remat2", "checkpoint"})

_JAX = os.path.dirname(inspect.getfile(jax)) + os.sep


class Op(NamedTuple):
    """One primitive. Values are numbered, since an inlined body may occur more than once."""

    eqn: JaxprEqn
    ins: tuple[int, ...]
    outs: tuple[int, ...]


def body_of(eqn: JaxprEqn) -> Any:
    params = params_of(eqn)
    return params["jaxpr" if "jaxpr" in params else "call_jaxpr"]


def bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """Apply the equation's primitive to `args`. A new trace keeps the user's line for it."""
    params = eqn.primitive.get_bind_params(eqn.params)
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def nested(eqns: Iterable[JaxprEqn], times: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Each equation at any depth, with how often the scans around it run it."""
    for eqn in eqns:
        yield eqn, times
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for body in jaxprs_in(eqn):
            yield from nested(body.eqns, times * repeats)


class Graph:
    """`fn(*arrays) -> sequence of arrays`, traced once on `args` (arrays or their shapes)."""

    bind: Callable[..., list[Any]] = staticmethod(bind)
    """How the functions that are made from this graph apply an equation."""

    def __init__(
        self, fn: Callable[..., Sequence[Any]], args: Sequence[Any], inline: Collection[str] = ()
    ) -> None:
        self.avals: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.ops: list[Op] = []
        self._inline = inline
        traced = jax.make_jaxpr(fn)(*args)
        self.inputs = [self._new_value(aval) for aval in traced.in_avals]
        self.outputs = self._add_body(traced, self.inputs)

    def _new_value(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def _new_constant(self, aval: Any, constant: Any) -> int:
        value = self._new_value(aval)
        self.constants[value] = constant
        return value

    def _add_body(self, body: Any, args: Sequence[int], call: JaxprEqn | None = None) -> list[int]:
        jaxpr = getattr(body, "jaxpr", body)
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
            values[var] = self._new_constant(var.aval, constant)

        def read(atom: Any) -> int:
            if isinstance(atom, Literal):
                return self._new_constant(atom.aval, atom.val)
            return values[atom]

        # The trace of a function like `jnp.mean` does not say who has called it.
        is_jaxs = call is not None and str(jaxpr.debug_info.func_filename).startswith(_JAX)
        for own in jaxpr.eqns:
            eqn = own.replace(source_info=call.source_info) if call and is_jaxs else own
            outs = self._add_eqn(eqn, tuple(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, outs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add_eqn(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> list[int]:
        if name_of(eqn) in self._inline:
            return self._add_body(body_of(eqn), ins, eqn)
        return list(self._add_op(eqn, ins).outs)

    def _add_op(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> Op:
        self.ops.append(Op(eqn, ins, tuple(self._new_value(var.aval) for var in eqn.outvars)))
        return self.ops[-1]

    def nbytes(self, values: Iterable[int]) -> int:
        return sum(trees.nbytes(self.avals[value]) for value in values)

    def dependents(self, values: Iterable[int]) -> set[int]:
        """`values` and everything computed from them."""
        reached = set(values)
        for op in self.ops:
            if not reached.isdisjoint(op.ins):
                reached.update(op.outs)
        return reached

    def effect_results(self) -> list[int]:
        """What operations with side effects give. These must never be computed twice."""
        return [value for op in self.ops if op.eqn.effects for value in op.outs]

    def ops_for(
        self, outputs: Iterable[int], given: Iterable[int] = (), *, effects: bool = False
    ) -> list[Op]:
        """The operations that lead from `given` to `outputs`, and to side effects if asked."""
        known = set(given)
        wanted = set(outputs) - known
        needed = []
        for op in reversed(self.ops):
            if not wanted.isdisjoint(op.outs) or (effects and op.eqn.effects):
                needed.append(op)
                wanted.update(value for value in op.ins if value not in known)
        return needed[::-1]

    def function(
        self, inputs: Sequence[int], outputs: Sequence[int], *, effects: bool = False
    ) -> Callable[..., list[Any]]:
        """A traceable function from the values `inputs` to the values `outputs`."""
        return self.program(self.ops_for(outputs, inputs, effects=effects), inputs, outputs)

    def program(
        self, ops: Sequence[Op], inputs: Sequence[int], outputs: Sequence[int]
    ) -> Callable[..., list[Any]]:
        """`function`, by exactly these operations."""

        def run(*args: Any) -> list[Any]:
            values = self.constants | dict(zip(inputs, args, strict=True))
            for eqn, ins, outs in ops:
                results = self.bind(eqn, *(values[value] for value in ins))
                values.update(zip(outs, results, strict=True))
            return [values[value] for value in outputs]

        return run
