"""The record of how a model was cut. It holds for every later input."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipeactor.core.signature import Signature
from pipeactor.frontend.cut.flow import DataRule
from pipeactor.frontend.cut.scans import Bounds
from pipeactor.frontend.layout import ParamLayout, Part
from pipeactor.frontend.traced.tracing import Function, Role, Source

Edge = tuple[int, int]
PartsByChunk = tuple[tuple[Part, ...], ...]


class Hints(NamedTuple):
    """How the example was cut, so that a trace for another input can be cut alike.

    Attributes:
        fractions: The fraction of the work before each cut.
        splits: Where loops were split, by their number.
        readers: For a part that several chunks hold, the chunk of each of its readers in turn.
        unused: The leaves of the state that it neither read nor changed. The first chunk has them.
    """

    data: DataRule
    train: bool
    fractions: tuple[float, ...]
    splits: Mapping[int, Bounds]
    readers: Mapping[Source, tuple[int, ...]]
    unused: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Cut:
    """A model's chunks: the leaves that each holds, and the edges between them.

    Attributes:
        function: Its layouts say which chunks hold each part.
        edges: Who sends to whom, in order. The caller feeds chunk 0, and each chunk the next.
        routes: For the path of each array of the example, the chunks that read it.
    """

    function: Function
    hints: Hints
    example: Signature
    edges: tuple[Edge, ...] = ()
    routes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def chunks(self) -> int:
        return len(self.hints.fractions) + 1

    @property
    def params(self) -> ParamLayout:
        return self.function.layouts[Role.PARAM]

    @property
    def closed(self) -> ParamLayout:
        """The arrays that the function closes over."""
        return self.function.layouts[Role.CLOSED]

    @property
    def state(self) -> ParamLayout | None:
        return self.function.layouts.get(Role.STATE)

    @property
    def wants_train(self) -> bool:
        """Whether the chunks' graphs depend on the mode. State does not move in a training step."""
        return self.function.wants_train or (self.hints.train and bool(self.hints.unused))

    def with_state_at(self, parts: PartsByChunk | None) -> Cut:
        """This cut for a sequence whose state has moved, so that the chunks hold these parts."""
        if parts is None or self.state is None:
            return self
        layouts = {**self.function.layouts, Role.STATE: replace(self.state, parts=parts)}
        return replace(self, function=replace(self.function, layouts=layouts))

    def holders(self, source: Source) -> list[int]:
        return self.function.layouts[source.role].holders(source.part)

    def held(self, chunk: int, *roles: Role) -> list[Source]:
        """What a chunk holds in these roles, in the order in which it keeps them."""
        layouts = self.function.layouts
        return [Source(k, part) for k in roles if k in layouts for part in layouts[k].parts[chunk]]
