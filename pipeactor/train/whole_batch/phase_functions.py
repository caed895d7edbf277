"""The phases of a chunk, as the functions that `TrainingChunk` compiles and differentiates."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from pipeactor.compute.segments import LayerGroup
from pipeactor.core.signature import Signature
from pipeactor.frontend.objective import Objective
from pipeactor.ir.interpreter import typed
from pipeactor.ir.rows.facts import RowSpan
from pipeactor.ir.rows.phases import Phases
from pipeactor.train.programs.chunk_function import ChunkFunction
from pipeactor.train.whole_batch import loss_split


class MicrobatchFunction(ChunkFunction):
    """A chunk on a microbatch of `size` rows.

    After x, the states and the key, it takes the rows of the targets, the microbatch's start if it
    needs that, and the hoisted values. Its y has a list for each edge and then the collected
    values, of which the first is differentiated if it is `seeded`.

    Args:
        after: With `per_microbatch`, the objective that the phases compute after the layers.
        effects: False for a pass that is followed by another on the same rows.
    """

    def __init__(
        self,
        group: LayerGroup,
        layouts: Sequence[Signature],
        train: bool,
        phases: Phases,
        size: int,
        seeded: bool,
        effects: bool,
        after: Objective | None,
    ) -> None:
        super().__init__(group, None, layouts, train)
        self.has_loss, self.shared = seeded, layouts[-1].array_count
        self.changes_state &= after is not None  # otherwise the late phase makes the new state
        self._phases, self._size, self._effects, self._after = phases, size, effects, after

    def single(self, *args: Any) -> list[Any]:
        phases, analysis = self._phases, self._phases.analysis
        x, resident, (targets, start, hoisted) = _arguments(self, args, 3)
        span = RowSpan(start[0][0] if start else None, self._size, analysis.rows)
        states: list[Any] = []
        received = [value for own in phases.received for value, _ in own]
        if self._after is not None:
            outputs, states, _ = loss_split.run_layers(
                self.group, self._after, self.layouts[:-3], args, self._train
            )
            first = analysis.inputs[len(self.group.slots) :]
            x = [
                loss_split.in_view(span, outputs[first.index(v)], view)
                for v, view in phases.received[0]
            ]
        arrays = dict(zip(received, [*x, *targets], strict=True))
        arrays.update(zip([*phases.resident, *phases.hoisted], [*resident, *hoisted], strict=True))
        given = (arrays[value] for value, _ in phases.program.needs)
        made = iter(phases.program(span, *given, effects=self._effects))
        y = [[_as_result(phases, value, next(made)) for value, _ in own] for own in phases.sent]
        y.append([_as_result(phases, each.value, next(made)) for each in phases.collected])
        return self._flat([y, *states] if self._train else [y])


class PhaseFunction(ChunkFunction):
    """A chunk's early or late phase. Its y has a list for each edge, and then the local values.

    Only with `trains` do the parameters get a gradient from it.
    """

    def __init__(
        self,
        group: LayerGroup,
        layouts: Sequence[Signature],
        train: bool,
        phases: Phases,
        name: str,
        trains: bool,
    ) -> None:
        super().__init__(group, None, layouts, train)
        self._phase, self._trains = getattr(phases, name), trains
        self._phases = phases

    def single(self, *args: Any) -> list[Any]:
        phase, (x, resident, _) = self._phase, _arguments(self, args, 0)
        made = iter(
            phase.function(*(resident if self._trains else jax.lax.stop_gradient(resident)), *x)
        )

        def result(value: int) -> Any:
            array = typed(next(made), self._phases.analysis.avals[value])
            return _as_result(self._phases, value, array)

        return self._flat([[list(map(result, own)) for own in (*phase.writes, phase.local)]])


def _as_result(phases: Phases, value: int, array: Any) -> Any:
    return array if value in phases.pulled else jax.lax.stop_gradient(array)


def _arguments(
    primal: ChunkFunction, args: Sequence[Any], more: int
) -> tuple[list[Any], list[Any], list[list[Any]]]:
    """The arrays of x; the parameters, states and key; and those of each of the last trees."""
    source = iter(args)
    resident = list(itertools.islice(source, len(primal.group.slots)))
    x, *others = (list(itertools.islice(source, each.array_count)) for each in primal.layouts)
    held = len(others) - more
    return x, [*resident, *itertools.chain(*others[:held])], others[held:]
