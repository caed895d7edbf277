"""Pipeline schedules as pure data: who runs what, in which order. No I/O and no JAX."""

from pipeactor.plan.schedules.actions import Action, Kind, Schedule
from pipeactor.plan.schedules.catalog import NAMES, build, piece_stages
from pipeactor.plan.simulate import Costs, Simulation, TimedAction, simulate
from pipeactor.plan.validate import validate

__all__ = [
    "NAMES",
    "Action",
    "Costs",
    "Kind",
    "Schedule",
    "Simulation",
    "TimedAction",
    "build",
    "piece_stages",
    "simulate",
    "validate",
]
