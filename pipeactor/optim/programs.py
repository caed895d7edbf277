"""Compiles a stage's part of the optimizer's update, as one program for each round of exchange."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from pipeactor.compute.compiler import Compilation, Tuning
from pipeactor.compute.placement import Placement
from pipeactor.optim.packing import Packing
from pipeactor.optim.parts import UpdatePart
from pipeactor.optim.plan import ExchangePlan

Exchange = Callable[[list[np.ndarray]], list[list[np.ndarray]]]
"""A blocking all-gather by stage."""


class BoundProgram(NamedTuple):
    """A program that picks its arguments from a stage's inputs and the vectors received."""

    compilation: Compilation
    positions: list[int]
    placement: Placement

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        self.placement.before_launch()
        return self.compilation.result()(*[arrays[position] for position in self.positions])

    def scratch_bytes(self) -> int:
        """The memory that it needs on each device, besides its arguments and results."""
        return getattr(self.compilation.result().memory_analysis(), "temp_size_in_bytes", 0)

    def finish(self, arrays: Sequence[Any]) -> list[jax.Array]:
        """Run and wait, so that no two programs hold temporaries at once."""
        results = self(arrays)
        if results:
            results[-1].block_until_ready()  # they all become ready together
        return results


class StagePrograms:
    """Compiles slices of the plan's graph.

    Only received scalars pass between them: each recomputes the tensors that it needs.
    """

    def __init__(
        self, plan: ExchangePlan, stage: int, placement: Placement, inputs: Mapping[int, Any]
    ) -> None:
        """`inputs` has the shape and sharding of each graph input that this stage holds."""
        self._plan, self._placement, self._inputs = plan, placement, inputs
        self._packings = [Packing(sends, plan.graph.avals) for sends in plan.rounds or [{}]]
        self.rounds = len(plan.rounds)
        self.parts = sorted(
            {UpdatePart(stage), *(part for part in plan.parts if part.stage == stage)}
        )

    def compile_sender(
        self,
        number: int,
        part: UpdatePart,
        rider: Callable[..., jax.Array] | None = None,
        rider_inputs: Sequence[int] = (),
    ) -> BoundProgram:
        """The program for the vectors that `part` sends in a round, and then `rider`'s result."""
        packing = self._packings[number]

        def finish(arrays: dict[int, jax.Array]) -> list[jax.Array]:
            vectors = packing.pack(part, arrays)
            return [*vectors, rider(*(arrays[v] for v in rider_inputs))] if rider else vectors

        shardings = [self._placement.replicated] * (packing.count(part) + (rider is not None))
        return self._compile(
            [*packing.sends.get(part, ()), *rider_inputs], finish, number, shardings
        )

    def compile_round(self, number: int) -> list[BoundProgram]:
        senders = [part for part in self.parts if part in self._packings[number].sends]
        return [self.compile_sender(number, part) for part in senders]

    def compile_results(
        self,
        outputs: Sequence[int],
        shardings: Sequence[Sharding],
        *,
        donate: Collection[int] = (),
        effects_of: UpdatePart | None = None,
    ) -> BoundProgram:
        """The program for `outputs`, and for one part's side effects, after the last round."""

        def finish(arrays: dict[int, jax.Array]) -> list[jax.Array]:
            return [arrays[value] for value in outputs]

        return self._compile(outputs, finish, self.rounds, shardings, donate, effects_of)

    def compile_checks(
        self, values: Sequence[int], check: Callable[[dict[int, jax.Array]], Sequence[jax.Array]]
    ) -> BoundProgram:
        """The program for a vector of the bools that `check` makes of `values`. Donates nothing."""

        def finish(arrays: dict[int, jax.Array]) -> list[jax.Array]:
            return [jnp.array(check(arrays), bool)]

        return self._compile(values, finish, self.rounds, [self._placement.replicated])

    def compile_zeroing(self, inputs: Sequence[int]) -> BoundProgram:
        """Zeroes `inputs` in place. In a program that also read them, XLA would copy them first."""
        shardings = [self._inputs[value].sharding for value in inputs]

        def finish(arrays: dict[int, jax.Array]) -> list[jax.Array]:
            return [jnp.zeros_like(arrays[value]) for value in inputs]

        return self._compile(inputs, finish, 0, shardings, set(inputs))

    def rounds_off(self, outputs: Sequence[int]) -> bool:
        """Whether `outputs` take floating-point work, whose last bit depends on XLA's fusions."""
        graph = self._plan.graph
        received = [value for packing in self._packings for value in packing.values]
        results = (value for op in graph.ops_for(outputs, received) for value in op.outs)
        return any(jnp.issubdtype(graph.avals[value].dtype, jnp.inexact) for value in results)

    def _compile(
        self,
        outputs: Sequence[int],
        finish: Callable[[dict[int, jax.Array]], Sequence[jax.Array]],
        rounds_done: int,
        shardings: Sequence[Sharding],
        donate: Collection[int] = (),
        effects_of: UpdatePart | None = None,
    ) -> BoundProgram:
        plan = self._plan
        own = [op for op in plan.graph.ops if not op.eqn.effects or plan.runner(op) == effects_of]
        graph = dataclasses.replace(plan.graph, ops=own)
        packings = self._packings[:rounds_done]
        received = [value for packing in packings for value in packing.values]
        ops = graph.ops_for(outputs, received, effects=True)
        read = {value for op in ops for value in op.ins}.union(outputs).difference(received)
        taken = [value for value in self._inputs if value in read or value in donate]
        given = list(dict.fromkeys([*taken, *received]))
        body = graph.function(given, outputs, effects=True)

        def run(*arrays: jax.Array) -> Sequence[jax.Array]:
            rest = iter(arrays)
            values = {value: next(rest) for value in taken}
            for packing in packings:
                values |= packing.unpack([next(rest) for _ in packing.shapes])
            results = zip(outputs, body(*(values[value] for value in given)), strict=True)
            # The conversion drops weak types, which a checkpoint would not keep.
            return finish(
                {v: jax.lax.convert_element_type(x, graph.avals[v].dtype) for v, x in results}
            )

        shapes = [*self._inputs.values(), *(s for packing in packings for s in packing.shapes)]
        place = {value: position for position, value in enumerate(self._inputs)}
        positions = [place[value] for value in taken] + list(range(len(place), len(shapes)))
        args = [shapes[position] for position in positions]
        donated = [index for index, value in enumerate(taken) if value in donate]
        # A program without arguments would otherwise run on the process's first device.
        with jax.default_device(self._placement.device):
            # Each replica updates for itself, so any difference in rounding would add up.
            compilation = self._placement.begin_compiling(
                run, args, out_shardings=shardings, donate=donated, tuning=Tuning.REPRODUCIBLE
            )
        return BoundProgram(compilation, positions, self._placement)

    def fetch(self, program: BoundProgram, arrays: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(self._placement.local(vector)) for vector in program(arrays)]

    def run_round(
        self, number: int, senders: Sequence[BoundProgram], arrays: list[Any], exchange: Exchange
    ) -> None:
        sent = [vector for program in senders for vector in self.fetch(program, arrays)]
        self.receive(number, exchange(sent), arrays)

    def receive(self, number: int, gathered: list[list[np.ndarray]], arrays: list[Any]) -> None:
        """Append a round's vectors to `arrays`, for the later programs."""
        arrays += map(self.argument, self._packings[number].join(gathered))

    def argument(self, array: np.ndarray) -> Any:
        """Within one process, a program takes a host array faster than `put` does."""
        placement = self._placement
        return array if placement.replicated.is_fully_addressable else placement.put(array)
