"""Divides a backward `scan` into one for the input gradient and one for the weights' gradients.

The second can then be put off, as the zero-bubble schedules want.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax

from pipeactor.ir import builder
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import typed
from pipeactor.ir.primitives import Cost, name_of, nested, scan_counts, traits_of


def holds_up_weight_gradient(op: Op, trained: Collection[int]) -> bool:
    """Whether it is a forward `scan` whose gradient for some of `trained` cannot be put off.

    That of a weight which all iterations share is carried, and an inner loop is never divided.
    """
    if name_of(op.eqn) != "scan" or not any(value in trained for value in op.ins):
        return False
    inside = [eqn for eqn, _ in nested([op.eqn])][1:]
    is_shared = any(value in trained for value in op.ins[: sum(scan_counts(op.eqn))])
    return is_shared or bool(op.eqn.effects) or any(name_of(eqn) == "scan" for eqn in inside)


def fission(graph: Graph, urgent: Sequence[int]) -> Graph:
    """The same function, in which the scans that lead to `urgent` do little else."""
    first = graph.ops_for(urgent, effects=True)
    needed = {*urgent, *(value for op in first for value in op.ins)}
    scans = {id(op) for op in first if name_of(op.eqn) == "scan" and not op.eqn.effects}

    def replace(made: builder.GraphBuilder, op: Op, ins: tuple[int, ...]) -> list[int] | None:
        if id(op) not in scans:
            return None
        loops = _TwoLoops(builder.bodies(graph, op.eqn)[0], op, needed)
        return made.add_function(loops, ins) if loops.late else None

    return builder.rewrite(graph, replace) if scans else graph


class _TwoLoops:
    """A scan as a function of its operands. A second loop makes its results number `late`."""

    def __init__(self, body: Graph, op: Op, needed: Collection[int]) -> None:
        self._body, self._params = body, op.eqn.params
        self._constants, self._carried = first, carried = scan_counts(op.eqn)
        spare = [i for i in range(carried, len(op.outs)) if op.outs[i] not in needed]
        urgent = [value for i, value in enumerate(body.outputs) if i not in spare]
        varying = body.dependents(body.inputs[first:])
        self._at_hand = {value for each in body.ops_for(urgent) for value in each.outs} & varying
        self._at_hand.update(body.inputs[first : first + carried])
        self.late = [i for i in spare if self._is_worth_putting_off(body.outputs[i])]

    def _is_worth_putting_off(self, value: int) -> bool:
        """The gradient of a bias takes less room than what it is summed from."""
        body, ops = self._body, self._body.ops_for([value], self._at_hand)
        has_product = any(traits_of(op.eqn).cost is Cost.PRODUCT for op in ops)
        stored = self._at_hand.intersection(self._reads([value]))
        return has_product or body.nbytes([value]) > body.nbytes(stored)

    def _reads(self, outputs: Sequence[int]) -> set[int]:
        return {*outputs, *(v for op in self._body.ops_for(outputs, self._at_hand) for v in op.ins)}

    def __call__(self, *operands: Any) -> list[Any]:
        body, first, carried = self._body, self._constants, self._carried
        early = [i for i in range(len(body.outputs)) if i not in self.late]
        postponed = [body.outputs[i] for i in self.late]
        stored = sorted(self._at_hand & self._reads(postponed))
        given = dict(zip(body.inputs, operands, strict=True))
        constants = {value: given.pop(value) for value in body.inputs[:first]}
        carry = {value: given.pop(value) for value in body.inputs[first : first + carried]}
        made = self._scan(constants, carry, given, [*(body.outputs[i] for i in early), *stored])
        rows = {value: given[value] for value in sorted(self._reads(postponed) & given.keys())}
        rows.update(zip(stored, made[len(early) :], strict=True))
        results = dict(zip(early, made, strict=False))
        results.update(zip(self.late, self._scan(constants, {}, rows, postponed), strict=True))
        return [results[i] for i in range(len(body.outputs))]

    def _scan(
        self,
        constants: dict[int, Any],
        carry: dict[int, Any],
        rows: dict[int, Any],
        outputs: Sequence[int],
    ) -> list[Any]:
        """A loop over the part of the body that makes `outputs` from these, which are by value."""
        run = self._body.function([*constants, *carry, *rows], outputs)
        avals = [self._body.avals[value] for value in outputs]

        def iterate(state: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = list(map(typed, run(*constants.values(), *state, *x), avals))
            return results[: len(carry)], results[len(carry) :]

        options = {name: self._params[name] for name in ("length", "reverse", "unroll")}
        state, stacked = jax.lax.scan(iterate, [*carry.values()], [*rows.values()], **options)
        return [*state, *stacked]
