"""Divides a chunk's graph into what runs before the microbatches, for each, and after them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from pipeactor.ir import cost
from pipeactor.ir.graph import Op
from pipeactor.ir.primitives import name_of
from pipeactor.ir.rows import rules
from pipeactor.ir.rows.analysis import RowAnalysis
from pipeactor.ir.rows.facts import TERM, WHOLE, Mixing, Origin, RowStep, View, Views
from pipeactor.ir.rows.microbatch import MicrobatchProgram


class Needs(NamedTuple):
    """Which arrays on an edge a chunk reads in each phase, by their positions.

    `differentiated` has the arrays that the loss is made from, and `pulled` those of them that its
    gradient reaches.
    """

    early: tuple[int, ...] = ()
    each: tuple[tuple[int, View], ...] = ()
    late: tuple[int, ...] = ()
    differentiated: frozenset[int] = frozenset()
    pulled: frozenset[int] = frozenset()


class Phase(NamedTuple):
    """The early or the late phase of a chunk.

    `function(*resident, *reads)` gives the values `writes`, both by edge, and then `local`.
    """

    reads: list[list[int]]
    given: list[int]
    """What it reads besides, from the chunk's earlier phases."""
    writes: list[list[int]]
    local: list[int]
    function: Callable[..., list[Any]]
    computes: bool


class Collected(NamedTuple):
    """A value that the late phase gets from the microbatches. `reduction` joins their `view`s.

    Without a reduction, rows are concatenated, terms are added, and of the rest the first counts.
    """

    value: int
    view: View
    reduction: str | None = None


