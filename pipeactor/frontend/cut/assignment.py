"""Assigns each operation of a trace to a chunk, and finds the values that the chunks exchange."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from pipeactor.core.topology import CALLER
from pipeactor.frontend.cut import retrace
from pipeactor.frontend.cut.cut import Cut, Edge, PartsByChunk
from pipeactor.frontend.cut.flow import Flow
from pipeactor.frontend.layout import Part
from pipeactor.frontend.traced.tracing import ModelTrace, Role
from pipeactor.ir import cost
from pipeactor.ir.graph import Op


class ChunkAssignment:
    """A trace, divided among the chunks of a cut.

    `deliveries` has the chunks that the caller sends each array of the input to, by its number.
    For the example it is None: the input and all other values then go straight to their readers,
    and that decides the cut's edges.

    With `may_move`, a leaf of the state that the example has not used, and that this trace changes,
    goes from the first chunk to those that use it. Later calls of a sequence find it there.

    Attributes:
        cut: The cut that it was given, which says where the old state is.
        keepers: For the value of each part of the state, the chunk that gets its successor.
        nodes: What each chunk computes, in order.
        sent: The values that go along each edge.
    """

    def __init__(
        self,
        cut: Cut,
        trace: ModelTrace,
        deliveries: Mapping[int, Sequence[int]] | None,
        may_move: bool = False,
    ) -> None:
        self.cut, self._is_example = cut, deliveries is None
        movable = _movable(cut, trace) if may_move else set()
        self.program = program = retrace.program_of(cut, trace, movable)
        everywhere = range(cut.chunks)
        inputs = {v: s.part.leaf for v, s in program.sources.items() if s.role is Role.INPUT}
        self._at: dict[int, Sequence[int]] = {}
        for value, source in program.sources.items():
            if value in inputs:
                self._at[value] = everywhere if deliveries is None else deliveries[inputs[value]]
            elif source.role is Role.STATE and source.part.leaf in movable:
                self._at[value] = (0,)
            else:
                self._at[value] = everywhere if source.role is Role.KEY else cut.holders(source)
        self.flow = Flow(program, cut.hints.data)
        moving = [old for old in program.writes if program.sources[old].part.leaf in movable]
        self.keepers = {old: self._at[old][0] for old in program.writes if old not in moving}
        placed = retrace.chunks_of(cut, self.flow, self._at, self.keepers)
        self._makers = {value: node for node in program.graph.ops for value in node.outs}
        for node in program.graph.ops:
            if id(node) in placed:
                self._at.update(dict.fromkeys(node.outs, (placed[id(node)],)))
        if moving:
            self._choose_keepers(moving, placed)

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

    @property
    def state_parts(self) -> PartsByChunk:
        """The parts of the new state that each chunk keeps."""
        kept: list[list[Part]] = [[] for _ in self.nodes]
        for old, chunk in self.keepers.items():
            kept[chunk].append(self.program.sources[old].part)
        return tuple(tuple(sorted(parts)) for parts in kept)

    def _choose_keepers(self, moving: Sequence[int], placed: Mapping[int, int]) -> None:
        """Each part goes to its first reader, or as much later as its new value is made."""
        flow, needed = self.flow, dict[int, int]()
        origins = {old: flow.origins([new]) for old, new in self.program.writes.items()}
        for node in flow.trunk:
            for value in flow.origins(node.ins):
                needed[value] = min(needed.get(value, self.cut.chunks), placed[id(node)])
        ready = {old: self._ready(origins[old]) for old in moving}
        self.keepers |= {old: max(ready[old], needed.get(old, 0)) for old in moving}
        pending = list(self.keepers)
        while pending:  # one part may be made from another, which must not then lie behind it
            keeper = self.keepers[old := pending.pop()]
            for other in origins[old] & ready.keys():
                if self.keepers[other] > (earlier := max(keeper, ready[other])):
                    self.keepers[other] = earlier
                    pending.append(other)

    def _ready(self, origins: Iterable[int]) -> int:
        return max((self._at[value][0] for value in origins), default=0)

    def _complete(self, chunk: int, own: dict[int, Op]) -> set[int]:
        """Add to a chunk's nodes those that it repeats, and send it the rest of what it needs."""
        program = self.program
        pending = [value for node in own.values() for value in node.ins]
        pending += program.results if chunk == self.cut.chunks - 1 else []
        for old, new in program.writes.items():
            if self.keepers[old] == chunk:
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
        if (ready := self._ready(origins)) > (holder := self.keepers[old]):
            layout = self.cut.function.layouts[Role.STATE]
            raise ValueError(
                f"state{layout.leaves[self.program.sources[old].part.leaf].path} is kept in chunk "
                f"{holder} of the model, where the example used it, but with this input its new "
                f"value comes from chunk {ready}; give an example that uses the state in this way"
            )


def _movable(cut: Cut, trace: ModelTrace) -> set[int]:
    """The unused leaves of the state that are still whole on the first chunk, and change now."""
    if cut.state is None:
        return set()
    olds = [(value, part) for value, (role, part) in trace.sources.items() if role is Role.STATE]
    news = trace.graph.outputs[trace.result.array_count :]
    changed = {part for (old, part), new in zip(olds, news, strict=True) if new != old}
    return {part.leaf for part in changed.intersection(cut.state.parts[0])} & cut.hints.unused
