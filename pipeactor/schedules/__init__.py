"""Pipeline schedules as pure data: who runs what, in which order. No I/O and no JAX."""

from pipeactor.schedules.actions import Action, Kind, Schedule
from pipeactor.schedules.catalog import NAMES, build, piece_stages
from pipeactor.schedules.simulator import Costs, Simulation, TimedAction, simulate
from pipeactor.schedules.validator import validate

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
