"""One stage's part of a whole-model Optax update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from pipeactor.compute.optimizer import ownership
from pipeactor.compute.optimizer.gradient import NO_NORM, partial_norm, whole_norm
from pipeactor.compute.optimizer.plan import Plan
from pipeactor.compute.optimizer.programs import Exchange, StagePrograms
from pipeactor.compute.optimizer.tracing import TracedOptimizer
from pipeactor.compute.placement import Placement


class PendingUpdate(NamedTuple):
    """An update that needs nothing more from other stages. Dropping it changes nothing."""

    grad_norm: float
    finite: bool
    arrays: list[Any]


class SplitOptimizer:
    """The share of stage `stage` in `optimizer`, which sees all of `model`.

    `owners` has the stage of each leaf of `model`, and `shardings` the layout of each of this
    stage's leaves. Only traces. Raises `ValueError` if the optimizer cannot be split.
    """

    def __init__(
        self,
        optimizer: Any,
        model: Any,
        owners: Sequence[int],
        stage: int,
        placement: Placement,
        shardings: Sequence[Sharding],
    ) -> None:
        traced = TracedOptimizer(optimizer, model)
        init, update, count = traced.init, traced.update, len(traced.params)
        homes = ownership.state_owners(traced, model)
        init_plan = Plan(init, ownership.init_input_homes(traced), homes, owners, traced.names)
        input_homes = ownership.update_input_homes(traced, homes)
        self._plan = Plan(update, input_homes, [*range(count), *homes], owners, traced.names)
        self._fingerprint = np.array([init_plan.fingerprint(), self._plan.fingerprint()], np.uint32)

        mine = [index for index, owner in enumerate(owners) if owner == stage]
        sharding_of = dict(zip(mine, shardings, strict=True))
        held = {
            name: index
            for index, name in enumerate(traced.layout.slots)
            if homes[index] is None or homes[index] in sharding_of
        }
        self.state: dict[str, jax.Array] = {}
        """This stage's share and the replicated leaves, by their paths in the whole state."""
        self.state_owners = {name: homes[index] for name, index in held.items()}
        """The index of the parameter that each of them belongs to; None if replicated."""

        def abstract(value: int) -> jax.ShapeDtypeStruct:
            """Whatever has the shape of its parameter is sharded like it."""
            aval, home = update.avals[value], input_homes.get(value)
            sharding = placement.replicated
            if home is not None and aval.shape == traced.params[home].shape:
                sharding = sharding_of[home]
            return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

        self._params = [update.inputs[index] for index in mine]
        self._old_state = {name: update.inputs[count + index] for name, index in held.items()}
        self._sums = [update.inputs[count + len(homes) + index] for index in mine]
        self._divisor = update.inputs[-1]
        self._new_params = [update.outputs[index] for index in mine]
        self._new_state = {name: update.outputs[count + index] for name, index in held.items()}
        self._first_state = {name: init.outputs[index] for name, index in held.items()}
        inputs = [*self._params, *self._old_state.values(), *self._sums, self._divisor]
        self._shapes = {value: abstract(value) for value in inputs}
        self._update = StagePrograms(self._plan, stage, placement, self._shapes)
        init_shapes = {init.inputs[index]: abstract(update.inputs[index]) for index in mine}
        self._init = StagePrograms(init_plan, stage, placement, init_shapes)

    def init(self, params: Sequence[jax.Array], exchange: Exchange) -> None:
        """Create `state`, already sharded, from this stage's leaves."""
        programs, arrays = self._init, list(params)
        if programs.rounds or self._update.rounds:
            self._require_same_plan(exchange)
        for number in range(programs.rounds):
            sent = programs.send(programs.compile_round(number), arrays)
            arrays += programs.receive(number, exchange(sent))
        state: dict[str, jax.Array] = {}
        own, shared = self._separate_shared(programs, self._first_state)
        for names in (own, shared) if shared else (own,):
            outputs, shardings = [self._first_state[n] for n in names], self._shardings(names)
            program = programs.compile_results(outputs, shardings, effects=names is own)
            state.update(zip(names, program(arrays), strict=True))
        self.state = jax.block_until_ready(state)

    def compile(self) -> None:
        """Compile every program that `prepare` and `apply` run."""
        programs = self._update
        dtypes = [self._shapes[value].dtype for value in self._params]

        def norm(divisor: jax.Array, *sums: jax.Array) -> jax.Array:
            return partial_norm(sums, divisor, dtypes)

        self._first_round = None
        if self._params:
            self._first_round = programs.compile_round(0, norm, [self._divisor, *self._sums])
        self._later_rounds = {n: programs.compile_round(n) for n in range(1, programs.rounds)}
        self._own, self._shared = self._separate_shared(programs, self._new_state)
        if self._shared:
            outputs = [self._new_state[name] for name in self._shared]
            self._update_shared = programs.compile_results(outputs, self._shardings(self._shared))
        # JAX pairs donated inputs with outputs in order, so both are: params, state, sums.
        donated = [*self._params, *(self._old_state[name] for name in self._own)]
        self._apply = programs.compile_results(
            [*self._new_params, *(self._new_state[name] for name in self._own)],
            [self._shapes[value].sharding for value in donated],
            donate={*donated, *self._sums},
            zeroed=self._sums,
            effects=True,
        )

    def prepare(
        self,
        params: Sequence[jax.Array],
        sums: Sequence[jax.Array],
        divisor: float,
        exchange: Exchange,
    ) -> PendingUpdate:
        """Do every exchange for the gradient `sums / divisor`. Changes and donates nothing."""
        programs = self._update
        scale = programs.argument(np.asarray(divisor, self._shapes[self._divisor].dtype))
        arrays = [*params, *map(self.state.__getitem__, self._old_state), *sums, scale]
        gathered = exchange(programs.send(self._first_round, arrays) or [NO_NORM])
        arrays += programs.receive(0, gathered)
        for number, program in self._later_rounds.items():
            arrays += programs.receive(number, exchange(programs.send(program, arrays)))
        return PendingUpdate(*whole_norm([vectors[-1] for vectors in gathered]), arrays)

    def apply(self, pending: PendingUpdate) -> tuple[list[jax.Array], list[jax.Array]]:
        """New parameters and zeroed sums, in the memory of the old ones. Updates `state`."""
        state: dict[str, jax.Array] = {}
        if self._shared:  # first, because it reads what the other program may be given to donate
            state.update(zip(self._shared, self._update_shared(pending.arrays), strict=True))
        results = self._apply(pending.arrays)
        if results:
            results[-1].block_until_ready()  # a program's outputs become ready together
        first, last = len(self._params), len(self._params) + len(self._own)
        state.update(zip(self._own, results[first:last], strict=True))
        self.state = state
        return results[:first], results[last:]

    def _shardings(self, names: Sequence[str]) -> list[Sharding]:
        return [self._shapes[self._old_state[name]].sharding for name in names]

    def _separate_shared(
        self, programs: StagePrograms, values: dict[str, int]
    ) -> tuple[list[str], list[str]]:
        """The state leaves to compute with this stage's own, and those to compute apart.

        Replicated leaves stay bit-identical if every stage runs the very same program for them.
        Counts are exact in any program, so most optimizers need no second one.
        """
        replicated = [name for name, owner in self.state_owners.items() if owner is None]
        if not programs.rounds_off([values[name] for name in replicated]):
            return list(values), []
        return [name for name in values if self.state_owners[name] is not None], replicated

    def _require_same_plan(self, exchange: Exchange) -> None:
        if len({vectors[0].tobytes() for vectors in exchange([self._fingerprint])}) > 1:
            raise ValueError(
                "optimizer traces differently on different stages, so they cannot exchange its "
                "scalars; does it iterate over a set, or differ in version between hosts?"
            )
