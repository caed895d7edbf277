"""Computing a graph's values in slices along one axis, so that none has to exist whole."""

from pipeactor.ir.slicing.bodies import scan_counts
from pipeactor.ir.slicing.dimensions import Dimension, run_on
from pipeactor.ir.slicing.evaluation import evaluator
from pipeactor.ir.slicing.graph import SlicedGraph
from pipeactor.ir.slicing.planner import Gather, plan
from pipeactor.ir.slicing.propagation import propagate, shared_dimension
from pipeactor.ir.slicing.regions import AxisRange, Region, Slicing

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
