"""A graph's function, with checkpoints where the planner wants them and nowhere else."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import Remat, typed
from pipeactor.ir.primitives import Category, Cost, scan_counts, traits_of
from pipeactor.ir.profile import GraphProfile
from pipeactor.ir.remat.blocks import is_pure
from pipeactor.plan.profile import blocks_to_recompute

Number = tuple[int, ...]


def rematerialized(profile: GraphProfile, share: float, slices: int = 1) -> Callable[..., Any]:
    """It recomputes that `share` of its blocks, and runs its tail in that many `slices`."""
    graph, tail = profile.graph, profile.tail if slices > 1 else None
    chosen = blocks_to_recompute(profile.of_blocks(), share)
    loops = {
        op.outs: (i, profile.loops[id(op)])
        for i, op in enumerate(profile.ops)
        if id(op) in profile.loops
    }
    ops = _marked(profile, chosen, prevent_cse=True)

    def apply(op: Op, operands: list[Any]) -> Sequence[Any]:
        if tail is not None and op.outs == tuple(tail.graph.outputs) and op.eqn is tail.head.eqn:
            return tail(slices, *operands)
        if op.outs not in loops:
            return op.apply(operands)
        position, body = loops[op.outs]
        counts = {number[1:]: count for number, count in chosen.items() if number[0] == position}
        return _loop(op, body, counts, operands)

    if tail is not None:  # what only made its wide operands is left unread
        ops = dataclasses.replace(graph, ops=tail.as_one(ops)).ops_for(graph.outputs, effects=True)
    run = graph.program(ops, graph.inputs, graph.outputs, apply)
    return lambda *args: list(map(typed, run(*args), (graph.avals[v] for v in graph.outputs)))


def _marked(profile: GraphProfile, chosen: Collection[Number], prevent_cse: bool) -> list[Op]:
    marks = {
        id(op): (Remat(-1 - number[0], None, prevent_cse),)
        for number, block in profile.blocks.items()
        if number in chosen
        for op in block
    }
    # A checkpoint around a side effect stays as the user wrote it.
    fixed = {op.remats[0] for op in profile.ops if op.remats and not is_pure(op)}
    return [
        op if fixed.intersection(op.remats[:1]) else op._replace(remats=marks.get(id(op), ()))
        for op in profile.ops
    ]


def _loop(op: Op, body: GraphProfile, counts: Mapping[Number, int], operands: list[Any]) -> Any:
    """A `scan` whose first `counts` rows recompute each block. It is split where that changes."""
    (first, carried), params = scan_counts(op.eqn), op.eqn.params
    constants, carry = operands[:first], operands[first : first + carried]
    bounds = sorted({0, params["length"], *counts.values()})
    sizes = [stop - start for start, stop in itertools.pairwise(bounds)]
    xs = [jax.lax.split(x, sizes) if len(sizes) > 1 else [x] for x in operands[first + carried :]]
    stacked = {}
    for i in range(len(sizes))[:: -1 if params["reverse"] else 1]:
        chosen = [number for number, count in counts.items() if count >= bounds[i + 1]]
        ops = _without_copies_of_weights(body, _marked(body, chosen, prevent_cse=False))
        run = body.graph.program(ops, body.graph.inputs, body.graph.outputs)

        def iterate(carry: list[Any], x: list[Any], run: Any = run) -> tuple[Any, Any]:
            avals = (body.graph.avals[value] for value in body.graph.outputs)
            results = list(map(typed, run(*constants, *carry, *x), avals))
            return results[:carried], results[carried:]

        options = {"reverse": params["reverse"], "unroll": min(params["unroll"], sizes[i])}
        carry, stacked[i] = jax.lax.scan(iterate, carry, [x[i] for x in xs], sizes[i], **options)
    columns = zip(*(stacked[i] for i in sorted(stacked)), strict=True)
    return [*carry, *(jnp.concatenate(each) if len(each) > 1 else each[0] for each in columns)]


def _without_copies_of_weights(body: GraphProfile, ops: Sequence[Op]) -> list[Op]:
    """A loop would keep each iteration's `w.T` or cast of `w`, so a product makes its own again."""
    makers = {
        value: op
        for op in ops
        for value in op.outs
        if value not in body.varying and traits_of(op.eqn).category <= Category.ARITHMETIC
    }
    made = []
    for position, op in enumerate(ops):
        chain: dict[tuple[int, ...], Op] = {}
        pending = [*op.ins] if traits_of(op.eqn).cost is Cost.PRODUCT else []
        while pending and op.outs[0] in body.varying:
            if (maker := makers.get(pending.pop())) is not None and maker.outs not in chain:
                chain[maker.outs] = maker
                pending += maker.ins
        marks = op.remats or (Remat(-1 - len(ops) - position, None, False),) * bool(chain)
        made += [
            each._replace(remats=marks) for each in (*map(chain.get, sorted(chain)), op) if each
        ]
    return made
