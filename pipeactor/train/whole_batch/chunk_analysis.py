"""Traces one chunk on the whole batch, finds its rows, and divides it into phases.

Facts go forward from chunk to chunk, as activations do. Needs come back, as gradients do.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from pipeactor.compute.programs import SignatureCache
from pipeactor.compute.segments import LayerGroup
from pipeactor.core import signature, trees
from pipeactor.core.failure import LOSS, Blame, blame
from pipeactor.core.signature import Signature
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import Objective
from pipeactor.frontend.traced.closure_conversion import unfixed_error, with_fixed_rules
from pipeactor.ir.rows.analysis import RowAnalysis
from pipeactor.ir.rows.facts import Fact, Mixing, Origin
from pipeactor.ir.rows.phases import Needs, Phases
from pipeactor.train.whole_batch import loss_split

_UNFIXED = "a custom derivative that closes over a traced or a changing value"


class AbstractTree(NamedTuple):
    """What an analysis sends in place of a tree: its signature, and a fact for each array.

    With `per_microbatch`, `own` is that of the first microbatch, and `whole` may be unknown.
    """

    whole: Signature | None
    facts: tuple[Fact, ...] = ()
    own: Signature | None = None


class Assumptions(NamedTuple):
    """What an analysis takes as given.

    Attributes:
        one_key: Whether all microbatches get the same key, and divide its draws.
        size: With `per_microbatch`, the rows of the first microbatch.
    """

    rows: int
    train: bool
    one_key: bool = False
    size: int | None = None


class Findings(NamedTuple):
    """What the caller must know of a chunk, or of all. See `Phases` for the fields."""

    tail: Mixing | None = None
    between: Mixing | None = None
    reads_key_late: bool = False
    slices_activations: bool = False
    divided_flops: float = 0
    repeated_flops: float = 0
    row_multiple: int = 1

    def plus(self, later: Findings) -> Findings:
        first = (ours or theirs for ours, theirs in zip(self[:4], later[:4], strict=True))
        flops = map(sum, zip(self[4:6], later[4:6], strict=True))
        return Findings._make([*first, *flops, math.lcm(self.row_multiple, later.row_multiple)])


class _Trace(NamedTuple):
    """From the parameters, x, the states, the key and the targets, to the trees of `results`.

    Those are y or `(loss, weight, metrics)`, and then the new states.
    """

    jaxpr: Any
    results: list[Signature]
    facts: tuple[Fact, ...] | None = None
    """With `per_microbatch`, those of the layers' outputs, which stand in the place of x."""
    obstacle: Mixing | None = None
    """A custom derivative that only the layers themselves can run, on the whole batch."""


class ChunkAnalysis:
    """A chunk that has been analyzed. `notes` are for the edges out of it.

    Attributes:
        results: The signatures of `(loss, weight, metrics)` or y, and of the new states.
        weighs: Whether the late phase gives the weight too, since that may be zero.
    """

    def __init__(
        self, analysis: RowAnalysis, trace: _Trace, counts: Sequence[int], slots: int, edges: int
    ) -> None:
        """`counts` are of the arrays of each edge in, of the resident ones and of the targets."""
        self.analysis, self.results, self._phases = analysis, trace.results, dict[Any, Phases]()
        *inputs, resident, targets = _parts(analysis.inputs[slots:], counts)
        self._resident, self._inputs = [*analysis.inputs[:slots], *resident], [*inputs, targets]
        y, *states = _parts(analysis.outputs, [each.array_count for each in trace.results])
        self._finals = [value for own in states for value in own]
        layouts = _separate(trace.results[0], edges)
        self._outputs = _parts(y, [layout.array_count for layout in layouts])
        self.notes = [
            AbstractTree(layout, tuple(_across_an_edge(analysis.facts[value]) for value in own))
            for layout, own in zip(layouts, self._outputs, strict=True)
        ]
        self._loss, self._obstacle, self.weighs = None, trace.obstacle, False
        if not edges:
            self.weighs = analysis.facts[y[1]].kind is not Origin.CONSTANT
            self._loss, self._finals = y[0], [*y[2 - self.weighs :], *self._finals]
            _require_a_weight(analysis.facts[y[1]])

    def findings(self, needs: Sequence[Needs]) -> Findings:
        phases = self.phases(needs)
        flags = phases.reads_key_late, phases.slices_activations
        return Findings(
            phases.tail,
            self._obstacle or phases.between,
            *flags,
            *phases.flops(),
            phases.analysis.row_multiple,
        )

    def phases(self, needs: Sequence[Needs]) -> Phases:
        """Given the needs of the chunks that read it. Its own have the targets last."""
        if (key := tuple(needs)) not in self._phases:
            edges = self._inputs, self._outputs, needs
            self._phases[key] = Phases(
                self.analysis, self._resident, *edges, self._loss, self._finals
            )
        return self._phases[key]


