"""Runs one rank's part of the optimizer's update, for one signature of its extra arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from pipeactor.compute.placement import Placement
from pipeactor.optim import arguments, gradient, ownership
from pipeactor.optim.assignment import UpdateAssignment
from pipeactor.optim.parts import UpdatePart
from pipeactor.optim.programs import BoundProgram, Exchange, StagePrograms

State = dict[str, jax.Array]


class PendingUpdate(NamedTuple):
    """An update that needs nothing more from other stages. Dropping it changes nothing."""

    grad_norm: float
    finite: bool
    arrays: list[Any]
    programs: RankUpdate


class RankUpdate:
    """What `holder` computes of an assignment. `shardings` are those of its parameters.

    Inside, a parameter, state leaf or sum goes by its value among the update graph's inputs.

    Attributes:
        unread: The names of the scalars that the update accepts and ignores.
        scratch_bytes: What `apply` needs on each device for a moment.
    """

    def __init__(
        self,
        assignment: UpdateAssignment,
        holder: int,
        placement: Placement,
        shardings: Sequence[Sharding],
    ) -> None:
        traced, holdings, init_plan, plan = assignment
        init, update, count = traced.init, traced.update, len(traced.params)
        self._homes = homes = ownership.update_input_homes(traced, holdings.state_homes)
        self._fingerprint = np.array([init_plan.fingerprint(), plan.fingerprint()], np.uint32)
        self._part = {value: plan.parts[home] for value, home in homes.items()}
        self._zeroes = holdings.replica_slices is None  # a slice's total is not used again

        def held(values: Sequence[int]) -> list[int]:
            return [v for v in values if v not in homes or holdings.holders[homes[v]] == holder]

        kept = count + len(traced.state)
        state = update.inputs[count:kept]
        self._params = held(update.inputs[:count])
        self._accumulators = held(update.inputs[kept : kept + count])
        self._divisor, *scalars = update.inputs[kept + count :]
        self._scalars = dict(zip(dict(traced.kinds), scalars, strict=True))
        ops = update.ops_for(update.outputs, effects=True)
        read = {value for op in ops for value in op.ins}.union(update.outputs)
        self.unread = {name for name, value in self._scalars.items() if value not in read}
        names = dict(zip(state, traced.state, strict=True))
        self._names = {value: names[value] for value in held(state)}
        self._initial = dict(zip(state, init.outputs, strict=True))
        self._updated = dict(zip(update.inputs[:kept], update.outputs, strict=True))

        sharding_of = dict(zip(map(homes.get, self._params), shardings, strict=True))
        self._shapes: dict[int, Any] = {}
        for value in held(update.inputs):
            aval, sharding = update.avals[value], placement.replicated
            if value in homes and aval.shape == traced.params[homes[value]].shape:
                sharding = sharding_of[homes[value]]
            self._shapes[value] = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
        self._compiler = placement.compiler
        self._update = StagePrograms(plan, holder, placement, self._shapes)
        init_shapes = {init.inputs[homes[value]]: self._shapes[value] for value in self._params}
        self._init = StagePrograms(init_plan, holder, placement, init_shapes)
        self._init_graph, self._init_round = init, functools.cache(self._init.compile_round)
        self._initializers: dict[tuple[Any, ...], BoundProgram] = {}
        self._checks: list[tuple[BoundProgram, list[int]]] | None = None

    def init(self, params: Sequence[jax.Array], exchange: Exchange) -> State:
        return self._initialize(list(self._names), params, exchange)

    def init_from_changed(
        self,
        params: Callable[[], Sequence[jax.Array]],
        changed: Sequence[bool],
        kept: Collection[str],
        exchange: Exchange,
    ) -> State:
        """The leaves, but for those `kept`, that `init` takes from any holder's `changed` ones."""
        graph = self._init_graph
        if graph.dependents(graph.inputs).isdisjoint(graph.outputs):
            return {}
        ours = [self._homes[v] for v, is_new in zip(self._params, changed, strict=True) if is_new]
        gathered = exchange([np.array(ours, np.int32)])
        stale = graph.dependents(graph.inputs[i] for (own,) in gathered for i in own)
        if stale.isdisjoint(graph.outputs):
            return {}
        values = [v for v, n in self._names.items() if self._initial[v] in stale and n not in kept]
        return self._initialize(values, params(), exchange)

    def _initialize(
        self, wanted: Sequence[int], params: Sequence[jax.Array], exchange: Exchange
    ) -> State:
        programs, arrays = self._init, list(params)
        for number in range(programs.rounds):
            programs.run_round(number, self._init_round(number), arrays, exchange)
        results: dict[int, jax.Array] = {}
        for part, values in self._group(programs, wanted, self._initial).items():
            if (key := (part, *values)) not in self._initializers:
                outputs, shardings = [self._initial[v] for v in values], self._shardings(values)
                self._initializers[key] = programs.compile_results(
                    outputs, shardings, effects_of=part
                )
            results.update(zip(values, self._initializers[key].finish(arrays), strict=True))
        return {self._names[value]: results[value] for value in wanted}

    def state_shapes(self) -> State:
        return self._state(self._shapes)

    def require_same_plan(self, exchange: Exchange) -> None:
        if self._init.rounds or self._update.rounds:
            _require_equal([vectors[0] for vectors in exchange([self._fingerprint])])

    def compile(self) -> None:
        """Compile every program that `prepare` and `apply` run."""
        with self._compiler.at_once():
            self._begin_compiling()
        self.scratch_bytes = max(program.scratch_bytes() for program, _ in self._appliers)

    def _begin_compiling(self) -> None:
        programs = self._update
        self._first_round = [self._compile_first(part) for part in programs.parts if self._params]
        self._later_rounds = {n: programs.compile_round(n) for n in range(1, programs.rounds)}
        self._appliers: list[tuple[BoundProgram, list[int]]] = []
        groups = self._group(programs, [*self._params, *self._names], self._updated)
        for part, values in groups.items():
            # JAX pairs donated inputs with outputs in order, so each is updated in its own place.
            outputs = [self._updated[value] for value in values]
            program = programs.compile_results(
                outputs, self._shardings(values), donate=set(values), effects_of=part
            )
            self._appliers.append((program, values))
        if self._accumulators and self._zeroes:
            self._appliers.append(
                (programs.compile_zeroing(self._accumulators), self._accumulators)
            )

    def prepare(
        self,
        params: Sequence[jax.Array],
        state: State,
        accumulators: Sequence[jax.Array],
        divisor: float,
        scalars: Mapping[str, arguments.Scalar],
        exchange: Exchange,
        *,
        compare_plans: bool,
    ) -> PendingUpdate:
        """With `compare_plans`, the first round does the work of `require_same_plan`."""
        programs = self._update
        arrays = [
            *params,
            *[state[name] for name in self._names.values()],
            *accumulators,
            programs.argument(np.asarray(divisor, self._shapes[self._divisor].dtype)),
            *[self._argument(name, scalars) for name in self._scalars],
        ]
        sent, norms = [], []
        for program in self._first_round:
            *vectors, norm = programs.fetch(program, arrays)
            sent += vectors
            norms.append(norm)
        sent += [self._fingerprint] * compare_plans
        gathered = exchange([*sent, np.array(norms) if norms else gradient.NO_NORMS])
        if compare_plans:
            _require_equal([vectors[-2] for vectors in gathered])
        programs.receive(0, gathered, arrays)
        for number, senders in self._later_rounds.items():
            programs.run_round(number, senders, arrays, exchange)
        grad_norm, finite = gradient.whole_norm([vectors[-1] for vectors in gathered])
        return PendingUpdate(grad_norm, finite, arrays, self)

    def examine(self, arrays: Sequence[Any], exchange: Exchange) -> tuple[list[int], bool]:
        """The parameters whose gradient is not finite, and whether the update stays finite even so.

        Both are for all holders. `arrays` are those of a `PendingUpdate`, and do not change.
        """
        programs = self._update
        if self._checks is None:
            groups = self._group(programs, [*self._params, *self._names], self._updated)
            self._checks = [self._compile_check(values) for values in groups.values() if values]
        culprits, harmless = [], True
        for program, params in self._checks:
            (flags,) = programs.fetch(program, arrays)
            culprits += [self._homes[v] for v, ok in zip(params, flags, strict=False) if not ok]
            harmless &= bool(flags[len(params) :].all())
        gathered = exchange([np.array(culprits, np.int32), np.array([harmless])])
        return [int(i) for own, _ in gathered for i in own], all(ok[0] for _, ok in gathered)

    def _compile_check(self, values: Sequence[int]) -> tuple[BoundProgram, list[int]]:
        """It gives a flag for the gradient of each parameter in `values`, then for each update."""
        totals = dict(zip(self._params, self._accumulators, strict=True))
        params = [value for value in values if value in totals]

        def check(arrays: dict[int, jax.Array]) -> list[jax.Array]:
            divisor = arrays[self._divisor]
            flags = [
                gradient.is_finite(arrays[totals[v]], divisor, arrays[v].dtype) for v in params
            ]
            return flags + [
                gradient.stays_finite(arrays[v], arrays[self._updated[v]]) for v in values
            ]

        read = [self._divisor, *values, *map(totals.__getitem__, params)]
        read += map(self._updated.__getitem__, values)
        return self._update.compile_checks(read, check), params

    def apply(self, arrays: list[Any]) -> tuple[list[jax.Array], State, list[jax.Array]]:
        """New parameters, new state and any zeroed accumulators, in the old ones' memory."""
        results: dict[int, jax.Array] = {}
        for program, values in self._appliers:
            results.update(zip(values, program.finish(arrays), strict=True))
        zeroed = [results[value] for value in self._accumulators if value in results]
        return [results[value] for value in self._params], self._state(results), zeroed

    def _argument(self, name: str, scalars: Mapping[str, arguments.Scalar]) -> Any:
        if name in self.unread:
            return None  # no program takes it
        dtype = self._shapes[self._scalars[name]].dtype
        return self._update.argument(arguments.as_array(scalars[name], dtype))

    def _state(self, by_value: Mapping[int, Any]) -> State:
        return {name: by_value[value] for value, name in self._names.items()}

    def _shardings(self, values: Sequence[int]) -> list[Sharding]:
        return [self._shapes[value].sharding for value in values]

    def _compile_first(self, part: UpdatePart) -> BoundProgram:
        """The part's first round, which carries its term of the gradient's norm."""
        accumulators = [value for value in self._accumulators if self._part[value] == part]
        dtypes = [self._shapes[value].dtype for value in self._params if self._part[value] == part]
        norm = functools.partial(gradient.partial_norm, dtypes)
        return self._update.compile_sender(0, part, norm, [self._divisor, *accumulators])

    def _group(
        self, programs: StagePrograms, values: Sequence[int], sources: dict[int, int]
    ) -> dict[UpdatePart | None, list[int]]:
        """`values` by the program that makes them from `sources`, in the order to run these.

        Replicated leaves come last, since all parts read the old ones. They stay bit-identical
        because every stage runs the very same program for them, under the key None. Counts are
        exact in any program, so most optimizers need no such program.
        """
        groups: dict[UpdatePart | None, list[int]] = {part: [] for part in programs.parts}
        last = programs.parts[-1]
        inexact = programs.rounds_off([sources[v] for v in values if v not in self._part])
        for value in values:
            if inexact and value not in self._part:
                groups.setdefault(None, []).append(value)
            else:  # init has one part for the whole stage
                groups[min(self._part.get(value, last), last)].append(value)
        return groups


def _require_equal(fingerprints: Sequence[np.ndarray]) -> None:
    if len({each.tobytes() for each in fingerprints}) > 1:
        raise ValueError(
            "optimizer traces differently on different stages, so they cannot exchange its "
            "scalars; does it iterate over a set, or differ in version between hosts?"
        )
