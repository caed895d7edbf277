"""One stage's share of a whole-model Optax update."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from pipeactor.compute.optimizer import ownership
from pipeactor.compute.optimizer.gradient import NO_NORMS, partial_norm, whole_norm
from pipeactor.compute.optimizer.parts import UpdatePart, divide
from pipeactor.compute.optimizer.plan import ExchangePlan
from pipeactor.compute.optimizer.programs import BoundProgram, Exchange, StagePrograms
from pipeactor.compute.optimizer.sharding import Divider, Division, Replicas
from pipeactor.compute.optimizer.slices import in_slices
from pipeactor.compute.optimizer.tracing import TracedOptimizer
from pipeactor.compute.placement import Placement
from pipeactor.compute.shares import Share
from pipeactor.compute.slicing import Slicing


class PendingUpdate(NamedTuple):
    """An update that needs nothing more from other stages. Dropping it changes nothing."""

    grad_norm: float
    finite: bool
    arrays: list[Any]


class SplitOptimizer:
    """The share of stage `stage` in `optimizer`, which sees all of `model`.

    `owners` has the stage of each leaf of `model`, and `shardings` the layout of each of this
    stage's leaves. A leaf whose index is in `slicings` counts as one leaf for each slice, here and
    in every method. Only traces. Raises `ValueError` if the optimizer cannot be split.

    With `replicas`, this one keeps only some `shares` of the stage's leaves. They then take the
    place of the leaves in every method, and an `Exchange` is among all replicas of all stages.

    Inside, a parameter, state leaf or sum goes by its value among the update graph's inputs.
    """

    def __init__(
        self,
        optimizer: Any,
        model: Any,
        owners: Sequence[int],
        stage: int,
        placement: Placement,
        shardings: Sequence[Sharding],
        slicings: Mapping[int, Slicing] | None = None,
        replicas: Replicas | None = None,
    ) -> None:
        traced = TracedOptimizer(optimizer, model)
        if slicings:
            traced = in_slices(traced, slicings)
        state_homes = ownership.state_owners(traced, model)
        plans = _plans(traced, state_homes, owners)
        self._describe_state(traced, state_homes, owners, stage)
        self.shares: list[list[Share]] | None = None
        """Of each of this stage's leaves. None unless the replicas divide the optimizer."""
        self.state_parts: dict[str, dict[str, Share]] = {}
        """For each leaf of `state_owners` that they divide, the keys of its parts in `state`."""
        if replicas is not None:
            divider = Divider(traced, owners, state_homes, replicas)
            if found := _first_that_works(divider, owners, replicas.size):
                (traced, shares, state_homes, self.state_parts), holders, plans = found
                self.shares = [own for own, s in zip(shares, owners, strict=True) if s == stage]
                pairs = zip(self.shares, shardings, strict=True)
                shardings = [s for own, s in pairs for each in own if each.replica == replicas.rank]
                owners, stage = holders, stage * replicas.size + replicas.rank
        self._bind(traced, state_homes, plans, owners, stage, placement, shardings)

    def _describe_state(
        self,
        traced: TracedOptimizer,
        homes: Sequence[int | None],
        owners: Sequence[int],
        stage: int,
    ) -> None:
        pairs = zip(traced.state, homes, strict=True)
        self.state_owners = {n: home for n, home in pairs if home is None or owners[home] == stage}
        """By its path in the whole state, the parameter of each leaf here; None if replicated."""
        self.state_slices = {name: traced.state[name] for name in self.state_owners}
        """Which leaf of the whole state each of them is, or is a slice of."""
        self.whole_state = traced.layout.slots
        """The type of every stage's leaves, whole, by path."""
        self.state_layout = traced.layout
        """Its `load` makes the optimizer's own tree of those."""

    def _bind(
        self,
        traced: TracedOptimizer,
        state_homes: list[int | None],
        plans: tuple[ExchangePlan, ExchangePlan],
        owners: Sequence[int],
        stage: int,
        placement: Placement,
        shardings: Sequence[Sharding],
    ) -> None:
        init, update, count = traced.init, traced.update, len(traced.params)
        homes = ownership.update_input_homes(traced, state_homes)
        init_plan, plan = plans
        self._fingerprint = np.array([init_plan.fingerprint(), plan.fingerprint()], np.uint32)
        self._part = {value: plan.parts[home] for value, home in homes.items()}

        def held(values: Sequence[int]) -> list[int]:
            return [v for v in values if v not in homes or owners[homes[v]] == stage]

        state, self._divisor = update.inputs[count : -count - 1], update.inputs[-1]
        self._params, self._accumulators = (
            held(update.inputs[:count]),
            held(update.inputs[-count - 1 : -1]),
        )
        names = dict(zip(state, traced.state, strict=True))
        self._names = {value: names[value] for value in held(state)}
        self._initial = dict(zip(state, init.outputs, strict=True))
        self._updated = dict(zip(update.inputs[: -count - 1], update.outputs, strict=True))
        self.state: dict[str, jax.Array] = {}
        """The arrays of `state_owners`, or this replica's `state_parts` in their place."""

        sharding_of = dict(zip(map(homes.get, self._params), shardings, strict=True))
        self._shapes: dict[int, Any] = {}
        for value in held(update.inputs):
            aval, sharding = update.avals[value], placement.replicated
            if value in homes and aval.shape == traced.params[homes[value]].shape:
                sharding = sharding_of[homes[value]]
            self._shapes[value] = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
        self._compiler = placement.compiler
        self._update = StagePrograms(plan, stage, placement, self._shapes)
        init_shapes = {init.inputs[homes[value]]: self._shapes[value] for value in self._params}
        self._init = StagePrograms(init_plan, stage, placement, init_shapes)

    def init(self, params: Sequence[jax.Array], exchange: Exchange) -> None:
        """Create `state`, already sharded, from this stage's leaves."""
        programs, arrays = self._init, list(params)
        self._require_same_plan(exchange)
        for number in range(programs.rounds):
            programs.run_round(number, programs.compile_round(number), arrays, exchange)
        results: dict[int, jax.Array] = {}
        for part, values in self._group(programs, list(self._names), self._initial).items():
            outputs = [self._initial[value] for value in values]
            program = programs.compile_results(outputs, self._shardings(values), effects_of=part)
            results.update(zip(values, program.finish(arrays), strict=True))
        self.state = {name: results[value] for value, name in self._names.items()}

    def drop_state(self, exchange: Exchange) -> None:
        """In place of `init`: keep only the shapes of `state`, which a restore will fill."""
        self.state = {name: self._shapes[value] for value, name in self._names.items()}
        self._require_same_plan(exchange)

    def compile(self) -> None:
        """Compile every program that `prepare` and `apply` run."""
        with self._compiler.at_once():
            self._begin_compiling()
        self.scratch_bytes = max(program.scratch_bytes() for program, _ in self._appliers)
        """What `apply` needs on each device for a moment."""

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
        if self._accumulators and self.shares is None:  # a share's total is not used again
            self._appliers.append(
                (programs.compile_zeroing(self._accumulators), self._accumulators)
            )

    def prepare(
        self,
        params: Sequence[jax.Array],
        accumulators: Sequence[jax.Array],
        divisor: float,
        exchange: Exchange,
    ) -> PendingUpdate:
        """Do every exchange for the gradient `sums / divisor`. Changes and donates nothing."""
        programs = self._update
        scalar = programs.argument(np.asarray(divisor, self._shapes[self._divisor].dtype))
        arrays = [
            *params,
            *[self.state[name] for name in self._names.values()],
            *accumulators,
            scalar,
        ]
        sent, norms = [], []
        for program in self._first_round:
            *vectors, norm = programs.fetch(program, arrays)
            sent += vectors
            norms.append(norm)
        gathered = exchange([*sent, np.array(norms) if norms else NO_NORMS])
        programs.receive(0, gathered, arrays)
        for number, senders in self._later_rounds.items():
            programs.run_round(number, senders, arrays, exchange)
        return PendingUpdate(*whole_norm([vectors[-1] for vectors in gathered]), arrays)

    def apply(self, pending: PendingUpdate) -> tuple[list[jax.Array], list[jax.Array]]:
        """New parameters and zeroed accumulators, in the old ones' memory. Updates `state`.

        With `shares` it gives no accumulators.
        """
        results: dict[int, jax.Array] = {}
        for program, values in self._appliers:
            results.update(zip(values, program.finish(pending.arrays), strict=True))
        self.state = {name: results[value] for value, name in self._names.items()}
        zeroed = [results[value] for value in self._accumulators if value in results]
        return [results[value] for value in self._params], zeroed

    def _shardings(self, values: Sequence[int]) -> list[Sharding]:
        return [self._shapes[value].sharding for value in values]

    def _compile_first(self, part: UpdatePart) -> BoundProgram:
        """The part's first round, which carries its share of the gradient's norm."""
        accumulators = [value for value in self._accumulators if self._part[value] == part]
        dtypes = [self._shapes[value].dtype for value in self._params if self._part[value] == part]
        norm = functools.partial(partial_norm, dtypes)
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

    def _require_same_plan(self, exchange: Exchange) -> None:
        if not (self._init.rounds or self._update.rounds):
            return
        if len({vectors[0].tobytes() for vectors in exchange([self._fingerprint])}) > 1:
            raise ValueError(
                "optimizer traces differently on different stages, so they cannot exchange its "
                "scalars; does it iterate over a set, or differ in version between hosts?"
            )