class ChunkAnalyzer:
    """Analyzes the layers of `group` and, with an `objective`, the loss."""

    def __init__(self, group: LayerGroup, objective: Objective | None) -> None:
        self._group, self._objective = group, objective
        self._traces: SignatureCache[_Trace] = SignatureCache(group.context, group.where)
        self._analyses: SignatureCache[ChunkAnalysis] = SignatureCache(group.context)

    def analyze(
        self,
        notes: Sequence[AbstractTree],
        targets: AbstractTree | None,
        states: Mapping[int, Flat],
        assumptions: Assumptions,
        edges: int,
    ) -> ChunkAnalysis:
        """With `assumptions.size`, it is only for the chunk with the loss. Others `pass_on`."""
        group, targets = (
            self._group,
            targets or AbstractTree(signature.split(trees.flatten(None))[0]),
        )
        whole, own = (self._layouts(notes, states, which) for which in ("whole", "own"))
        assert targets.whole is not None
        shapes = whole, own, targets.whole, assumptions._replace(one_key=False)
        key = shapes if assumptions.size else (whole, targets.whole, assumptions.train)
        with blame(group.where, group.layer):
            trace = self._traces.get(key, lambda: self._trace(*shapes))
        given = [note.facts for note in notes] if trace.facts is None else [trace.facts]
        infos = [group.weights.infos[slot] for slot in group.slots]
        resident = [Fact(Origin.DATA)] * sum(each.array_count for each in (own or whole or [])[1:])
        if group.wants_key and not assumptions.one_key:
            resident[-1] = Fact(Origin.RANDOM)
        facts = [
            Fact(
                Origin.DATA if i.is_constant else Origin.WEIGHTS,
                active=i.trainable and assumptions.train,
                is_weight=i.is_weight,
            )
            for i in infos
        ]
        facts += itertools.chain(*given, resident, targets.facts)
        if trace.obstacle is not None:  # its rule must not be traced
            facts = [fact._replace(active=False) for fact in facts]

        def make() -> ChunkAnalysis:
            maximized = [i for i, info in enumerate(infos) if info.takes_maximum]
            analysis = RowAnalysis(trace.jaxpr, facts, assumptions.rows, maximized)
            counts = list(map(len, [*given, resident, targets.facts]))
            return ChunkAnalysis(analysis, trace, counts, len(infos), edges)

        with blame(f"the backward pass of {group.where}", group.layer):  # it traces custom rules
            return self._analyses.get((key, tuple(facts), assumptions.rows), make)

    def pass_on(
        self, notes: Sequence[AbstractTree], states: Mapping[int, Flat], train: bool, edges: int
    ) -> list[AbstractTree]:
        """Only the signatures of y, for layers that see one microbatch at a time."""
        own = _separate(self.output(notes, states, train, "own"), edges)
        whole: Sequence[Signature | None] = [None] * edges
        if all(note.whole for note in notes):
            with contextlib.suppress(Blame):
                whole = _separate(self.output(notes, states, train), edges)
        return [AbstractTree(layout, (), each) for layout, each in zip(whole, own, strict=True)]

    def output(
        self,
        notes: Sequence[AbstractTree],
        states: Mapping[int, Flat],
        train: bool,
        which: str = "whole",
    ) -> Signature:
        """The signature of the layers' y."""
        group, layouts, found = self._group, self._layouts(notes, states, which), []
        assert layouts is not None

        def apply(*args: Any) -> None:
            found.append(signature.split_traced(group.trace(layouts, args, train)[0])[0])

        with blame(group.where, group.layer), group.context.placement.tracing():
            jax.eval_shape(apply, *group.shapes(layouts))
        return found[0]

    def _layouts(
        self, notes: Sequence[AbstractTree], states: Mapping[int, Flat], which: str
    ) -> tuple[Signature, ...] | None:
        """Of x, the states and the key."""
        given = [getattr(note, which) for note in notes]
        if None in given:
            return None
        flats = [trees.join(list(map(_abstract, given))), *map(states.get, self._group.stateful)]
        if self._group.wants_key:
            flats.append(trees.flatten(signature.abstract(jax.eval_shape(jax.random.key, 0))))
        return tuple(signature.split(flat)[0] for flat in flats if flat is not None)

    def _trace(self, whole: Any, own: Any, targets: Signature, assumptions: Assumptions) -> _Trace:
        group, train = self._group, assumptions.train
        if assumptions.size:
            return self._trace_tail(whole, own, targets, assumptions)

        def apply(args: Sequence[Any]) -> list[Any]:
            y, states, (labels,) = group.trace((*whole, targets), args, train)
            if self._objective is not None:
                y = self._objective.of_whole_batch(y, labels)
            return [y, *states] if train else [y]

        has_loss = self._objective is not None and self._objective.loss is not None
        checked = any(layer.rules_checked for layer in group.layers) and not has_loss
        return _traced(apply, group.shapes((*whole, targets)), train and not checked)

    def _trace_tail(
        self, whole: Any, own: Any, targets: Signature, assumptions: Assumptions
    ) -> _Trace:
        group, objective, count = self._group, self._objective, len(self._group.slots)
        assert objective is not None and assumptions.size is not None

        def divide(layouts: Sequence[Signature]) -> loss_split.Divided:
            found = []

            def apply(*args: Any) -> list[Any]:
                found.append(
                    loss_split.run_layers(group, objective, layouts, args, assumptions.train)
                )
                return found[0].outputs

            outputs = jax.eval_shape(apply, *group.shapes(layouts))
            return found[0]._replace(outputs=outputs)

        small = large = divide(own)
        with contextlib.suppress(Blame):
            large = small if whole is None else divide(whole)
        with blame("loss", LOSS, argument=True):
            unknown = large is small and objective.loss is None
            if unknown or len(large.outputs) != len(small.outputs):
                raise ValueError(
                    "with per_microbatch=True, the loss is the whole batch's, but this model, "
                    "which returns it, does not do the same on the whole batch as on a microbatch; "
                    "give the loss as a function of its own, or pass Microbatches"
                )
            wholes = [None] * len(small.outputs) if large is small else large.outputs
            pairs = zip(small.outputs, wholes, strict=True)
            joined = [
                loss_split.whole_of(*pair, assumptions.size, assumptions.rows) for pair in pairs
            ]

        def apply(args: Sequence[Any]) -> list[Any]:
            y = large.rest(args[:count], args[count : count + len(joined)])
            labels = trees.unflatten(targets.fill(args[len(args) - targets.array_count :]))
            return [objective.of_whole_batch(y, labels)]

        shapes = group.shapes((*own[1:], targets))
        shapes[count:count] = (group.context.placement.abstract(shape) for shape, _ in joined)
        facts = tuple(fact._replace(active=fact.active and assumptions.train) for _, fact in joined)
        trace = _traced(apply, shapes, assumptions.train and objective.loss is not None)
        if trace.obstacle is not None:
            with blame("loss", LOSS, argument=True):
                raise unfixed_error(trace.obstacle.line)
        return trace._replace(facts=facts)


