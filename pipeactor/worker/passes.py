"""The forward and backward passes of one training step, as the executor asks for them.

Every tree between two chunks ends in one more leaf, whose bits say which of the arrays want a
gradient or, on the way back, have one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.compute import signature
from pipeactor.compute.chunk import Gradients, Microbatch, TrainingChunk
from pipeactor.compute.keys import Keys
from pipeactor.compute.objective import LossAccumulator
from pipeactor.compute.segments import Call
from pipeactor.core import trees
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.plan.instructions import Run
from pipeactor.plan.schedules.actions import Kind
from pipeactor.protocol.messages import Step
from pipeactor.worker.profiling.recorder import Recorder


class _Saved(NamedTuple):
    """What a forward pass leaves. The starts say where each edge's arrays begin, in x and in y."""

    microbatch: Microbatch | None
    input_starts: list[int]
    output_starts: list[int]


class Passes:
    """A `RunPass` for the executor. It adds up `losses`, and threads the states of `call`."""

    def __init__(
        self,
        chunks: Mapping[int, TrainingChunk],
        keys: Keys,
        call: Call,
        step: Step,
        targets: Sequence[Any],
        recorder: Recorder,
    ) -> None:
        self._chunks, self._keys, self._call, self._step = chunks, keys, call, step
        self._targets, self._recorder = targets, recorder
        self._saved: dict[tuple[int, int], _Saved] = {}
        self._weightless: set[int] = set()
        self.losses, self.states = LossAccumulator(), call.states

    def __call__(self, run: Run, index: int, inputs: list[Flat]) -> list[Flat]:
        chunk = self._chunks[run.chunk]
        if run.kind is Kind.FORWARD:
            return self._forward(run, index, chunk, inputs)
        split = run.kind is Kind.INPUT_GRAD
        saved = self._saved[run.chunk, index] if split else self._saved.pop((run.chunk, index))
        if run.kind is not Kind.WEIGHT_GRAD:
            return self._backward(run, index, chunk, inputs, saved)
        if saved.microbatch is not None:
            chunk.weight_gradient(saved.microbatch)
        return []

    def _forward(
        self, run: Run, index: int, chunk: TrainingChunk, inputs: list[Flat]
    ) -> list[Flat]:
        step, call = self._step, self._call
        bits = [
            x.leaves.pop() if e.source != CALLER else 0
            for e, x in zip(run.reads, inputs, strict=True)
        ]
        starts = _starts(inputs)
        x, active = trees.join(inputs), _positions(sum(map(int.__lshift__, bits, starts)))
        starts = starts[run.reads[0].source == CALLER :]  # the caller takes no gradient
        if chunk.wants_key:
            key = self._keys.for_microbatch(step.step, step.first_microbatch + index)
            call = call._replace(key=key)
        if run.writes:
            y, microbatch = chunk.forward(x, active, call)
            outputs = trees.separate(y, len(run.writes))
            saved = self._saved[run.chunk, index] = _Saved(microbatch, starts, _starts(outputs))
            wanted = _by_edge(microbatch.active if microbatch else (), saved.output_starts)
            pairs = zip(outputs, wanted, strict=True)
            return [Flat(y.skeleton, [*y.leaves, bits]) for y, bits in pairs]
        targets = trees.flatten(self._targets[index]), step.shares[index]
        y, microbatch = chunk.forward(
            x, active, call, targets, run.fused and run.fused is Kind.INPUT_GRAD
        )
        self._saved[run.chunk, index] = _Saved(microbatch, starts, [])
        if run.fused is not None and microbatch is not None:
            self._recorder.open[-1].detail["fused"] = True
        if call.dry_run is None and not self.losses.count(y):
            self._weightless.add(index)
        return []

    def _backward(
        self, run: Run, index: int, chunk: TrainingChunk, inputs: list[Flat], saved: _Saved
    ) -> list[Flat]:
        gradients: Gradients = {}
        for start, (_, leaves) in zip(saved.output_starts, inputs, strict=True):
            gradients.update(zip(_positions(leaves[-1] << start), leaves, strict=False))
        if saved.microbatch is not None:
            gradients = chunk.backward(saved.microbatch, gradients, run.kind is Kind.INPUT_GRAD)
        if saved.microbatch is None or index in self._weightless:
            gradients = {}
        starts = saved.input_starts
        return [
            _listed([*map(gradients.__getitem__, _positions(bits << start)), bits])
            for start, bits in zip(starts, _by_edge(tuple(gradients), starts), strict=True)
        ]


def _listed(leaves: list[Any]) -> Flat:
    return Flat(_list_skeleton(len(leaves)), leaves)


@functools.lru_cache(maxsize=64)
def _list_skeleton(length: int) -> bytes:
    return trees.flatten([0] * length).skeleton


def _starts(flats: Sequence[Flat]) -> list[int]:
    counts = (signature.split(flat)[0].array_count for flat in flats[:-1])
    return [0, *itertools.accumulate(counts)]


def _by_edge(positions: tuple[int, ...], starts: Sequence[int]) -> list[int]:
    """Positions among the arrays of several trees, as bits for each tree."""
    rest, split = sum(1 << position for position in positions), []
    for start in reversed(starts):
        split.append(rest >> start)
        rest &= (1 << start) - 1
    return split[::-1]


@functools.lru_cache(maxsize=64)
def _positions(bits: int) -> tuple[int, ...]:
    return tuple(i for i, bit in enumerate(reversed(f"{bits:b}")) if bit == "1")
