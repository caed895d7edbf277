"""Lets a `scan` read its weights and add to their gradients in place, a row at a time.

Otherwise a backward pass would stack the gradients of all the layers before it adds them, and
each part of a split loop would get a copy of its layers.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from pipeactor.ir import builder
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import name_of, scan_counts


class Sum(NamedTuple):
    """The graph's output number `output` is `add(accumulator, gradient, *more)`, row by row."""

    output: int
    accumulator: int
    gradient: int
    add: Callable[..., Any]
    more: tuple[int, ...] = ()


class _Rows(NamedTuple):
    """A scan's result number `position` has the rows from `start` on of a sum's gradient."""

    position: int
    start: int
    sum: Sum


def in_place(graph: Graph, sums: Sequence[Sum] = (), before: Sequence[Op] = ()) -> Graph:
    """The same function, numbered anew. The operations `before` are given no accumulator."""
    makers = {value: op for op in graph.ops for value in op.outs}
    scans = [op for op in graph.ops if name_of(op.eqn) == "scan" and not op.eqn.effects]
    scans = [op for op in scans if op.eqn.params["length"]]
    reads = {id(op): _read_from_wholes(op, makers) for op in scans}
    early = set(map(id, before))
    adds = _added_in_place(graph, sums, makers, [op for op in scans if id(op) not in early])
    if not adds and not any(reads.values()):
        return graph
    avals, outputs, ops, plans = list(graph.avals), list(graph.outputs), [], {}
    latest = {each.output: each.accumulator for each in sums}
    for op in graph.ops:
        if not (reads.get(id(op)) or id(op) in adds):
            ops.append(op)
            continue
        wholes, rows = reads[id(op)], adds.get(id(op), [])
        ins = [wholes[i][0] if i in wholes else value for i, value in enumerate(op.ins)]
        ins += [value for each in rows for value in (latest[each.sum.output], *each.sum.more)]
        outs = list(op.outs)
        for each in rows:
            avals.append(avals[each.sum.accumulator])
            outs[each.position] = latest[each.sum.output] = outputs[each.sum.output] = (
                len(avals) - 1
            )
        ops.append(Op(op.eqn, tuple(ins), tuple(outs)))
        plans[ops[-1].outs] = {i: start for i, (_, start) in wholes.items()}, rows

    def apply(op: Op, operands: list[Any]) -> Sequence[Any]:
        return _scan(op, *plans[op.outs], operands) if op.outs in plans else op.apply(operands)

    changed = dataclasses.replace(graph, avals=avals, ops=ops, outputs=outputs)
    shapes = [avals[value] for value in graph.inputs]
    return builder.trace(lambda *args: changed(*args, apply=apply), shapes, graph.inlined)


def _read_from_wholes(op: Op, makers: dict[int, Op]) -> dict[int, tuple[int, int]]:
    """By position, the operands that are split off an array: that array, and their first row."""
    found = {}
    for position in range(sum(scan_counts(op.eqn)), len(op.ins)):
        maker = makers.get(op.ins[position])
        if maker and name_of(maker.eqn) == "split" and maker.eqn.params["axis"] == 0:
            before = maker.eqn.params["sizes"][: maker.outs.index(op.ins[position])]
            found[position] = maker.ins[0], int(sum(before))
    return found


def _added_in_place(
    graph: Graph, sums: Sequence[Sum], makers: dict[int, Op], scans: Sequence[Op]
) -> dict[int, list[_Rows]]:
    """By the id of a scan. A gradient qualifies if scans stack it, and nothing else reads that."""
    stacked = {value: op for op in scans for value in op.outs[scan_counts(op.eqn)[1] :]}
    found: dict[int, list[_Rows]] = defaultdict(list)
    for each in sums if stacked else ():
        value = each.gradient
        while value in makers and name_of(makers[value].eqn) == "convert_element_type":
            (value,) = makers[value].ins
        parts, maker = [value], makers.get(value)
        if maker and name_of(maker.eqn) == "concatenate" and maker.eqn.params["dimension"] == 0:
            parts = list(maker.ins)
        if not stacked.keys() >= {*parts} or len({id(stacked[v]) for v in parts}) < len(parts):
            continue
        others = [value for i, value in enumerate(graph.outputs) if i != each.output]
        read = {*others, *(v for op in graph.ops_for(others, effects=True) for v in op.ins)}
        starts = itertools.accumulate((graph.avals[value].shape[0] for value in parts), initial=0)
        for value, start in zip(parts, starts, strict=False) if read.isdisjoint(parts) else ():
            found[id(stacked[value])].append(_Rows(stacked[value].outs.index(value), start, each))
    return dict(found)


def _scan(op: Op, starts: dict[int, int], rows: Sequence[_Rows], operands: list[Any]) -> list[Any]:
    (first, carried), params = scan_counts(op.eqn), op.eqn.params
    count, places = len(op.eqn.invars), [each.position for each in rows]
    rest = iter(operands[count:])
    given = [(next(rest), [next(rest) for _ in each.sum.more]) for each in rows]
    scanned = range(first + carried, count)

    def row(array: Any, index: Any) -> Any:
        return jax.lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)

    def iterate(state: Any, x: Any) -> tuple[Any, dict[int, Any]]:
        (carry, totals), (index, own) = state, x
        xs = [row(operands[i], index + starts[i]) if i in starts else own[i] for i in scanned]
        results = jaxpr_as_fun(params["jaxpr"])(*operands[:first], *carry, *xs)
        new = []
        for each, total, (_, more) in zip(rows, totals, given, strict=True):
            # With the axis kept, XLA adds in place. Without it, it would copy the row first.
            at = index + each.start
            old = jax.lax.dynamic_slice_in_dim(total, at, 1, allow_negative_indices=False)
            added = each.sum.add(old, results[each.position][None], *more)
            update = jax.lax.dynamic_update_slice_in_dim
            new.append(update(total, added, at, 0, allow_negative_indices=False))
        ys = {i: results[i] for i in range(carried, len(results)) if i not in places}
        return (results[:carried], new), ys

    state = operands[first : first + carried], [total for total, _ in given]
    xs = (
        jnp.arange(params["length"], dtype=jnp.int32),
        {i: operands[i] for i in scanned if i not in starts},
    )
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    (carry, totals), ys = jax.lax.scan(iterate, state, xs, **options)
    ys.update(zip(places, totals, strict=True))
    return [*carry, *(ys[i] for i in sorted(ys))]