def _first_that_works(
    divider: Divider, owners: Sequence[int], count: int
) -> tuple[Division, list[int], tuple[ExchangePlan, ExchangePlan]] | None:
    """A division, the holder of each share, and their plans. None if leaves must stay together."""
    for way in (divider.evenly, divider.by_whole_leaves):
        with contextlib.suppress(ValueError):
            division = way()
            pairs = zip(owners, division.shares, strict=True)
            holders = [stage * count + share.replica for stage, own in pairs for share in own]
            return division, holders, _plans(division.traced, division.state_homes, holders)
    return None


def _plans(
    traced: TracedOptimizer, state_homes: list[int | None], owners: Sequence[int]
) -> tuple[ExchangePlan, ExchangePlan]:
    """The plans for init and for an update."""
    stages = [UpdatePart(owner) for owner in owners]
    init = ExchangePlan(
        traced.init, ownership.init_input_homes(traced), state_homes, stages, traced.names
    )
    inputs = ownership.update_input_homes(traced, state_homes)
    outputs = [*range(len(owners)), *state_homes]
    try:
        parts = divide(traced.params, owners)
        return init, ExchangePlan(traced.update, inputs, outputs, parts, traced.names)
    except ValueError:
        pass  # it may join tensors only within stages
    return init, ExchangePlan(traced.update, inputs, outputs, stages, traced.names)
