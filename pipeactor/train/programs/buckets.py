"""Splits a backward program into gradient buckets, so that replicas can send each early."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pipeactor.compute.programs import Program
from pipeactor.ir import builder
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import CALLS

BUCKET_BYTES = 16 << 20
_MOST_BUCKETS = 8  # each is a program to compile and to launch


class _Part(NamedTuple):
    """A program between the graph's values. It finishes the accumulators at `positions`."""

    program: Program
    inputs: list[int]
    outputs: list[int]
    positions: list[int]


class Buckets:
    """`program`, whose last `count` arguments and results are the accumulators, in parts.

    The parts follow from the trace alone, so every run rounds alike. A program with side effects
    stays whole, since they must keep their order.
    """

    def __init__(self, program: Program, args: Sequence[Any], count: int, size: int) -> None:
        context = program.context
        graph = builder.trace(program.fn, list(map(context.placement.abstract, args)), CALLS)
        self._inputs, self._results = graph.inputs, graph.outputs[: len(graph.outputs) - count]
        self._old = graph.inputs[len(graph.inputs) - count :]
        self._new = graph.outputs[len(self._results) :]
        buckets = self._divide(graph, size)
        if len(buckets) < 2 or any(op.eqn.effects for op in graph.ops):
            self._parts = [_Part(program, graph.inputs, graph.outputs, list(range(count)))]
            return
        wanted = [[self._new[i] for i in bucket] for bucket in buckets]
        wanted[-1] = self._results + wanted[-1]
        known, reads, made = set(graph.inputs), [], []
        for values in wanted:
            ops = graph.ops_for(values, known)
            read = [*(value for op in ops for value in op.ins), *values]
            reads.append(sorted(known.intersection(read)))
            made.append([value for op in ops for value in op.outs])
            known.update(made[-1])
        shardings = program.out_shardings[: len(self._results)]
        new_shardings = program.out_shardings[len(self._results) :]
        self._parts = []
        for number, bucket in enumerate(buckets):
            inputs, later = reads[number], set().union(*reads[number + 1 :])
            passed = [value for value in made[number] if value in later]
            outputs = wanted[number] + passed
            layouts = [*shardings] * (bucket is buckets[-1]) + [new_shardings[i] for i in bucket]
            part = Program(
                context,
                graph.function(inputs, outputs),
                layouts + [None] * len(passed),
                [inputs.index(old) for old in self._old if old in inputs and old not in later],
                tuning=program.tuning,
            )
            self._parts.append(_Part(part, inputs, outputs, bucket))

    def _divide(self, graph: Graph, size: int) -> list[list[int]]:
        """The accumulators' positions, in the order in which their gradients can be had."""
        depth: dict[int, int] = {}
        makers = {value: op.outs for op in graph.ops for value in op.outs}
        for op in graph.ops:
            depth |= dict.fromkeys(op.outs, 1 + max((depth.get(v, 0) for v in op.ins), default=0))
        size = max(size, graph.nbytes(self._new) // _MOST_BUCKETS)
        buckets: list[list[int]] = []
        filled = size
        order = [(depth[value], makers[value]) for value in self._new]
        for position in sorted(range(len(self._new)), key=order.__getitem__):
            # A loop finishes all its accumulators at once.
            if filled >= size and not (buckets and order[buckets[-1][-1]] == order[position]):
                buckets.append([])
                filled = 0
            buckets[-1].append(position)
            filled += graph.nbytes([self._new[position]])
        return buckets

    def run(
        self,
        args: Sequence[Any],
        launch: Callable[[Program, list[Any]], list[Any]],
        finish: Callable[[list[int], list[Any]], None],
    ) -> list[Any]:
        """Gives `finish` each bucket's positions and accumulators. Returns the other results."""
        values = dict(zip(self._inputs, args, strict=True))
        for number, (program, inputs, outputs, positions) in enumerate(self._parts, 1):
            results = launch(program, [values[value] for value in inputs])
            values.update(zip(outputs, results, strict=True))
            finish(positions, [values[self._new[i]] for i in positions])
            if later := [value for part in self._parts[number:] for value in part.inputs]:
                values = {value: values[value] for value in later if value in values}
        return [values[value] for value in self._results]
