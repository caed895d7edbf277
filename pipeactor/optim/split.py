"""`SplitOptimizer`, the part of an Optax optimizer that one stage runs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding

from pipeactor.compute.placement import Placement
from pipeactor.compute.replica_slices import ReplicaSlice
from pipeactor.ir.regions import Slicing
from pipeactor.optim import arguments
from pipeactor.optim.arguments import LOSS, Kinds, Scalar
from pipeactor.optim.assignment import assign
from pipeactor.optim.programs import Exchange
from pipeactor.optim.sharding import Replicas
from pipeactor.optim.tracing import TracedOptimizer
from pipeactor.optim.update import PendingUpdate, RankUpdate


class NonFinite(NamedTuple):
    """The first leaf whose gradient is not finite, and whether the optimizer deals with that."""

    stage: int
    leaf: str
    is_handled: bool


class SplitOptimizer:
    """The part of stage `stage` in `optimizer`, which sees all of `model`.

    `owners` has the stage of each leaf of `model`, and `shardings` the layout of each of this
    stage's leaves. A leaf whose index is in `slicings` counts as one leaf for each slice, here and
    in every method. Only traces. Raises `ValueError` if the optimizer cannot be split.

    With `replicas`, this one keeps only some of the stage's `replica_slices`. They then take the
    place of the leaves in every method, and an `Exchange` is among all replicas of all stages.

    Attributes:
        state: The arrays of `state_owners`, or this replica's `state_parts` in their place.
        state_owners: By its path in the whole state, the parameter of each leaf here, or None if
            it is replicated.
        state_slices: Which leaf of the whole state each of them is, or is a slice of.
        state_parts: For each of them that the replicas divide, the keys of its parts in `state`.
        whole_state: The type of every stage's leaves, whole, by path.
        state_layout: Its `load` makes the optimizer's own tree of those.
        initial_state: `whole_state` as `init` makes it, before an update changes any type.
        decides_on_non_finite: Whether it has to get every gradient, whatever it makes of it.
        replica_slices: Of each leaf of this stage, if the replicas divide the optimizer.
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
        self._traced = traced = TracedOptimizer(optimizer, model)
        self._assign = functools.partial(
            assign, model=model, owners=owners, slicings=slicings, replicas=replicas
        )
        assignment = self._assign(traced)
        self._holdings = holdings = assignment.holdings
        self.state: dict[str, jax.Array] = {}
        self.state_owners = {
            name: home
            for name, (_, home) in holdings.staged.items()
            if home is None or owners[home] == stage
        }
        self.state_slices = {name: holdings.staged[name][0] for name in self.state_owners}
        self.state_parts = holdings.state_parts
        self.whole_state, self.state_layout = traced.layout.slots, traced.layout
        self.initial_state = traced.initial_layout.slots
        self.decides_on_non_finite = traced.decides_on_non_finite
        self.replica_slices: list[list[ReplicaSlice]] | None = None
        self._leaf_names, self._stages = assignment.traced.names, list(owners)
        self._sources = list(range(len(shardings)))
        """For each parameter of the methods, which of this stage's leaves it is, or is part of."""
        holder = stage
        if replicas is not None and holdings.replica_slices is not None:
            by_stage = zip(holdings.replica_slices, owners, strict=True)
            self.replica_slices = [own for own, owner in by_stage if owner == stage]
            pairs = enumerate(self.replica_slices)
            self._sources = [i for i, own in pairs for each in own if each.replica == replicas.rank]
            shardings = [shardings[i] for i in self._sources]
            self._stages = [each // replicas.size for each in holdings.holders]
            holder = stage * replicas.size + replicas.rank
        self._bind = functools.partial(
            RankUpdate, holder=holder, placement=placement, shardings=shardings
        )
        self._usual = self._bind(assignment)
        self._updates = {traced.kinds: self._usual}

    def init(self, params: Sequence[jax.Array], exchange: Exchange) -> None:
        """Create `state`, already sharded, from this stage's leaves."""
        self._usual.require_same_plan(exchange)
        self.state = self._usual.init(params, exchange)

    def follow(
        self,
        params: Callable[[], Sequence[jax.Array]],
        changed: Collection[int],
        kept: Collection[str],
        exchange: Exchange,
    ) -> None:
        """Take anew what `init` takes from the values of the `changed` leaves, as a master copy.

        `changed` counts this stage's whole leaves. The arrays of `state` in `kept` stay.
        """
        flags = [source in changed for source in self._sources]
        self.state.update(self._usual.init_from_changed(params, flags, kept, exchange))

    def drop_state(self, exchange: Exchange) -> None:
        """In place of `init`: keep only the shapes of `state`, which a restore will fill."""
        self.state = self._usual.state_shapes()
        self._usual.require_same_plan(exchange)

    def compile(self) -> None:
        """Compile what `prepare` and `apply` run, unless they are given further scalars."""
        self._usual.compile()

    def programs_for(
        self, given: Mapping[str, Scalar], compiling: Callable[[], Any] = contextlib.nullcontext
    ) -> RankUpdate:
        """Compiled once for each set of names and types. Raises ValueError if they do not suit."""
        arguments.require_fit(given)
        needed = dict(self._traced.kinds)
        if missing := sorted(needed.keys() - given.keys() - {LOSS}):
            example = ", ".join(f"{name!r}: ..." for name in missing)
            raise ValueError(
                f"the optimizer's update needs {' and '.join(missing)}; "
                f"pass optimizer_args={{{example}}} to step"
            )
        kinds = arguments.kinds_of({LOSS: 0.0, **given} if LOSS in needed else given)
        if kinds not in self._updates:
            with compiling():
                self._updates[kinds] = self._compile_for(kinds)
        return self._updates[kinds]

    def _compile_for(self, kinds: Kinds) -> RankUpdate:
        assignment = self._assign(self._traced.taking(kinds))
        if assignment.holdings != self._holdings:
            raise ValueError(
                f"with the optimizer_args {arguments.describe(kinds)}, the optimizer computes its "
                "state from other parameters than without them, so that the state would have to "
                "move between ranks; make them required arguments of its update"
            )
        programs = self._bind(assignment)
        programs.compile()
        return programs

    def prepare(
        self,
        params: Sequence[jax.Array],
        accumulators: Sequence[jax.Array],
        divisor: float,
        exchange: Exchange,
        loss: float = math.nan,
        given: Mapping[str, Scalar] | None = None,
    ) -> PendingUpdate:
        """Do every exchange for the gradient `sums / divisor`. Changes and donates nothing."""
        programs, scalars = self.programs_for(given or {}), {LOSS: loss, **(given or {})}
        # Ranks may differ in whether they have met these scalars before, so they compare each time.
        compare = programs is not self._usual
        return programs.prepare(
            params, self.state, accumulators, divisor, scalars, exchange, compare_plans=compare
        )

    def examine(self, pending: PendingUpdate, exchange: Exchange) -> NonFinite:
        """For an update that is not `finite`. It is handled if weights and state stay finite."""
        culprits, harmless = pending.programs.examine(pending.arrays, exchange)
        stage, index = min((self._stages[index], index) for index in culprits)
        return NonFinite(stage, self._leaf_names[index], harmless)

    def apply(self, pending: PendingUpdate) -> tuple[list[jax.Array], list[jax.Array]]:
        """New parameters and zeroed accumulators, in the old ones' memory. Updates `state`.

        With `replica_slices` it gives no accumulators.
        """
        params, self.state, zeroed = pending.programs.apply(pending.arrays)
        return params, zeroed
