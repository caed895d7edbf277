"""One stage's share of a plan, as compiled programs with an exchange after each round."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from pipeactor.compute.optimizer.packing import Packing
from pipeactor.compute.optimizer.plan import Plan
from pipeactor.compute.placement import Placement

Exchange = Callable[[list[np.ndarray]], list[list[np.ndarray]]]
"""A blocking all-gather by stage."""


class Program(NamedTuple):
    """Called with a stage's inputs, followed by the vectors that it has received so far."""

    compiled: jax.stages.Compiled
    positions: list[int]

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        return self.compiled(*[arrays[position] for position in self.positions])


class StagePrograms:
    """Compiles slices of the plan's graph. Nothing but received scalars passes between them:
    each recomputes the tensors it needs, which costs less than the memory to keep them.
    """

    def __init__(
        self, plan: Plan, stage: int, placement: Placement, inputs: Mapping[int, Any]
    ) -> None:
        """`inputs` has the shape and sharding of each graph input that this stage holds."""
        self._stage, self._placement, self._inputs = stage, placement, inputs
        self._graph = copy.copy(plan.graph)
        self._graph.ops = [
            op for op in plan.graph.ops if not op.eqn.effects or plan.runner(op) == stage
        ]
        self._sends = plan.rounds or [{}]
        self._packings = [Packing(sends, plan.graph.avals) for sends in self._sends]
        self.rounds = len(plan.rounds)

    def _compile(
        self,
        outputs: Sequence[int],
        finish: Callable[[dict[int, jax.Array]], Sequence[jax.Array]],
        *,
        after: int,
        shardings: Sequence[Sharding],
        donate: Collection[int] = (),
        effects: bool = False,
    ) -> Program:
        """A program for use `after` so many rounds, which returns `finish(the outputs by value)`."""
        packings = self._packings[:after]
        received = [value for packing in packings for value in packing.values]
        ops = self._graph.ops_for(outputs, received, effects=effects)
        read = {value for op in ops for value in op.ins}.union(outputs).difference(received)
        taken = [value for value in self._inputs if value in read or value in donate]
        given = list(dict.fromkeys([*taken, *received]))
        body = self._graph.function(given, outputs, effects=effects)

        def run(*arrays: jax.Array) -> Sequence[jax.Array]:
            rest = iter(arrays)
            values = {value: next(rest) for value in taken}
            for packing in packings:
                values |= packing.unpack([next(rest) for _ in packing.shapes])
            results = body(*(values[value] for value in given))
            return finish({v: self._strong(v, x) for v, x in zip(outputs, results, strict=True)})

        shapes = list(self._inputs.values())
        place = {value: position for position, value in enumerate(self._inputs)}
        shapes += [shape for packing in packings for shape in packing.shapes]
        positions = [place[value] for value in taken] + list(range(len(place), len(shapes)))
        args = [shapes[position] for position in positions]
        donated = [index for index, value in enumerate(taken) if value in donate]
        # A program without arguments would otherwise run on the process's first device.
        with jax.default_device(self._placement.device):
            compiled = self._placement.compile(run, args, out_shardings=shardings, donate=donated)
        return Program(compiled, positions)

    def _strong(self, value: int, array: Any) -> jax.Array:
        return jax.lax.convert_element_type(array, self._graph.avals[value].dtype)

    def compile_round(
        self,
        number: int,
        rider: Callable[..., jax.Array] | None = None,
        rider_inputs: Sequence[int] = (),
    ) -> Program | None:
        """The program for what this stage sends in a round, if anything; `rider`'s result last."""
        sends = self._sends[number].get(self._stage, [])
        if not sends and rider is None:
            return None

        def finish(arrays: dict[int, jax.Array]) -> list[jax.Array]:
            vectors = self._packings[number].pack(self._stage, arrays)
            return [*vectors, rider(*(arrays[v] for v in rider_inputs))] if rider else vectors

        count = self._packings[number].count(self._stage) + (rider is not None)
        shardings = [self._placement.replicated] * count
        return self._compile([*sends, *rider_inputs], finish, after=number, shardings=shardings)

    def compile_results(
        self,
        outputs: Sequence[int],
        shardings: Sequence[Sharding],
        *,
        donate: Collection[int] = (),
        zeroed: Sequence[int] = (),
        effects: bool = False,
    ) -> Program:
        """The program for `outputs` after the last round; zeros like the inputs `zeroed` follow."""

        def finish(arrays: dict[int, jax.Array]) -> list[jax.Array]:
            return [arrays[value] for value in outputs] + [
                jnp.zeros(x.shape, x.dtype) for x in like
            ]

        like = [self._inputs[value] for value in zeroed]
        shardings = [*shardings, *(x.sharding for x in like)]
        return self._compile(
            outputs, finish, after=self.rounds, shardings=shardings, donate=donate, effects=effects
        )

    def rounds_off(self, outputs: Sequence[int]) -> bool:
        """Whether `outputs` need floating-point work, whose last bit depends on how XLA fuses it."""
        received = [value for packing in self._packings for value in packing.values]
        results = (value for op in self._graph.ops_for(outputs, received) for value in op.outs)
        return any(jnp.issubdtype(self._graph.avals[v].dtype, jnp.inexact) for v in results)

    def send(self, program: Program | None, arrays: Sequence[Any]) -> list[np.ndarray]:
        if program is None:
            return []
        return [np.asarray(self._placement.local(vector)) for vector in program(arrays)]

    def receive(self, number: int, gathered: Sequence[Sequence[np.ndarray]]) -> list[Any]:
        """What to append to the arrays for later programs."""
        return [self.argument(vector) for vector in self._packings[number].join(gathered)]

    def argument(self, array: np.ndarray) -> Any:
        """Within one process, a program takes a host array faster than `put` does."""
        placement = self._placement
        return array if placement.replicated.is_fully_addressable else placement.put(array)
