"""The graph of one chunk of a `Model` for one kind of input, which is what its stage is sent."""

from __future__ import annotations

from typing import Any, NamedTuple

from pipeactor.core.signature import Signature
from pipeactor.frontend.cut.assignment import ChunkAssignment
from pipeactor.frontend.cut.cut import Cut, PartsByChunk
from pipeactor.frontend.cut.split_trace import SplitTrace
from pipeactor.frontend.traced.tracing import Role, Source
from pipeactor.ir.builder import GraphBuilder
from pipeactor.ir.graph import Graph
from pipeactor.ir.regions import AxisRange


class ChunkGraph(NamedTuple):
    """A chunk's operations, with only the constants that they read.

    The graph takes the chunk's weights, its state, the key if the model has one, and the arrays of
    each edge in. It gives the new state, and then the arrays of each edge out or of the result.

    Attributes:
        sent: The number of arrays on each edge out.
        result: For the last chunk, the tree that the model returns.
        state_types: The types of the new state's whole leaves, on all chunks.
        kept: The number of arrays in this chunk's new state.
        moved: The parts of the new state on each chunk, if they are not where the cut has them.
    """

    graph: Graph
    sent: list[int]
    result: Signature | None
    state_types: list[Any]
    kept: int
    moved: PartsByChunk | None


def chunk_graph(cut: Cut, assignment: ChunkAssignment, index: int) -> ChunkGraph:
    program, ops = assignment.program, assignment.nodes[index]
    values = {source: value for value, source in program.sources.items()}
    whole, state = program.graph, []
    builder = GraphBuilder()
    builder.avals = [*whole.avals]
    for source in assignment.cut.held(index, Role.STATE):
        state.append(values[source] if source in values else _divided(builder, program, source))
    ops, parts = [*builder.ops, *ops], assignment.state_parts
    inputs = [values[source] for source in cut.held(index, Role.PARAM, Role.CLOSED)] + state
    inputs += [value for source, value in values.items() if source.role is Role.KEY]
    inputs += [value for edge in cut.edges if edge[1] == index for value in assignment.sent[edge]]
    sent = [assignment.sent[edge] for edge in cut.edges if edge[0] == index]
    outputs = [program.writes[values[Source(Role.STATE, part)]] for part in parts[index]]
    outputs += [value for each in sent or [program.results] for value in each]

    read = {*outputs, *(value for op in ops for value in op.ins)}
    constants = {value: each for value, each in whole.constants.items() if value in read}
    graph = Graph(builder.avals, constants, ops, inputs, outputs, whole.inlined)
    result = None if sent else program.trace.result
    moved = parts if cut.state is not None and parts != cut.state.parts else None
    types = program.trace.new_state_types
    return ChunkGraph(graph, list(map(len, sent)), result, types, len(parts[index]), moved)


def _divided(builder: GraphBuilder, program: SplitTrace, leaf: Source) -> int:
    """An input for a whole leaf that is about to move, and operations that make its slices."""
    (aval,) = (program.trace.graph.avals[v] for v, s in program.trace.sources.items() if s == leaf)
    whole = builder.new_value(aval)
    for value, (role, (number, axis, start, stop)) in program.sources.items():
        if (role, number) == (leaf.role, leaf.part.leaf) and axis is not None:
            builder.add_function(AxisRange(axis, start, stop).take_each, [whole])
            builder.ops[-1] = builder.ops[-1]._replace(outs=(value,))
    return whole
