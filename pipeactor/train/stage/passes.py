"""The forward and backward passes of one training step, as the executor asks for them.

Every tree between two chunks ends in one more leaf, whose bits say which of the arrays want a
gradient or, on the way back, have one. On the way back, the flag `WEIGHT` may come before it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeactor.compute.keys import Keys
from pipeactor.compute.segments import Call
from pipeactor.core import signature, trees
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.plan.instructions import Run
from pipeactor.plan.schedules.actions import Kind
from pipeactor.protocol.messages import Step
from pipeactor.runtime.stage.recorder import Recorder
from pipeactor.train.programs.backward import WEIGHT
from pipeactor.train.programs.chunk import Gradients, Microbatch, OnReady, TrainingChunk
from pipeactor.train.stage.losses import LossAccumulator

_UNREAD_BYTES = 16 << 20


class _Saved(NamedTuple):
    """What a forward pass leaves. The starts say where each edge's arrays begin, in x and in y."""

    microbatch: Microbatch | None
    input_starts: list[int]
    output_starts: list[int]


class Passes:
    """A `RunPass` for the executor. It collects the losses, and threads the states of `call`.

    `on_ready` is by chunk and microbatch, for those that `TrainingChunk.forward` is to give one.
    """

    def __init__(
        self,
        chunks: Mapping[int, TrainingChunk],
        keys: Keys,
        call: Call,
        step: Step,
        targets: Mapping[int, Flat],
        recorder: Recorder,
        on_ready: Mapping[tuple[int, int], OnReady],
    ) -> None:
        self._chunks, self._keys, self._call, self._step = chunks, keys, call, step
        self._targets, self._recorder, self._on_ready = targets, recorder, on_ready
        self._saved: dict[tuple[int, int], _Saved] = {}
        self._losses, self._unread, self._unread_bytes = LossAccumulator(), list[Flat](), 0

    def read_losses(self) -> LossAccumulator:
        """It waits for the device, so it is left to the end of the step unless metrics pile up."""
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        arrays = [leaf for y in unread for leaf in y.leaves if isinstance(leaf, jax.Array)]
        if self._call.in_flight is not None:
            jax.copy_to_host_async(arrays)
        for y in unread:
            on_host = (np.asarray(a) if isinstance(a, jax.Array) else a for a in y.leaves)
            self._losses.count(Flat(y.skeleton, list(on_host)))
        return self._losses

    def __call__(self, run: Run, inputs: list[Flat]) -> list[Flat]:
        chunk, index = self._chunks[run.chunk], run.microbatches[0]
        if run.kind is Kind.FORWARD:
            return self._forward(run, index, inputs)
        split = run.kind is Kind.INPUT_GRAD
        saved = self._saved[run.chunk, index] if split else self._saved.pop((run.chunk, index))
        if run.kind is not Kind.WEIGHT_GRAD:
            return self._backward(run, chunk, inputs, saved)
        if saved.microbatch is not None:
            chunk.weight_gradient(saved.microbatch)
        return []

    def _forward(self, run: Run, index: int, inputs: list[Flat]) -> list[Flat]:
        call = self._call
        bits = [
            x.leaves.pop() if e.source != CALLER else 0
            for e, x in zip(run.reads, inputs, strict=True)
        ]
        starts = _starts(inputs)
        x, active = trees.join(inputs), _positions(sum(map(int.__lshift__, bits, starts)))
        starts = starts[run.reads[0].source == CALLER :]  # the caller takes no gradient
        if self._chunks[run.chunk].wants_key:
            call = call._replace(key=self._key(self._step.first_microbatch + index))
        on_ready = self._on_ready.get((run.chunk, index))
        outputs, microbatch = self._apply(run, x, active, call, on_ready)
        *output_starts, end = _starts([*outputs, x])
        self._saved[run.chunk, index] = _Saved(microbatch, starts, output_starts)
        wanted = tuple(i for i in microbatch.active if i < end) if microbatch else ()
        pairs = zip(outputs, _by_edge(wanted, output_starts), strict=True)
        return [Flat(y.skeleton, [*y.leaves, bits]) for y, bits in pairs]

    def _apply(
        self, run: Run, x: Flat, active: tuple[int, ...], call: Call, on_ready: OnReady | None
    ) -> tuple[list[Flat], Microbatch | None]:
        """Run the chunk forward. Gives a tree for each edge out of it."""
        chunk, index = self._chunks[run.chunk], run.microbatches[0]
        if run.writes:
            y, microbatch = chunk.forward(x, active, call, None, None, on_ready)
            return trees.separate(y, len(run.writes)), microbatch
        targets = self._targets[index], self._step.fractions[index]
        y, microbatch = chunk.forward(
            x, active, call, targets, run.fused and run.fused is Kind.INPUT_GRAD, on_ready
        )
        if run.fused is not None and microbatch is not None:
            self._recorder.open[-1].detail["fused"] = True
        if call.dry_run is None:
            self._unread.append(y)
            self._unread_bytes += sum(getattr(leaf, "nbytes", 0) for leaf in y.leaves[2:])
            if self._unread_bytes > _UNREAD_BYTES:
                self.read_losses()
        return [], microbatch

    def _key(self, microbatch: int) -> jax.Array:
        return key_for(self._keys, self._step, microbatch, self._call.stack)

    def _seeds(self, run: Run, microbatch: Microbatch) -> Gradients:
        """The gradients of what the forward pass made besides the trees of its edges."""
        return {}

    def _backward(
        self, run: Run, chunk: TrainingChunk, inputs: list[Flat], saved: _Saved
    ) -> list[Flat]:
        gradients: Gradients = {}
        for start, (_, leaves) in zip(saved.output_starts, inputs, strict=True):
            gradients.update(zip(_positions(leaves[-1] << start), leaves, strict=False))
            if len(leaves) - 1 > leaves[-1].bit_count():
                gradients[WEIGHT] = leaves[-2]
        if saved.microbatch is not None:
            gradients |= self._seeds(run, saved.microbatch)
            gradients = chunk.backward(saved.microbatch, gradients, run.kind is Kind.INPUT_GRAD)
        else:
            gradients = {}
        flag = [gradients[WEIGHT]] if WEIGHT in gradients else []
        starts, positions = saved.input_starts, tuple(i for i in gradients if i != WEIGHT)
        return [
            _listed([*map(gradients.__getitem__, _positions(bits << start)), *flag[:bits], bits])
            for start, bits in zip(starts, _by_edge(positions, starts), strict=True)
        ]


def key_for(
    keys: Keys, step: Step, microbatch: int, stack: int = 1, same: bool = False
) -> jax.Array:
    """For a stack, a key for each microbatch from this one on, or the `same` for all."""
    if step.mode == "evaluate":
        return keys.for_evaluation(step.step, step.draw, microbatch)
    if stack == 1:
        return keys.for_microbatch(step.step, microbatch)
    return keys.for_stack(step.step, [microbatch + (0 if same else i) for i in range(stack)])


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