class Phases:
    """A chunk's early phase, its program for a microbatch, and its late phase.

    The early phase computes what depends on data alone and is read whole, such as a count of
    tokens. The late phase computes what mixes the rows of activations, and the step's results.

    Args:
        resident: The inputs that the stage holds: parameters, states and the key.
        inputs, outputs: The values on each edge.
        needs: What the readers of `outputs` need of them.
        loss: The loss, if this chunk has it.
        finals: The metrics and the new states.

    Attributes:
        needs: What it needs of `inputs`.
        late: Its `given` are the collected values, and then those of the early phase. Its `local`
            are the loss, the `finals` and the graph's terms.
        pulled: The values that the gradient reaches. The others must get none, not even zeros,
            since a custom rule may make something of those.
        between: Where the rows have mixed, if that is before more layers.
        reads_key_late: Whether a draw is read for all the rows: by the late phase, or by a
            microbatch that also takes its own rows of it, as for the count of a random mask.
    """

    def __init__(
        self,
        analysis: RowAnalysis,
        resident: Sequence[int],
        inputs: Sequence[Sequence[int]],
        outputs: Sequence[Sequence[int]],
        needs: Sequence[Needs],
        loss: int | None,
        finals: Sequence[int],
    ) -> None:
        self.analysis, self.resident, self.loss = analysis, resident, loss
        edges = list(zip(outputs, needs, strict=True))
        losses = [*([] if loss is None else [loss]), *analysis.terms]
        losses += [values[i] for values, own in edges for i in own.differentiated]
        ops = analysis.graph.ops_for(
            losses, effects=True
        )  # a value may reach the loss through a ref
        self.differentiated = {*losses, *(value for op in ops for value in op.ins)}
        ends = [values[i] for values, own in edges for i in own.pulled]
        self.pulled = _pulled(analysis, ends if loss is None else [loss, *ends])

        late_writes = [[values[i] for i in own.late] for values, own in edges]
        local = [*([] if loss is None else [loss]), *finals, *analysis.terms]
        self.collected: list[Collected] = []
        self._own_steps: dict[int, RowStep] = {}
        if loss is not None and not analysis.facts[loss].is_late:
            self.collected.append(Collected(loss, TERM))
        late_ops, late_reads = self._plan_late([*local, *(v for own in late_writes for v in own)])
        self.between = next(
            (
                analysis.between[id(op)]
                for op in late_ops
                if id(op) in analysis.between and not self.differentiated.isdisjoint(op.outs)
            ),
            None,
        )

        self.sent = [[(values[i], view) for i, view in own.each] for values, own in edges]
        wanted = [*(each for own in self.sent for each in own), *(c[:2] for c in self.collected)]
        self.program = MicrobatchProgram(analysis, wanted, resident, True, self._own_steps)
        keys = [value for value in analysis.inputs if analysis.facts[value].kind is Origin.RANDOM]
        self.reads_key_late = any(
            analysis.facts[value].kind is Origin.RANDOM for value in late_reads
        )
        self.reads_key_late |= not analysis.graph.dependents(keys).isdisjoint(self.program.sliced)
        views = {value: view for value, view in self.program.needs if value not in resident}
        self.hoisted = [v for v, view in views.items() if view is WHOLE and self._is_data(v)]
        self.received = [
            [(value, views[value]) for value in own if value in views and value not in self.hoisted]
            for own in inputs
        ]

        for_late = [v for v in late_reads if self._is_data(v) and v not in resident]
        early_writes = [[values[i] for i in own.early] for values, own in edges]
        kept = list(dict.fromkeys([*self.hoisted, *for_late]))
        wanted_early = [*kept, *(value for own in early_writes for value in own)]
        early_ops = analysis.graph.ops_for(wanted_early)
        read = {*wanted_early, *(value for op in early_ops for value in op.ins)}
        self.early = self._phase(inputs, read, [], early_writes, kept, early_ops)
        given = [*(each.value for each in self.collected), *for_late]
        read = set(late_reads).difference(given)
        self.late = self._phase(inputs, read, given, late_writes, local, late_ops)
        self.needs = [
            Needs(
                tuple(map(own.index, early)),
                tuple((own.index(value), view) for value, view in received),
                tuple(map(own.index, late)),
                frozenset(i for i, value in enumerate(own) if value in self.differentiated),
                frozenset(i for i, value in enumerate(own) if value in self.pulled),
            )
            for own, early, received, late in zip(
                inputs, self.early.reads, self.received, self.late.reads, strict=True
            )
        ]

    @property
    def tail(self) -> Mixing | None:
        """Where the rows mix, if the gradient must wait for all microbatches' forward passes."""
        facts = [
            self.analysis.facts[v] for v in (self.loss, *self.analysis.terms) if v in self.pulled
        ]
        return next((fact.mixing for fact in facts if fact.is_late), None)

    @property
    def slices_activations(self) -> bool:
        """Whether each microbatch applies weights to all the rows, and then takes its own."""
        analysis = self.analysis
        of_data = analysis.graph.dependents(
            value for value in analysis.inputs if value not in self.resident
        )
        return any(
            analysis.facts[v].kind is Origin.WEIGHTS and v in of_data for v in self.program.sliced
        )

    def flops(self) -> tuple[float, float]:
        """The work that the microbatches divide among them, and that which each repeats."""
        divided = repeated = 0.0
        for op, _, gives, *_ in self.program.steps:
            if op.outs and self.analysis.facts[op.outs[0]].kind >= Origin.WEIGHTS:
                if all(view is WHOLE for view in gives):
                    repeated += cost.flops(op.eqn)
                elif self.analysis.facts[op.outs[0]].kind is not Origin.SUM:
                    divided += cost.flops(op.eqn)
        return divided, repeated

    def _is_data(self, value: int) -> bool:
        return self.analysis.facts[value].kind is Origin.DATA

    def _plan_late(self, wanted: Sequence[int]) -> tuple[list[Op], list[int]]:
        """Its operations, and the values that it reads but neither computes nor collects."""
        analysis, ops = self.analysis, []
        pending = dict.fromkeys(v for v in wanted if all(v != c.value for c in self.collected))
        reads = []
        for op in reversed(analysis.ops):
            outs = [value for value in op.outs if value in pending]
            by_microbatch = id(op) in analysis.steps
            if not outs and (by_microbatch or not op.eqn.effects):
                continue
            if by_microbatch:
                self.collected += [Collected(v, analysis.facts[v].view) for v in outs]
            elif outs and self._is_data(outs[0]):
                reads += outs
            elif not self._reduces_in_parts(op):
                ops.append(op)
                pending |= dict.fromkeys(op.ins)
        for value in filter(pending.__contains__, analysis.inputs):
            if analysis.facts[value].kind in (Origin.ROWS, Origin.SUM):
                self.collected.append(Collected(value, analysis.facts[value].view))
            else:
                reads.append(value)
        self.collected = list(dict.fromkeys(self.collected))
        return ops[::-1], reads

    def _reduces_in_parts(self, op: Op) -> bool:
        """A metric that is a maximum needs each microbatch's maximum, and not all its rows."""
        name, analysis = name_of(op.eqn), self.analysis
        if name not in ("reduce_max", "reduce_min") or op.outs[0] in self.differentiated:
            return False
        if (operand := analysis.facts[op.ins[0]]).kind is not Origin.ROWS:
            return False
        self._own_steps[id(op)] = rules.step(op, Views((operand.view,), (WHOLE,)))
        self.collected.append(Collected(op.outs[0], WHOLE, name))
        return True

    def _phase(
        self,
        inputs: Sequence[Sequence[int]],
        read: Collection[int],
        given: list[int],
        writes: list[list[int]],
        local: list[int],
        ops: Sequence[Op],
    ) -> Phase:
        reads = [[value for value in own if value in read] for own in inputs]
        ins = [*self.resident, *(value for own in reads for value in own), *given]
        outs = [*(value for own in writes for value in own), *local]
        computes = bool(ops) or not {*ins[len(self.resident) :]}.issuperset(outs)
        return Phase(
            reads, given, writes, local, self.analysis.graph.program(ops, ins, outs), computes
        )


def _pulled(analysis: RowAnalysis, ends: Sequence[int]) -> set[int]:
    """`ends`, and the values to which their gradients go back."""
    reached = set(ends)
    for op in reversed(analysis.ops):
        reached.update(v for v in op.outs if not reached.isdisjoint(analysis.terms.get(v, ())))
        if op.eqn.effects or any(v in reached and analysis.passes_gradient(op, v) for v in op.outs):
            reached.update(op.ins)
    return reached