def _traced(
    fn: Callable[[Sequence[Any]], list[Any]], shapes: Sequence[Any], check_rules: bool = False
) -> _Trace:
    results: list[Signature] = []

    def flat(*args: Any) -> list[Any]:
        results[:], arrays = zip(*map(signature.split_traced, fn(args)), strict=True)
        return list(itertools.chain(*arrays))

    jaxpr, unfixed = (
        with_fixed_rules(flat, shapes) if check_rules else (jax.make_jaxpr(flat)(*shapes), None)
    )
    # With an obstacle, the batch runs whole, through the layers.
    obstacle = None if unfixed is None else Mixing.at(unfixed)._replace(primitive=_UNFIXED)
    return _Trace(jaxpr, results, obstacle=obstacle)


def _require_a_weight(fact: Fact) -> None:
    if fact.kind >= Origin.WEIGHTS and not fact.grows:
        with blame("loss", LOSS, argument=True):
            raise ValueError(
                "loss returned a pair, which means (total, weight), but the second value depends "
                "on the parameters and does not grow with the rows, so it is no weight; if it is a "
                "metric, pass has_aux=True"
            )


def _across_an_edge(fact: Fact) -> Fact:
    """The next chunk cannot make a constant by itself, so it asks for it as it does for data."""
    return fact._replace(kind=max(fact.kind, Origin.DATA))


def _abstract(layout: Signature) -> Flat:
    return layout.fill(layout.abstract())


def _separate(layout: Signature, edges: int) -> list[Signature]:
    return [signature.split(flat)[0] for flat in trees.separate(_abstract(layout), edges)]


def _parts(values: Sequence[int], counts: Sequence[int]) -> list[list[int]]:
    source = iter(values)
    return [list(itertools.islice(source, count)) for count in counts]
