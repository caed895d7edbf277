"""Compiles, in the background, the programs that run several inference calls at once."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from pipeactor.compute import memory
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import awaited
from pipeactor.compute.segments import LayerGroup, TracedSegment
from pipeactor.core import settings
from pipeactor.ir import batching, builder
from pipeactor.ir.primitives import CALLS, REMAT
from pipeactor.plan.batching import BatchSizes

logger = logging.getLogger("pipeactor")

_PROGRAMS_KEPT = 24
_LAUNCH_BYTES = 256 << 10  # copying so much takes about as long as launching a program
_REQUESTS_BEFORE_COMPILING = 2  # a size that is needed once is not worth a compilation


def may_gain(group: LayerGroup, traced: TracedSegment) -> bool:
    """A batch saves launches and reading the weights, and costs a copy of each call's input."""
    graph, weights = traced.graph, len(group.slots)
    shared = graph.nbytes([*graph.inputs[:weights], *graph.constants])
    return graph.nbytes(graph.inputs[weights : traced.state.start]) <= shared + _LAUNCH_BYTES


class CallKind:
    """A class of calls that have the same trace, and so can be batched together.

    A batch's program takes the number of calls, the weights and then each call's arrays. It gives
    each call's new state and then each result, since JAX pairs donated inputs and outputs in order.

    Attributes:
        large, donated: Positions of large leaves of state among one call's arrays.
    """

    def __init__(self, group: LayerGroup, traced: TracedSegment, max_batch: int, room: int) -> None:
        self.group, self.traced = group, traced
        graph, weights = traced.graph, len(group.slots)
        sizes = {i - weights: graph.nbytes([graph.inputs[i]]) for i in traced.state}
        self.large = {i for i, size in sizes.items() if size >= batching.LARGE_STATE_BYTES}
        self.donated = [i - weights for i in traced.donated if i - weights in self.large]
        # Padding needs state of its own to overwrite.
        padding = sum(sizes[i] for i in self.donated) * (max_batch // 2)
        self.sizes = BatchSizes(max_batch, pads=padding <= room)
        self.requests: defaultdict[int, int] = defaultdict(int)

    def compile(self, size: int, shapes: list[Any]) -> jax.stages.Compiled:
        """`shapes` are those of a lone call's program. None of the user's code runs again."""
        weights, results = len(self.group.slots), self.traced.layouts[0].array_count
        count, placement = len(shapes) - weights, self.group.context.placement

        def run(calls: Any, *args: Any) -> list[jax.Array]:
            own = [
                batching.PerCall(list(args[weights + i :: count]), is_state=i in self.large)
                for i in range(count)
            ]
            outputs = batching.run_batch(
                graph, [*args[:weights], *own], batching.Occupancy(size, calls)
            )
            parts = outputs[results:], outputs[:results]
            return [each[call] for part in parts for call in range(size) for each in part]

        donated = [1 + weights + call * count + i for call in range(size) for i in self.donated]
        options: dict[str, Any] = {"donate_argnums": donated}
        if placement.uses_mesh:
            lone = list(self.traced.program.out_shardings)
            options["out_shardings"] = lone[results:] * size + lone[:results] * size
        with placement.tracing():
            graph = builder.trace(self.traced.program.fn, shapes, CALLS | REMAT)
            args = placement.abstract(np.int32(size)), *shapes[:weights], *shapes[weights:] * size
            return jax.jit(run, **options).trace(*args).lower().compile()


class BatchPrograms:
    """A rank's batch programs. Only its compute thread calls it.

    Args:
        room: The bytes that one program may need, besides its arguments.
    """

    def __init__(self, placement: Placement, room: int) -> None:
        self._placement, self._room = placement, room
        self._programs: OrderedDict[tuple[CallKind, int], jax.stages.Compiled] = OrderedDict()
        self._compiling: tuple[CallKind, int, Future[jax.stages.Compiled]] | None = None
        self._thread = ThreadPoolExecutor(1, "pipeactor-compile")
        self._padding: defaultdict[Any, list[jax.Array]] = defaultdict(list)
        self._clock: tuple[float, float | None] = 0.0, None
        """The seconds of the finished compilations, and the start of one that is under way."""
        self._compiled_at = 0.0

    @property
    def compile_seconds(self) -> float:
        """From any thread."""
        total, start = self._clock
        return total if start is None else total + time.perf_counter() - start

    def record(self, kind: CallKind, size: int, start: float) -> None:
        """Note the time of a run that has just ended."""
        disturbed = self._clock[1] is not None or self._compiled_at > start
        kind.sizes.record(size, time.perf_counter() - start, disturbed=disturbed)

    def choose(self, kind: CallKind, waiting: int, arrays: Sequence[Any]) -> int:
        """A size that is ready. If another would be better, that may begin to compile."""
        if self._compiling is not None and self._compiling[2].done():
            self._collect(*self._compiling)
        if waiting > 1 and (size := kind.sizes.missing(waiting)) is not None:
            kind.requests[size] += 1
            if self._compiling is None and kind.requests[size] >= _REQUESTS_BEFORE_COMPILING:
                size = max(kind.requests, key=lambda size: size * kind.requests[size])
                shapes = list(map(self._placement.abstract, [*kind.group.parameters(), *arrays]))
                job = self._thread.submit(self._compile, kind, size, shapes, settings.current())
                self._compiling = kind, size, job
        return kind.sizes.choose(waiting) if waiting > 1 else 1

    def _compile(
        self, kind: CallKind, size: int, shapes: list[Any], current: dict[str, Any]
    ) -> jax.stages.Compiled:
        self._clock = self._clock[0], time.perf_counter()
        try:
            with settings.applied_to_thread(current), jax.default_device(self._placement.device):
                compiled = kind.compile(size, shapes)
        finally:
            self._compiled_at = time.perf_counter()
            self._clock = self.compile_seconds, None
        if (needed := memory.allocated_by(compiled)) > self._room:
            raise MemoryError(f"it would take {needed} bytes, and there are {self._room}")
        return compiled

    def _collect(self, kind: CallKind, size: int, job: Future[jax.stages.Compiled]) -> None:
        self._compiling = None
        kind.requests.clear()
        if (error := job.exception()) is not None:
            self.give_up(kind, size, error)
            return
        self._programs[kind, size] = job.result()
        kind.sizes.ready.add(size)
        if len(self._programs) > _PROGRAMS_KEPT:
            (oldest, size), _ = self._programs.popitem(last=False)
            oldest.sizes.ready.discard(size)

    def give_up(self, kind: CallKind, size: int, error: BaseException) -> None:
        """Use only smaller sizes for this kind of call."""
        kind.sizes.most = min(kind.sizes.most, size - 1)
        logger.warning("%s cannot run %d calls at once: %s", kind.group.where, size, error)

    def run(self, kind: CallKind, size: int, calls: Sequence[list[Any]]) -> list[list[jax.Array]]:
        """From each call's arrays to the results that its own program would give."""
        self._programs.move_to_end((kind, size))
        padded = [*calls, *(self._pad(kind, calls[0]) for _ in range(size - len(calls)))]
        args = [array for arrays in (kind.group.parameters(), *padded) for array in arrays]
        outputs = awaited(self._programs[kind, size](np.int32(len(calls)), *args))
        ys = kind.traced.layouts[0].array_count
        states = len(outputs) // size - ys
        for array in outputs[len(calls) * states : size * states]:
            spare = self._padding.get(jax.typeof(array))
            if spare is not None and len(spare) < size // 2 * len(kind.donated):
                spare.append(array)
        first = size * states
        return [
            outputs[first + i * ys :][:ys] + outputs[i * states :][:states]
            for i in range(len(calls))
        ]

    def _pad(self, kind: CallKind, like: list[Any]) -> list[Any]:
        """The arrays of a call whose results nobody reads."""
        arrays = list(like)
        for position in kind.donated:
            spare = self._padding[jax.typeof(like[position])]
            arrays[position] = spare.pop() if spare else self._placement.copy(like[position])
        return arrays

    def drop_padding(self) -> None:
        self._padding.clear()

    def close(self) -> None:
        self._thread.shutdown()  # XLA cannot be interrupted
