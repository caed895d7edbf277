"""Making a graph: by tracing a function, from a jaxpr, or by rewriting another graph."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from pipeactor.core.signature import shape_of
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import Remat
from pipeactor.ir.primitives import REMAT, body_of, name_of, nested, params_of

_JAX = os.path.dirname(inspect.getfile(jax)) + os.sep

Rule = Callable[["GraphBuilder", Op, tuple[int, ...]], Sequence[int] | None]
"""Given an operation and its operands in the builder, it adds what replaces it, or gives None."""


def trace(
    fn: Callable[..., Sequence[Any]],
    args: Sequence[Any],
    inline: Collection[str] = (),
    *,
    mark_remats: bool = False,
) -> Graph:
    """The graph of `fn(*arrays) -> arrays`, traced once on `args`, which may be only shapes."""
    return from_jaxpr(jax.make_jaxpr(fn)(*args), inline, mark_remats=mark_remats)


def from_jaxpr(jaxpr: Any, inline: Collection[str] = (), *, mark_remats: bool = False) -> Graph:
    builder = GraphBuilder(inline, mark_remats=mark_remats)
    inputs = builder.inputs_of(jaxpr)
    return builder.finish(inputs, builder.add_jaxpr(jaxpr, inputs))


def bodies(graph: Graph, eqn: JaxprEqn) -> list[Graph]:
    """The graphs inside a call, a `cond` or a `scan` of `graph`, with the same calls inlined."""
    found = eqn.params["branches"] if eqn.primitive.name == "cond" else [body_of(eqn)]
    return [from_jaxpr(body, graph.inlined) for body in found]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """`graph`, with each operation replaced as `rule` says. Only the inputs keep their numbers."""
    builder = GraphBuilder(graph.inlined)
    inputs = [builder.new_value(graph.avals[value]) for value in graph.inputs]
    return builder.finish(inputs, builder.add_graph(graph, inputs, rule))


def in_bodies(
    graph: Graph, transform: Callable[[Graph], Graph], applies: Callable[[JaxprEqn], object]
) -> Rule:
    """The rule that runs a pass on the body of each `scan` or remat that has work for it."""

    def rule(builder: GraphBuilder, op: Op, ins: tuple[int, ...]) -> Sequence[int] | None:
        eqn = op.eqn
        is_open = eqn.primitive.name in {"scan", *REMAT} and not eqn.effects
        if not (is_open and any(applies(inner) for inner, _ in nested([eqn]))):
            return None
        body = transform(*bodies(graph, eqn))
        shapes = [shape_of(body.avals[value]) for value in body.inputs]
        traced: Any = jax.make_jaxpr(body.function(body.inputs, body.outputs))(*shapes)
        if traced.consts:  # they would have to become operands
            return None
        same_form = traced if type(traced) is type(body_of(eqn)) else traced.jaxpr
        return builder.add_op(eqn.replace(params={**eqn.params, "jaxpr": same_form}), ins).outs

    return rule


class GraphBuilder:
    """A graph under construction.

    Args:
        inline: The primitives whose bodies are added in their place.
        mark_remats: Inline `jax.checkpoint` too, and mark the operations of its body.
    """

    def __init__(self, inline: Collection[str] = (), *, mark_remats: bool = False) -> None:
        self.avals: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.ops: list[Op] = []
        self.inlined, self._marks_remats = frozenset(inline), mark_remats
        self._remats: tuple[Remat, ...] = ()

    def finish(self, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
        return Graph(self.avals, self.constants, self.ops, [*inputs], [*outputs], self.inlined)

    def new_value(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def new_constant(self, aval: Any, constant: Any) -> int:
        value = self.new_value(aval)
        self.constants[value] = constant
        return value

    def inputs_of(self, jaxpr: Any) -> list[int]:
        """A new value for each of the jaxpr's arguments."""
        return [self.new_value(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]

    @contextlib.contextmanager
    def inside(self, remats: tuple[Remat, ...]) -> Iterator[None]:
        """Marks the operations that are added in the block."""
        outer, self._remats = self._remats, (*self._remats, *remats)
        try:
            yield
        finally:
            self._remats = outer

    def add_op(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> Op:
        outs = tuple(self.new_value(var.aval) for var in eqn.outvars)
        self.ops.append(Op(eqn, ins, outs, self._remats))
        return self.ops[-1]

    def add_eqn(self, eqn: JaxprEqn, ins: tuple[int, ...]) -> list[int]:
        """Add the operation or, if it is to be inlined, its body."""
        name = name_of(eqn)
        if self._marks_remats and name in REMAT and not params_of(eqn)["differentiated"]:
            cse = params_of(eqn)["prevent_cse"]
            prevents = any(cse) if isinstance(cse, tuple) else cse
            with self.inside((Remat(len(self.avals), params_of(eqn)["policy"], prevents),)):
                return self.add_jaxpr(body_of(eqn), ins)
        if name == "slice" and eqn.outvars[0].aval == self.avals[ins[0]]:  # it takes everything
            return list(ins)
        if name in self.inlined:
            return self.add_jaxpr(body_of(eqn), ins, eqn)
        return list(self.add_op(eqn, ins).outs)

    def add_function(self, fn: Callable[..., Any], ins: Sequence[int]) -> list[int]:
        """Add the operations of `fn(*ins)`."""
        return self.add_jaxpr(jax.make_jaxpr(fn)(*(self.avals[value] for value in ins)), ins)

    def add_jaxpr(self, body: Any, args: Sequence[int], call: JaxprEqn | None = None) -> list[int]:
        """Add the operations of a jaxpr, which may be the body of `call`."""
        jaxpr = getattr(body, "jaxpr", body)
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
            values[var] = self.new_constant(var.aval, constant)

        def read(atom: Any) -> int:
            if isinstance(atom, Literal):
                return self.new_constant(atom.aval, atom.val)
            return values[atom]

        # The trace of a function like `jnp.mean` does not say who has called it.
        is_jaxs = call is not None and str(jaxpr.debug_info.func_filename).startswith(_JAX)
        for own in jaxpr.eqns:
            eqn = own.replace(source_info=call.source_info) if call and is_jaxs else own
            outs = self.add_eqn(eqn, tuple(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, outs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def add_graph(self, graph: Graph, args: Sequence[int], rule: Rule) -> list[int]:
        """Add the operations of a graph, or what `rule` replaces them with."""
        values = dict(zip(graph.inputs, args, strict=True))
        for value, constant in graph.constants.items():
            values[value] = self.new_constant(graph.avals[value], constant)
        for op in graph.ops:
            ins = tuple(values[value] for value in op.ins)
            with self.inside(op.remats):
                if (outs := rule(self, op, ins)) is None:
                    outs = self.add_op(op.eqn, ins).outs
            values.update(zip(op.outs, outs, strict=True))
        return [values[value] for value in graph.outputs]
