"""Has the stages analyze a batch's rows, and splits the batch in the way that they have found."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeactor.core import pickling, signature, trees
from pipeactor.core.lru import LruCache
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.ir.rows.facts import Axis, Fact, Origin, RowSpan
from pipeactor.ir.rows.phases import Needs
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.train.caller import batches
from pipeactor.train.caller.batches import Batch, Routed
from pipeactor.train.caller.row_slices import RowSlices
from pipeactor.train.stage.analysis import StageFindings
from pipeactor.train.whole_batch.chunk_analysis import AbstractTree, Assumptions, Findings
from pipeactor.train.whole_batch.search import Choice, search
from pipeactor.transport.codec.payload import pack_tree


class Inputs:
    """A batch as the chunks get it whole: a tree for each that the caller feeds, and the targets.

    Attributes:
        layouts, arrays: By chunk, or `CALLER` for the targets.
        numbers: Likewise, a number for each array, which is the same wherever that array goes.
        axes: By that number, the axis that may hold the rows, and its length.
        own: With `per_microbatch`, the microbatches of x.
    """

    def __init__(
        self, route: Any, whole: batches.StepArguments, train: bool, own: Batch | None = None
    ) -> None:
        x, targets, axes = whole.on_host()
        self.train, self.own, self._route, self.is_sure = train, own, route, whole.is_sure
        self.layouts, self.arrays, self.numbers = {}, {}, {}
        self.axes: list[tuple[int, int] | None] = []
        seen: dict[int, int] = {}
        for place, tree in {**route(x, train), CALLER: targets}.items():
            self.layouts[place], self.arrays[place] = signature.split(trees.flatten(tree))
            for array in self.arrays[place]:
                if seen.setdefault(id(array), len(seen)) == len(self.axes):
                    axis = axes.get(id(array))
                    self.axes.append(None if axis is None else (axis, array.shape[axis]))
            self.numbers[place] = tuple(seen[id(array)] for array in self.arrays[place])
        self.rows = None if own is None else own.bounds[-1]

    @property
    def key(self) -> Hashable:
        shapes = *self.layouts.values(), *self.numbers.values(), *self.axes
        return self.train, self.is_sure, shapes

    def notes(self, choice: Choice) -> dict[int, AbstractTree]:
        def fact(number: int) -> Fact:
            axis = self.axes[number] if number in choice.arrays else None
            return Fact(Origin.DATA, axis and Axis(axis[0]))

        own = {} if self.own is None else self._route(self.own.inputs[0], self.train)
        return {
            place: AbstractTree(
                layout,
                tuple(map(fact, self.numbers[place])),
                signature.split(trees.flatten(own[place]))[0] if place in own else None,
            )
            for place, layout in self.layouts.items()
        }

    def assumptions(self, choice: Choice) -> Assumptions:
        size = None if self.own is None else self.own.bounds[1]
        return Assumptions(choice.rows, self.train, choice.one_key, size)

    def choices(self) -> Any:
        """See `search`."""
        lengths = [axis and axis[1] for axis in self.axes]
        return search(lengths, self.is_sure, self.rows)


@dataclass(eq=False)
class RowLayout:
    """What an analysis has found. The ranks keep theirs for as long as this object lives."""

    number: int
    rows: int
    findings: Findings
    needs: dict[int, Needs]

    def split(self, inputs: Inputs, count: int) -> Routed:
        """The batch in at most `count` microbatches, each with only the rows that it reads."""
        bounds = batches.bounds(self.rows, count)
        spans = [
            RowSpan(start, stop - start, self.rows) for start, stop in itertools.pairwise(bounds)
        ]

        def slices(place: int) -> RowSlices:
            arrays, wanted = inputs.arrays[place], self.needs[place].each
            return RowSlices([(arrays[i], at) for i, at in wanted if isinstance(at, Axis)], spans)

        fed: Mapping[int, Sequence[Any]]
        if inputs.own is None:
            fed = {chunk: slices(chunk) for chunk in self.needs if chunk != CALLER}
        else:
            fed = batches.route_each(inputs._route, inputs.own.inputs, inputs.train)
        return Routed(
            fed,
            slices(CALLER),
            [span.size / self.rows for span in spans],
            {
                place: [inputs.arrays[place][i] for i in own.early]
                for place, own in self.needs.items()
            },
            m.Split(self.number, bounds, self.findings.tail is not None),
            self,
        )


class BatchAnalyses:
    """The layouts of the kinds of batch that the ranks, as they are now, have seen."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._numbers = deployment, itertools.count()
        self._live: weakref.WeakSet[RowLayout] = weakref.WeakSet()
        self._known: LruCache[Hashable, RowLayout | None] = LruCache()
        self._loads = deployment.loads

    @property
    def known(self) -> LruCache[Hashable, RowLayout | None]:
        if self._loads != self._deployment.loads:
            self._loads = self._deployment.loads
            self._known.clear()
        return self._known

    async def layout(self, inputs: Inputs, first_step: bool) -> RowLayout | None:
        """None if the batch has no rows to split."""
        if (key := inputs.key) in self.known:
            return self.known[key]
        tried: dict[Choice, RowLayout] = {}
        choices = inputs.choices()
        try:
            choice = next(choices)
            while True:
                if choice not in tried:
                    tried[choice] = await self._analyze(inputs, choice, first_step)
                choice = choices.send(tried[choice].findings)
        except StopIteration as best:
            self.known[key] = layout = best.value and tried[best.value[0]]
            return layout

    async def guess_targets(self, inputs: Inputs) -> Flat | None:
        """The shapes of some that the loss takes."""
        choice = Choice(inputs.rows or 1, frozenset())
        reports = await self._ask(inputs, choice, next(self._numbers), False, True)
        return next((each.guessed for each in reports if each.guessed is not None), None)

    async def _analyze(self, inputs: Inputs, choice: Choice, first_step: bool) -> RowLayout:
        layout = RowLayout(next(self._numbers), choice.rows, Findings(), {})
        for report in await self._ask(inputs, choice, layout.number, first_step):
            layout.findings = layout.findings.plus(report.findings)
            layout.needs |= report.needs
        self._live.add(layout)
        return layout

    async def _ask(
        self, inputs: Inputs, choice: Choice, number: int, first_step: bool, guess: bool = False
    ) -> Sequence[StageFindings]:
        """The report of each stage."""
        driver, partition = self._deployment.driver, self._deployment.partition
        notes = {place: pickling.dumps(note) for place, note in inputs.notes(choice).items()}
        keep, assumptions = [layout.number for layout in self._live], inputs.assumptions(choice)

        def payload(rank: int) -> Any:
            stage = driver.topology.coords(rank)[0]
            places = [edge.target for edge in partition.inputs_on(stage)]
            places += [CALLER] * (stage == partition.chunk_stages[-1])
            return pack_tree([0, [[notes[place]] for place in places]])

        answers = await driver.ask(
            lambda id, _: m.AnalyzeBatch(id, number, keep, assumptions, first_step, guess),
            payload=payload,
        )
        for failure, _ in answers.values():
            if failure is not None:
                raise failure.error()
        firsts = (rank for rank in sorted(answers) if driver.topology.coords(rank)[1:] == (0, 0))
        return [pickling.loads(answers[rank][1]) for rank in firsts]
