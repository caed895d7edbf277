"""Computing a graph's values in slices along one axis, so that none has to exist whole."""

from pipeactor.ir.slicing.graph import SlicedGraph, slice_graph
from pipeactor.ir.slicing.planner import plan
from pipeactor.ir.slicing.propagation import propagate, shared_dimension

__all__ = ["SlicedGraph", "plan", "propagate", "shared_dimension", "slice_graph"]
