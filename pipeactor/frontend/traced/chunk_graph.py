"""The graph of one chunk of a `Model` for one kind of input, which is what its stage is sent."""

from __future__ import annotations

from typing import Any, NamedTuple

from pipeactor.core.signature import Signature
from pipeactor.frontend.cut.assignment import ChunkAssignment
from pipeactor.frontend.cut.cut import Cut
from pipeactor.frontend.traced.tracing import Role
from pipeactor.ir.graph import Graph


class ChunkGraph(NamedTuple):
    """A chunk's operations, with only the constants that they read.

    The graph takes the chunk's weights, its state, the key if the model has one, and the arrays of
    each edge in. It gives the new state, and then the arrays of each edge out or of the result.

    Attributes:
        sent: The number of arrays on each edge out.
        result: For the last chunk, the tree that the model returns.
        state_types: The types of the new state's whole leaves, on all chunks.
    """

    graph: Graph
    sent: list[int]
    result: Signature | None
    state_types: list[Any]


def chunk_graph(cut: Cut, assignment: ChunkAssignment, index: int) -> ChunkGraph:
    program, ops = assignment.program, assignment.nodes[index]
    values = {source: value for value, source in program.sources.items()}
    state = [values[source] for source in cut.held(index, Role.STATE)]
    inputs = [values[source] for source in cut.held(index, Role.PARAM, Role.CLOSED)] + state
    inputs += [value for source, value in values.items() if source.role is Role.KEY]
    inputs += [value for edge in cut.edges if edge[1] == index for value in assignment.sent[edge]]
    sent = [assignment.sent[edge] for edge in cut.edges if edge[0] == index]
    outputs = [program.writes[value] for value in state]
    outputs += [value for each in sent or [program.results] for value in each]

    whole, read = program.graph, {*outputs, *(value for op in ops for value in op.ins)}
    constants = {value: each for value, each in whole.constants.items() if value in read}
    graph = Graph(whole.avals, constants, ops, inputs, outputs, whole.inlined)
    result = None if sent else program.trace.result
    return ChunkGraph(graph, list(map(len, sent)), result, program.trace.new_state_types)
