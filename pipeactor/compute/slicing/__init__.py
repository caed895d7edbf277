"""Computing a graph's values in slices along one axis, so that none has to exist whole."""

from pipeactor.compute.slicing.bodies import scan_counts
from pipeactor.compute.slicing.dimensions import Dimension, run_on
from pipeactor.compute.slicing.evaluation import evaluator
from pipeactor.compute.slicing.graph import SlicedGraph
from pipeactor.compute.slicing.planner import Gather, plan
from pipeactor.compute.slicing.propagation import propagate, shared_dimension
from pipeactor.compute.slicing.regions import AxisRange, Region, Slicing

__all__ = [
    "AxisRange",
    "Dimension",
    "Gather",
    "Region",
    "SlicedGraph",
    "Slicing",
    "evaluator",
    "plan",
    "propagate",
    "run_on",
    "scan_counts",
    "shared_dimension",
]
