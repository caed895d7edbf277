"""Assigns each operation of a trace to a chunk, and finds the values that the chunks exchange."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from pipeactor.core.topology import CALLER
from pipeactor.frontend.cut import retrace
from pipeactor.frontend.cut.cut import Cut, Edge
from pipeactor.frontend.cut.flow import Flow
from pipeactor.frontend.traced.tracing import ModelTrace, Role
from pipeactor.ir import cost
from pipeactor.ir.graph import Op


class ChunkAssignment:
    """A trace, divided among the chunks of a cut.

    `deliveries` has the chunks that the caller sends each array of the input to, by its number.
    For the example it is None: the input and all other values then go straight to their readers,
    and that decides the cut's edges.

    Attributes:
        nodes: What each chunk computes, in order.
        sent: The values that go along each edge.
    """

    def __init__(
        self, cut: Cut, trace: ModelTrace, deliveries: Mapping[int, Sequence[int]] | None
    ) -> None:
        self._cut, self._is_example = cut, deliveries is None
        self.program = program = retrace.program_of(cut, trace)
        everywhere = range(cut.chunks)
        inputs = {v: s.part.leaf for v, s in program.sources.items() if s.role is Role.INPUT}
        self._at: dict[int, Sequence[int]] = {}
        for value, source in program.sources.items():
            if value in inputs:
                self._at[value] = everywhere if deliveries is None else deliveries[inputs[value]]
            else:
                self._at[value] = everywhere if source.role is Role.KEY else cut.holders(source)
        self.flow = Flow(program, cut.hints.data)
        placed = retrace.chunks_of(cut, self.flow, self._at)
        self._makers = {value: node for node in program.graph.ops for value in node.outs}
        for node in program.graph.ops:
            if id(node) in placed:
                self._at.update(dict.fromkeys(node.outs, (placed[id(node)],)))

        chain = [(chunk - 1, chunk) for chunk in everywhere]
        self._sent: dict[Edge, set[int]] = {edge: set() for edge in (*chain, *cut.edges)}
        self.nodes: list[list[Op]] = []
        read: list[set[int]] = []
        for chunk in everywhere:
            own = {id(node): node for node in program.graph.ops if placed.get(id(node)) == chunk}
            read.append(self._complete(chunk, own))
            self.nodes.append([node for node in program.graph.ops if id(node) in own])
        if deliveries is None:
            readers = {v: tuple(c for c in everywhere if v in read[c]) for v in inputs}
            deliveries = {inputs[value]: chunks or (0,) for value, chunks in readers.items()}
        self.deliveries = {array: tuple(chunks) for array, chunks in deliveries.items()}
        for value, array in inputs.items():
            for chunk in deliveries[array]:
                self._sent.setdefault((CALLER, chunk), set()).add(value)
        self.sent = {edge: sorted(self._sent[edge]) for edge in sorted(self._sent)}

    def _complete(self, chunk: int, own: dict[int, Op]) -> set[int]:
        """Add to a chunk's nodes those that it repeats, and send it the rest of what it needs."""
        program = self.program
        pending = [value for node in own.values() for value in node.ins]
        pending += program.results if chunk == self._cut.chunks - 1 else []
        for old, new in program.writes.items():
            if self._at[old][0] == chunk:
                self._check_write(old, self.flow.origins([new]))
                pending.append(new)
        needed = set()
        while pending:
            value = pending.pop()
            if value in needed or value in program.graph.constants:
                continue
            needed.add(value)
            if value in self._at:
                self._send(value, max(c for c in self._at[value] if c <= chunk), chunk)
                continue
            node = self._makers[value]
            own[id(node)] = node
            pending += node.ins
            # A custom gradient need not be linear, so it must see the sum of its readers'.
            if cost.is_opaque(node.eqn):
                self._at.update(dict.fromkeys(node.outs, (chunk,)))
        return needed

    def _send(self, value: int, source: int, target: int) -> None:
        """Where two chunks have no edge, the chunks between them pass the value on."""
        while source < target:
            direct = self._is_example or (source, target) in self._sent
            hop = target if direct else source + 1
            self._sent.setdefault((source, hop), set()).add(value)
            source = hop

    def _check_write(self, old: int, origins: Iterable[int]) -> None:
        (holder,) = self._at[old]
        if (ready := max((self._at[value][0] for value in origins), default=0)) > holder:
            layout = self._cut.function.layouts[Role.STATE]
            raise ValueError(
                f"state{layout.leaves[self.program.sources[old].part.leaf].path} is kept in chunk "
                f"{holder} of the model, where the example used it, but with this input its new "
                f"value comes from chunk {ready}; give an example that uses the state in this way"
            )
