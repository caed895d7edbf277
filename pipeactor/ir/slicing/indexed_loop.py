"""A `scan` that indexes an array by its iteration, so that a range of it needs only those rows.

That is how a loop uses a cache in its carry, and how a `fori_loop` reads `w[i]`.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core.signature import shape_of
from pipeactor.ir import known_integers
from pipeactor.ir.builder import from_jaxpr
from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import typed
from pipeactor.ir.known_integers import Known
from pipeactor.ir.primitives import JIT, body_of, scan_counts
from pipeactor.ir.regions import AxisRange
from pipeactor.ir.slicing import indexing

_LONGEST = 1024
"""A longer loop is not over layers."""


class _Uses(NamedTuple):
    """The operations of the body on one array, and the rows that all iterations touch."""

    ops: list[Op]
    span: AxisRange


class IndexedLoop:
    """The scan `op`, with those of its constant or carried operands at `positions` examined.

    It adds to `known` what it finds out about its final carry.

    Attributes:
        spans: By position, the operands of which iteration `t` touches only row `start + t`.
        idle: The positions of those that it never reads. Any array may stand in for one.
    """

    def __init__(self, op: Op, positions: Collection[int], known: Known) -> None:
        self._params, (self._fixed, self._carried) = op.eqn.params, scan_counts(op.eqn)
        self._body = from_jaxpr(body_of(op.eqn), JIT, mark_remats=True)
        found = {position: self._indexing_of(position) for position in positions}
        self.idle = {position for position, ops in found.items() if ops == []}
        uses = {position: ops for position, ops in found.items() if ops}
        self._uses = self._with_spans(op, uses, known) if self._params["length"] <= _LONGEST else {}
        self.spans = {position: each.span for position, each in self._uses.items()}
        self.traced = functools.cache(self._trace)

    def _indexing_of(self, position: int) -> list[Op] | None:
        """The operations on an operand and its updates, if each has it as its first operand."""
        body, ops = self._body, []
        versions = {body.inputs[position]}
        for op in body.ops:
            if not versions.isdisjoint(op.ins[1:]):
                return None
            if op.ins and op.ins[0] in versions:
                ops.append(op)
                versions.update(op.outs if indexing.is_update(op) else ())
        leaving = [i for i, value in enumerate(body.outputs) if value in versions]
        return ops if leaving == [position - self._fixed] * (position >= self._fixed) else None

    def _with_spans(self, op: Op, uses: dict[int, list[Op]], outer: Known) -> dict[int, _Uses]:
        """Follows the integers through all iterations, for as long as an operand may qualify."""
        body, length, first = self._body, self._params["length"], self._fixed + self._carried
        ops = [each for each in body.ops if known_integers.can_follow(each, body)]
        given, constants = [outer.get(value) for value in op.ins], known_integers.constants(body)
        starts: dict[int, set[tuple[int, int]]] = {}
        for t in range(length)[:: -1 if self._params["reverse"] else 1]:
            inputs = [*given[:first], *(x if x is None else x[t] for x in given[first:])]
            known = constants | {
                v: np.asarray(x) for v, x in zip(body.inputs, inputs, strict=True) if x is not None
            }
            for each in ops:
                known_integers.follow(each, body, known)
            for position, users in uses.items():
                for user in users:
                    found = {(a, row - t) for a, row in indexing.rows(user, body, known).items()}
                    starts[position] = starts.get(position, found) & found
            if not (uses := {i: users for i, users in uses.items() if starts[i]}):
                return {}
            given[self._fixed : first] = map(known.get, body.outputs[: self._carried])
        final = zip(op.outs, given[self._fixed : first], strict=False)
        outer.update({value: x for value, x in final if x is not None})
        chosen = {position: min(starts[position]) for position in uses}
        return {i: _Uses(uses[i], AxisRange(a, s, s + length)) for i, (a, s) in chosen.items()}

    def _trace(self, length: int, avals: tuple[Any, ...]) -> Any:
        """The jaxpr of `length` iterations, on their own rows of the stacked and indexed operands.

        All ranges of one length share it.
        """
        return jax.make_jaxpr(functools.partial(self._run, length))(*map(shape_of, avals))

    def _run(self, length: int, *operands: Any) -> list[Any]:
        """A constant is scanned over. A carried array stays in the carry, to change in place."""
        body, fixed, first = self._body, self._fixed, self._fixed + self._carried
        axes = {position: span.axis for position, span in self.spans.items()}
        users = {id(op): position for position, each in self._uses.items() for op in each.ops}
        scanned = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in axes.items() if i < fixed}

        def iterate(carry: list[Any], xs: Any) -> tuple[list[Any], list[Any]]:
            def apply(op: Op, ins: list[Any]) -> Sequence[Any]:
                if (position := users.get(id(op))) is None:
                    return op.apply(ins)
                return indexing.on_row(
                    op, axes[position], t if position >= fixed and length > 1 else 0, ins
                )

            t, rows, stacked = xs
            constants = [
                jnp.expand_dims(rows[i], axes[i]) if i in rows else operands[i]
                for i in range(fixed)
            ]
            results = body(*constants, *carry, *stacked, apply=apply)
            results = [typed(x, body.avals[v]) for x, v in zip(results, body.outputs, strict=True)]
            return results[: self._carried], results[self._carried :]

        xs = jnp.arange(length), scanned, operands[first:]
        reverse, unroll = self._params["reverse"], min(self._params["unroll"], length)
        carry, ys = jax.lax.scan(iterate, list(operands[fixed:first]), xs, length, reverse, unroll)
        return [*carry, *ys]
