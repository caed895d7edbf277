"""The program of one microbatch, made from the graph of the whole batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import evaluate, typed
from pipeactor.ir.rows import draws, rules
from pipeactor.ir.rows.facts import TERM, WHOLE, Axis, Origin, RowSpan, RowStep, View, Views

if TYPE_CHECKING:
    from pipeactor.ir.rows.analysis import RowAnalysis


class MicrobatchProgram:
    """`program(span, *needs)` gives the views `wanted`, in a trace.

    Each value exists in one view. A value of which only a microbatch's rows are read is made from
    rows, as far back as its operations allow. Any other is made whole, and then sliced.

    Args:
        whole: Inputs that it is given whole, whatever it reads of them.
        hoist: Whether what it needs whole of the data is given to it, rather than computed.
        steps: By the id of an operation, besides those of the graph.

    Attributes:
        needs: The inputs of the graph that it reads, in order, and then the hoisted values.
        sliced: The values that it has whole, and takes its rows of.
        positional: Whether it reads `span.start`.
    """

    def __init__(
        self,
        analysis: RowAnalysis,
        wanted: Sequence[tuple[int, View]],
        whole: Collection[int] = (),
        hoist: bool = False,
        steps: Mapping[int, RowStep] = {},
    ) -> None:
        self._analysis, self._wanted = analysis, wanted
        self._read: dict[int, set[View]] = defaultdict(set)
        self._views: dict[int, View] = dict.fromkeys(analysis.constants, WHOLE)
        self._note(wanted)
        self.steps: list[RowStep] = []
        hoisted = []
        for op in reversed(analysis.ops):
            step = analysis.steps.get(id(op)) or steps.get(id(op))
            read = [value for value in op.outs if value in self._read]
            if step is None and read:
                step = self._by_rows(op, read)
                if step is None and hoist and analysis.facts[read[0]].kind is Origin.DATA:
                    hoisted += read
                    continue
                link = Views((WHOLE,) * len(op.ins), (WHOLE,) * len(op.outs))
                step = step or rules.step(op, link)
            if step is not None and (read or op.eqn.effects):
                self.steps.append(step)
                self._views.update(zip(op.outs, step.gives, strict=True))
                self._note(step.needs)
        self.steps.reverse()
        inputs = [value for value in analysis.inputs if value in self._read]
        self.needs = [(v, WHOLE if v in whole else self._view_for(v)) for v in inputs]
        self.needs += [(value, WHOLE) for value in hoisted]
        self._views.update(self.needs)
        self.sliced = [v for v, views in self._read.items() if views - {self._views[v], TERM}]
        converts = any(views != {self._views[value]} for value, views in self._read.items())
        self.positional = converts or any(step.positional for step in self.steps)

    def _note(self, needs: Sequence[tuple[int, View]]) -> None:
        for value, view in needs:
            self._read[value].add(view)

    def _view_for(self, value: int) -> View:
        """The one from which all its readers can be served."""
        first, *others = self._read[value]
        if (fact := self._analysis.facts[value]).kind >= Origin.ROWS:
            return fact.view
        return WHOLE if others or first is TERM else first

    def _by_rows(self, op: Op, read: Sequence[int]) -> RowStep | None:
        analysis, axis = self._analysis, self._view_for(read[0])
        if not isinstance(axis, Axis):
            return None
        place = len(op.ins) + op.outs.index(read[0])
        for link in rules.links(op.eqn, place, axis, analysis.rows):
            if all(link.outs[op.outs.index(value)] == self._view_for(value) for value in read):
                return rules.step(op, link)
        return draws.step(op, analysis.facts[read[0]].kind, axis) if op.ins else None

    def __call__(self, span: RowSpan, *given: Any, effects: bool = True) -> list[Any]:
        arrays = dict(self._analysis.constants)
        arrays.update(zip((value for value, _ in self.needs), given, strict=True))
        steps = [step for step in self.steps if effects or step.op.outs]

        def apply(step: RowStep, operands: list[Any]) -> Sequence[Any]:
            pairs = zip(step.needs, operands, strict=True)
            return step.run(span, *(self._as(span, *need, array) for need, array in pairs))

        results = evaluate(steps, apply, arrays, [value for value, _ in self._wanted])
        return [
            self._as(span, value, view, typed(array, self._analysis.avals[value]))
            for (value, view), array in zip(self._wanted, results, strict=True)
        ]

    def _as(self, span: RowSpan, value: int, view: View, array: Any) -> Any:
        if view == self._views[value]:
            return array
        assert self._views[value] is WHOLE
        return span.view_of(typed(array, self._analysis.avals[value]), view)
