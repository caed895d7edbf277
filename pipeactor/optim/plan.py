"""Decides which scalars cross between stages, and in which round. Every stage decides alike."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from pipeactor.ir.graph import Graph, Op
from pipeactor.optim.ownership import anchors, may_travel, spread_homes
from pipeactor.optim.parts import UpdatePart

EVERYONE = UpdatePart(-1)
"""Stands for all stages, those without parameters included."""


class ExchangePlan:
    """Which scalars the stages exchange during an update, and in how many rounds.

    An operation on a parameter's tensors runs in its part; any other, wherever it is needed.

    So only reductions of tensors, and scalar inputs, are ever sent. Arithmetic on them, such as
    the sum over all leaves, is repeated by each part, and costs no further round.
    """

    def __init__(
        self,
        graph: Graph,
        input_homes: Mapping[int, int],
        output_homes: Sequence[int | None],
        parts: Sequence[UpdatePart],
        names: Sequence[str],
    ) -> None:
        """Homes are indices of parameters, whose parts and names are `parts` and `names`."""
        self.graph, self.parts, self._names = graph, parts, names
        self._ops = graph.ops_for(graph.outputs, effects=True)
        self._homes = spread_homes(graph, input_homes)
        self._refuse_unsplittable(output_homes)
        self.rounds: list[dict[UpdatePart, list[int]]] = []
        """For each round, the values that each part sends."""
        ready = self._earliest_rounds()
        for value in self._needed_elsewhere(output_homes):
            self.rounds += [{} for _ in range(len(self.rounds), ready[value])]
            self.rounds[ready[value] - 1].setdefault(self._part_of(value), []).append(value)

    def runner(self, op: Op) -> UpdatePart:
        """The one part that runs `op`, if it has a home or a side effect."""
        found = anchors(self.graph, op, self._homes)
        return self.parts[found[0]] if found else UpdatePart(0)

    def fingerprint(self) -> int:
        """Equal on two stages if they mean the same by the values that they exchange."""
        wiring = [(op.eqn.primitive.name, op.ins) for op in self._ops]
        return zlib.crc32(repr((wiring, self.rounds)).encode())

    def _part_of(self, value: int) -> UpdatePart:
        return self.parts[self._homes[value]]

    def _refuse_unsplittable(self, output_homes: Sequence[int | None]) -> None:
        used = {value for op in self._ops for value in op.ins}.union(self.graph.outputs)
        for op in self._ops:
            name = op.eqn.primitive.name
            self._require_one_part(anchors(self.graph, op, self._homes), f"its `{name}`")
            if op.eqn.effects and not used.isdisjoint(op.outs):
                raise ValueError(
                    f"optimizer cannot be split by stage: it uses the result of `{name}`, "
                    "which has a side effect and so cannot be repeated on each stage"
                )
        for value, home in zip(self.graph.outputs, output_homes, strict=True):
            if home is not None and value in self._homes and not may_travel(self.graph, value):
                self._require_one_part([home, self._homes[value]], "a result")

    def _require_one_part(self, params: Sequence[int], what: str) -> None:
        for other in params[1:]:
            if self.parts[other] != self.parts[params[0]]:
                one, two = (
                    f"{self._names[p]} (stage {self.parts[p].stage})" for p in (params[0], other)
                )
                raise ValueError(
                    f"optimizer cannot be split by stage: {what} needs whole tensors of both "
                    f"{one} and {two}, as optax.flatten does; only scalars may cross stages"
                )

    def _needed_elsewhere(self, output_homes: Sequence[int | None]) -> list[int]:
        wanted_by: dict[int, set[UpdatePart]] = defaultdict(set)
        for value, home in zip(self.graph.outputs, output_homes, strict=True):
            wanted_by[value].add(EVERYONE if home is None else self.parts[home])
        for op in reversed(self._ops):
            if op.eqn.effects or op.outs[0] in self._homes:
                runners = {self.runner(op)}
            else:
                runners = set().union(*(wanted_by[value] for value in op.outs))
            for value in op.ins:
                wanted_by[value] |= runners
        return [value for value in self._homes if wanted_by[value] - {self._part_of(value)}]

    def _earliest_rounds(self) -> dict[int, int]:
        """After how many rounds every part can know each value."""
        ready: dict[int, int] = defaultdict(int)
        ahead: dict[int, UpdatePart] = {}  # the one part, if any, that knows it a round earlier
        for value in self.graph.inputs:
            if value in self._homes:
                ready[value], ahead[value] = 1, self._part_of(value)
        for op in self._ops:
            if op.outs and op.outs[0] in self._homes:
                part = self.runner(op)
                rounds = 1 + max(ready[v] - (ahead.get(v) == part) for v in op.ins)
            else:
                rounds = max((ready[v] for v in op.ins), default=0)
                last = {ahead.get(v, EVERYONE) for v in op.ins if ready[v] == rounds}
                part = last.pop() if len(last) == 1 else EVERYONE
            for value in op.outs:
                ready[value], ahead[value] = rounds, part
        return ready
