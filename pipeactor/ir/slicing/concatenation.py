"""Slices of the results of `slice`, `split`, `concatenate` and `stack`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.regions import AxisRange, Region
from pipeactor.ir.slicing.steps import SliceStep


def cuts(op: Op, axis: int) -> list[AxisRange] | None:
    """If each result of `op` comes from a range of its operand's `axis`, those ranges."""
    name, params = op.eqn.primitive.name, op.eqn.params
    if name == "slice" and (params["strides"] is None or params["strides"][axis] == 1):
        return [AxisRange(axis, params["start_indices"][axis], params["limit_indices"][axis])]
    if name in ("split", "unstack") and params["axis"] == axis:
        sizes = map(int, params.get("sizes", [1] * len(op.outs)))
        bounds = itertools.accumulate(sizes, initial=0)
        return [AxisRange(axis, *pair) for pair in itertools.pairwise(bounds)]
    return None


def cut_step(op: Op, region: Region, source: AxisRange) -> SliceStep:
    """`region`, of an operation that `cuts`, from the span `source` of its operand."""
    name, params, axis = op.eqn.primitive.name, op.eqn.params, source.axis

    def run(operand: Any) -> list[Any]:
        if name == "unstack":
            return [jax.lax.squeeze(operand, [axis])]
        if name == "split":
            return [operand]
        starts, limits = list(params["start_indices"]), list(params["limit_indices"])
        starts[axis], limits[axis] = 0, operand.shape[axis]
        if not any(starts) and tuple(limits) == operand.shape and params["strides"] is None:
            return [operand]
        return [jax.lax.slice(operand, starts, limits, params["strides"])]

    return SliceStep([Region(op.ins[0], source)], [region], run)


def narrowest_step(op: Op, avals: Sequence[Any], value: int) -> SliceStep | None:
    """A whole result of an operation that `cuts`, from the smallest span of its operand."""
    shape = getattr(avals[op.ins[0]], "shape", ()) if op.ins else ()
    found = (cuts(op, axis) for axis in range(len(shape)))
    spans = [sources[op.outs.index(value)] for sources in found if sources]
    shares = {s: (s.stop - s.start) / shape[s.axis] for s in spans if s.start < s.stop}
    span = min(shares, key=shares.__getitem__, default=None)
    return cut_step(op, Region(value), span) if span and shares[span] < 1 else None


def span_step(op: Op, avals: Sequence[Any], value: int, span: AxisRange) -> SliceStep | None:
    """A span of a result, along the very axis that `op` cuts or joins."""
    name, params, region = op.eqn.primitive.name, op.eqn.params, Region(value, span)
    if name != "unstack" and (sources := cuts(op, span.axis)):
        return cut_step(op, region, span.moved(sources[op.outs.index(value)].start))
    if name == "stack" and params["axis"] == span.axis:
        needs = [Region(operand) for operand in op.ins[span.start : span.stop]]
    elif name == "concatenate" and params["dimension"] == span.axis:
        needs, offset = [], 0
        for operand in op.ins:
            size = avals[operand].shape[span.axis]
            start, stop = max(span.start - offset, 0), min(span.stop - offset, size)
            if start < stop:
                part = None if stop - start == size else AxisRange(span.axis, start, stop)
                needs.append(Region(operand, part))
            offset += size
    else:
        return None
    return SliceStep(needs, [region], lambda *operands: bind(op.eqn, *operands))
