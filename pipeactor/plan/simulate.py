"""How long a plan takes, given what its passes cost."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipeactor.core.costs import as_cost
from pipeactor.plan.instructions import Plan, Recv, Run
from pipeactor.plan.lower import lower
from pipeactor.plan.schedules.actions import Action, Kind, Schedule
from pipeactor.plan.validate import run_order

ChunkCosts = Mapping[tuple[Kind, int], float]

# A forward's residuals live until the weight gradient has used them.
_ACTIVATION_CHANGE = {Kind.FORWARD: 1, Kind.INPUT_GRAD: 0, Kind.BACKWARD: -1, Kind.WEIGHT_GRAD: -1}


class Costs(NamedTuple):
    """The time of one microbatch in one whole stage. The stage's chunks share it equally."""

    forward: float = 1.0
    input_grad: float = 1.0
    weight_grad: float = 1.0


class TimedAction(NamedTuple):
    """An action with its simulated start and end."""

    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    """One simulated step. Both tuples are by stage."""

    spans: tuple[tuple[TimedAction, ...], ...]
    peak_activations: tuple[float, ...]
    """In microbatches of the whole stage: one chunk of two counts as a half."""

    @property
    def makespan(self) -> float:
        """The time at which the last action ends."""
        return max(row[-1].end for row in self.spans if row)

    @property
    def bubble(self) -> float:
        """The largest idle time of a stage between its first and its last action."""
        return max(sum(b.start - a.end for a, b in pairwise(row)) for row in self.spans)

    @property
    def idle_fraction(self) -> float:
        """The share of the makespan that the average stage spends idle."""
        busy = sum(span.end - span.start for row in self.spans for span in row)
        return max(1 - busy / (len(self.spans) * self.makespan), 0.0) if busy else 0.0


def simulate(
    schedule: Schedule | Plan, costs: Costs | ChunkCosts | None = None, *, transfer: float = 0.0
) -> Simulation:
    """Start every action as soon as its stage is free and its input has arrived.

    `costs` is a `Costs` (by default all 1), or a mapping from (kind, chunk) to the time of one
    action. There, an absent backward costs its two halves, and anything else absent costs nothing,
    as on a frozen chunk. `transfer` is the delay of an input that comes from another stage.
    """
    plan = lower(schedule) if isinstance(schedule, Schedule) else schedule
    chunk_stages = plan.partition.chunk_stages
    durations = _durations(chunk_stages, Costs() if costs is None else costs)
    transfer = as_cost("transfer", transfer)
    rows: list[list[TimedAction]] = [[] for _ in plan.instructions]
    clocks = [0.0] * len(rows)
    arrivals: dict[Hashable, float] = {}
    for stage, each in run_order(plan):
        if isinstance(each, Run):
            for index in each.microbatches:
                start = clocks[stage]
                clocks[stage] += durations[each.kind, each.chunk]
                action = Action(each.kind, each.chunk, index)
                rows[stage].append(TimedAction(action, start, clocks[stage]))
        elif isinstance(each, Recv):
            clocks[stage] = max(clocks[stage], arrivals[each.edge, each.microbatches])
        else:
            arrivals[each.edge, each.microbatches] = clocks[stage] + transfer
    peaks = (_peak(row) / max(chunk_stages.count(stage), 1) for stage, row in enumerate(rows))
    return Simulation(tuple(map(tuple, rows)), tuple(peaks))


def _durations(chunk_stages: tuple[int, ...], costs: Costs | ChunkCosts) -> ChunkCosts:
    if isinstance(costs, Costs):
        kinds = (Kind.FORWARD, Kind.INPUT_GRAD, Kind.WEIGHT_GRAD)
        totals = [as_cost(f"costs.{name}", cost) for name, cost in costs._asdict().items()]
        costs = {
            (kind, chunk): total / chunk_stages.count(stage)
            for kind, total in zip(kinds, totals, strict=True)
            for chunk, stage in enumerate(chunk_stages)
        }
    elif not isinstance(costs, Mapping):
        raise TypeError(f"costs must be a Costs or a mapping from (kind, piece), not {costs!r}")
    durations = {(kind, chunk): 0.0 for kind in Kind for chunk in range(len(chunk_stages))}
    for key, cost in costs.items():
        if key not in durations:
            raise ValueError(f"costs has the key {key!r}, not a (Kind, piece) of this schedule")
        durations[key] = as_cost(f"costs[{key!r}]", cost)
    for chunk in range(len(chunk_stages)):
        if (Kind.BACKWARD, chunk) not in costs:
            halves = durations[Kind.INPUT_GRAD, chunk] + durations[Kind.WEIGHT_GRAD, chunk]
            durations[Kind.BACKWARD, chunk] = halves
    return durations


def _peak(row: list[TimedAction]) -> float:
    return max(accumulate(_ACTIVATION_CHANGE[timed.action.kind] for timed in row), default=0)
