"""How long a schedule takes, given what its actions cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipeactor.core.costs import as_cost
from pipeactor.plan.dependencies import run_order
from pipeactor.plan.schedules.actions import Action, Kind, Schedule

PieceCosts = Mapping[tuple[Kind, int], float]

# A forward's residuals live until the weight gradient has used them.
_ACTIVATION_CHANGE = {Kind.FORWARD: 1, Kind.INPUT_GRAD: 0, Kind.BACKWARD: -1, Kind.WEIGHT_GRAD: -1}


class Costs(NamedTuple):
    """The time of one microbatch in one whole stage. The stage's pieces share it equally."""

    forward: float = 1.0
    input_grad: float = 1.0
    weight_grad: float = 1.0


class TimedAction(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    """One simulated step. Both tuples are by stage."""

    spans: tuple[tuple[TimedAction, ...], ...]
    peak_activations: tuple[float, ...]
    """In microbatches of the whole stage: one piece of two counts as a half."""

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
    schedule: Schedule, costs: Costs | PieceCosts | None = None, *, transfer: float = 0.0
) -> Simulation:
    """Start every action as soon as its stage is free and its input has arrived.

    `costs` is a `Costs` (by default all 1), or a mapping from (kind, piece) to the time of one
    action. There, an absent backward costs its two halves, and anything else absent costs nothing,
    as on a frozen piece. `transfer` is the delay of an input that comes from another stage.
    """
    durations = _durations(schedule, Costs() if costs is None else costs)
    transfer = as_cost("transfer", transfer)
    rows: list[list[TimedAction]] = [[] for _ in schedule.actions]
    ends: dict[Action, float] = {}
    for stage, action, source in run_order(schedule):
        start = rows[stage][-1].end if rows[stage] else 0.0
        if source is not None:
            delay = transfer if schedule.piece_stages[source.piece] != stage else 0.0
            start = max(start, ends[source] + delay)
        ends[action] = start + durations[action.kind, action.piece]
        rows[stage].append(TimedAction(action, start, ends[action]))
    peaks = tuple(_peak_activations(schedule, stage) for stage in range(schedule.stages))
    return Simulation(tuple(map(tuple, rows)), peaks)


def _durations(schedule: Schedule, costs: Costs | PieceCosts) -> PieceCosts:
    if isinstance(costs, Costs):
        kinds = (Kind.FORWARD, Kind.INPUT_GRAD, Kind.WEIGHT_GRAD)
        totals = [as_cost(f"costs.{name}", cost) for name, cost in costs._asdict().items()]
        costs = {
            (kind, piece): total / schedule.piece_stages.count(stage)
            for kind, total in zip(kinds, totals, strict=True)
            for piece, stage in enumerate(schedule.piece_stages)
        }
    elif not isinstance(costs, Mapping):
        raise TypeError(f"costs must be a Costs or a mapping from (kind, piece), not {costs!r}")
    durations = {(kind, piece): 0.0 for kind in Kind for piece in range(schedule.pieces)}
    for key, cost in costs.items():
        if key not in durations:
            raise ValueError(f"costs has the key {key!r}, not a (Kind, piece) of this schedule")
        durations[key] = as_cost(f"costs[{key!r}]", cost)
    for piece in range(schedule.pieces):
        if (Kind.BACKWARD, piece) not in costs:
            halves = durations[Kind.INPUT_GRAD, piece] + durations[Kind.WEIGHT_GRAD, piece]
            durations[Kind.BACKWARD, piece] = halves
    return durations


def _peak_activations(schedule: Schedule, stage: int) -> float:
    held = accumulate(_ACTIVATION_CHANGE[action.kind] for action in schedule.actions[stage])
    return max(held, default=0) / max(schedule.piece_stages.count(stage), 1)
