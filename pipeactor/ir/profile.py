"""Counting what a graph costs in time and in memory. Nothing is compiled or run."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence

from jax.extend.core import JaxprEqn

from pipeactor.core import trees
from pipeactor.core.signature import is_inexact
from pipeactor.ir import builder, cost, hoisting, sharding
from pipeactor.ir.batching import can_stack
from pipeactor.ir.gradients.scan_fission import holds_up_weight_gradient
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.primitives import (
    JIT,
    Category,
    Cost,
    body_of,
    name_of,
    nested,
    scan_counts,
    traits_of,
)
from pipeactor.ir.remat import blocks
from pipeactor.ir.remat.residuals import ResidualFinder
from pipeactor.ir.remat.tail import Tail
from pipeactor.ir.sharding import Sharded
from pipeactor.plan.profile import ChunkProfile, RematBlock, joined

_SCRATCH_PER_VALUE = 2.5
"""The backward pass of an operation needs that many arrays like its largest."""
_SMALLEST_LOGITS = 256 << 10


class GraphProfile:
    """What each operation of a graph costs, and the blocks that they form.

    Args:
        weights: The inputs that are the same for every microbatch.
        active: The inputs that get a gradient.
        ops: The operations to count, in the order in which they run. By default, all that do.
        loss: The value that is differentiated, if it is not every output.
        has_tail: Whether it ends the model, and so may have a head and a loss to slice.
        forced: Whether all blocks are recomputed, as under `remat=True`.
        depth: How many loops are around it. Only the outermost are ever rewritten.

    Attributes:
        blocks: The operations of each, by its `RematBlock.number`.
        loops: By the id of a `scan` whose iterations have blocks, its body.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Collection[int],
        active: Collection[int] = (),
        *,
        ops: Sequence[Op] | None = None,
        loss: int | None = None,
        has_tail: bool = False,
        sharded: Sharded = Sharded(),  # noqa: B008
        forced: bool = False,
        depth: int = 0,
        outer: GraphProfile | None = None,
        kept_outside: Collection[int] = (),
    ) -> None:
        self.graph, self._forced, self._depth = graph, forced, depth
        self.ops = graph.ops_for(graph.outputs, effects=True) if ops is None else list(ops)
        data = [value for value in graph.inputs if value not in weights]
        self.varying = graph.dependents([*data, *graph.effect_results()])
        self.active = _pulled(graph, with_gradients(graph, active), loss)
        self._sharded, self._weights = sharded.through(graph), set(weights)
        self._residuals: ResidualFinder = outer._residuals if outer else ResidualFinder()
        self._bodies: dict[object, tuple[GraphProfile, ChunkProfile]] = {}
        self.tail = Tail.of(graph, self.varying, self.active) if has_tail else None
        if self.tail is not None and {*map(id, self.tail.own)} <= {*map(id, self.ops)}:
            self.ops = self.tail.gathered(self.ops)
        else:
            self.tail = None
        self.loops: dict[int, GraphProfile] = {}
        self.blocks: dict[tuple[int, ...], Sequence[Op]] = {}
        self._saved, self._deferred = set(kept_outside), set(kept_outside)
        self._saved_by: dict[int, list[int]] = {}
        self._costs = {id(op): self._cost(i, op) for i, op in enumerate(self.ops)}
        if self.active:
            self._find_blocks()
        if self.active and not depth:
            self._add_hoisted(list(weights))

    def of(self, ops: Iterable[Op] | None = None) -> ChunkProfile:
        """Of these operations, or of all."""
        ids, tail = dict.fromkeys(map(id, self.ops if ops is None else ops)), self.tail
        own = [] if tail is None else list(map(id, tail.own))
        if tail is None or not ids.keys() >= {*own}:
            return joined(self._costs[each] for each in ids if each in self._costs)
        is_large = self.graph.nbytes(tail.head.outs) >= _SMALLEST_LOGITS
        lengths = dict(tail.lengths) if is_large else {}
        found = joined(map(self._costs.__getitem__, own))._replace(
            sent_bytes=self._bytes(v for v in tail.graph.inputs if v in self.varying),
            lengths=(lengths.pop(0, 1), max(lengths.values(), default=1)),
        )
        rest = (self._costs[each] for each in ids if each in self._costs and each not in own)
        return joined(rest)._replace(tail=found)

    def of_blocks(self) -> tuple[RematBlock, ...]:
        return joined(self._costs.values()).blocks

    def _bytes(self, values: Iterable[int]) -> float:
        return sum(self._sharded.nbytes(self.graph, value) for value in values)

    def _varying_bytes(self, value: int) -> float:
        return self._sharded.nbytes(self.graph, value) if value in self.varying else 0

    def _cost(self, number: int, op: Op) -> ChunkProfile:
        inside = list(nested([op.eqn]))
        rows = [spec[:1] for spec in sharding.declared(op) if not self.varying.isdisjoint(op.ins)]
        found = ChunkProfile(
            operations=sum(times for _, times in inside),
            code=len(inside),
            kernels=frozenset(_kernel(eqn) for eqn, _ in inside),
            row_multiple=max(map(self._sharded.devices, rows), default=1),
            rewritten=bool(op.remats) and not self.active.isdisjoint(op.outs),
            counts_microbatches=counts_microbatches([op]),
            stackable=can_stack([op.eqn]),
        )
        if self.varying.isdisjoint(op.ins):
            return found
        if name_of(op.eqn) == "scan" and op.eqn.params["length"] and blocks.is_pure(op):
            return self._of_loop(number, op, found)
        traits, flops = traits_of(op.eqn), cost.flops(op.eqn)
        data = [value for value in op.ins if value in self.varying]
        weights = [v for v in op.ins if v not in self.varying and v not in self.graph.constants]
        moved = self._bytes(op.outs) * (traits.cost is not Cost.FREE)
        moved += sum(times * trees.nbytes(v.aval) for e, times in inside[1:-1] for v in e.outvars)
        if traits.category is Category.SELECTION:  # a lookup touches only its rows of a table
            weights = []
        elif traits.cost is not Cost.PER_UPDATE:
            moved = max(moved, self._bytes(data[:1]) * (traits.cost is not Cost.FREE))
        derived = [value for value in weights if value not in self._weights]
        found = found._replace(
            flops=flops,
            moved_bytes=moved,
            read_bytes=self._bytes(weights),
            scratch_bytes=self._bytes([*data, *op.outs]),
            weight_scratch_bytes=self.graph.nbytes(derived) * bool(self._sharded.specs),
        )
        if self.active.isdisjoint(op.outs):
            return found
        passes = cost.backward_passes(op, self.active)
        trained = [value for value in weights if value in self.active]
        is_product = traits.cost is Cost.PRODUCT and bool(trained)
        waiting = [value for value in (*data, *op.outs) if trained and value not in self._deferred]
        self._deferred.update(waiting)
        largest = max(self._bytes([value]) for value in (*data, *op.outs))
        return found._replace(
            backward_flops=passes * flops,
            backward_bytes=2 * moved,
            weight_flops=flops * is_product,
            gradient_bytes=self._bytes(trained),
            saved_bytes=self._save(op),
            deferred_bytes=self._bytes(waiting),
            scratch_bytes=_SCRATCH_PER_VALUE * largest + self._patch_bytes(op),
            weight_scratch_bytes=found.weight_scratch_bytes + self.graph.nbytes(trained),
        )

    def _patch_bytes(self, op: Op) -> float:
        """A convolution is a product with the window of its input around each position."""
        if name_of(op.eqn) != "conv_general_dilated":
            return 0
        kernel = self.graph.avals[op.ins[1]]
        features = kernel.shape[op.eqn.params["dimension_numbers"].rhs_spec[0]] or 1
        return self._bytes(op.outs) * cost.size(kernel) / features**2

    def _save(self, op: Op) -> float:
        active, varying = ([v in each for v in op.ins] for each in (self.active, self.varying))
        kept, more = self._residuals(op.eqn, active, varying)
        values = [(*op.ins, *op.outs)[position] for position in kept]
        return self._keep(op, values) + more / self._sharded.devices(self._spec(op.outs[0]))

    def _keep(self, op: Op, values: Iterable[int]) -> float:
        """A value counts for the first operation that keeps it."""
        new = [v for v in dict.fromkeys(values) if v in self.varying and v not in self._saved]
        self._saved.update(new)
        self._saved_by[id(op)] = new
        return self._bytes(new)

    def _spec(self, value: int) -> tuple[tuple[str, ...], ...]:
        return self._sharded.specs.get(value, ())

    def _of_loop(self, number: int, op: Op, found: ChunkProfile) -> ChunkProfile:
        (first, carried), length = scan_counts(op.eqn), op.eqn.params["length"]
        constants, scanned = op.ins[:first], op.ins[first + carried :]
        is_active = not self.active.isdisjoint(op.outs)
        has_layers = any(value not in self.varying for value in scanned) or not op.remats
        rewritten = is_active and has_layers and not self._depth
        body, one = self._body(op, is_active, rewritten)
        own = one.repeated(length)
        numbered = (
            each._replace(number=(number, *each.number), repeats=length) for each in one.blocks
        )
        trained = [v for v in (*constants, *scanned) if v in self.active and v not in self.varying]
        # A gradient is added up in place only if the loop reads its rows straight from a weight.
        copied = [v for v in trained if v in constants or v not in self._weights]
        made = self._bytes(op.outs[carried:])
        # An iteration copies its rows of the weights, and makes those of their gradients.
        rows = [v for v in (*scanned, *trained) if v in scanned and v not in self.varying]
        if rewritten:
            self.loops[id(op)] = body
        return own._replace(
            saved_bytes=own.saved_bytes + is_active * self._keep(op, [*constants, *scanned]),
            deferred_bytes=own.deferred_bytes * bool(trained),
            code=0,
            loop_code=one.code + one.loop_code,
            scratch_bytes=one.scratch_bytes + 2 * (self._bytes(op.outs[:carried]) + made),
            loop_bytes=one.loop_bytes + self._bytes(v for v in copied if v in scanned),
            weight_scratch_bytes=max(one.weight_scratch_bytes, self._bytes(rows) / length)
            + self._bytes({*copied} - {*scanned}),
            loops=holds_up_weight_gradient(op, trained),
            rewritten=rewritten or found.rewritten,
            stackable=found.stackable,
            blocks=tuple(numbered),
        )

    def _body(self, op: Op, is_active: bool, rewritten: bool) -> tuple[GraphProfile, ChunkProfile]:
        first, carried = scan_counts(op.eqn)
        carry = range(first, first + carried)
        varying = [i in carry or value in self.varying for i, value in enumerate(op.ins)]
        active = [is_active and (i in carry or v in self.active) for i, v in enumerate(op.ins)]
        specs = [self._spec(value)[i >= carry.stop :] for i, value in enumerate(op.ins)]
        forced = rewritten and (self._forced or blocks.is_forced(op))
        # The ranges of a split loop have one body, which is counted once.
        key = id(body_of(op.eqn)), *varying, *active, *specs, forced, rewritten
        if key not in self._bodies:
            graph = builder.from_jaxpr(body_of(op.eqn), JIT, mark_remats=True)
            inputs = graph.inputs
            body = GraphProfile(
                graph,
                [value for value, varies in zip(inputs, varying, strict=True) if not varies],
                [v for v in itertools.compress(inputs, active) if is_inexact(graph.avals[v])],
                sharded=Sharded(
                    self._sharded.mesh, {v: s for v, s in zip(inputs, specs, strict=True) if s}
                ),
                forced=forced,
                depth=1 if rewritten else 2,
                outer=self,
                kept_outside=[value for i, value in enumerate(inputs) if i not in carry],
            )
            self._bodies[key] = body, body.of() if rewritten else _as_written(body.of())
        return self._bodies[key]

    def _find_blocks(self) -> None:
        """It gives each operation its part in what its block frees."""
        tail = set() if self.tail is None else set(map(id, self.tail.own))
        impure = [op for op in self.ops if not blocks.is_pure(op)]
        # A checkpoint around a side effect stays as the user wrote it.
        fixed = {op.remats[0] for op in impure if op.remats}
        alone = {*self.loops, *(id(op) for op in impure if not op.remats)}
        last_read = {value: i for i, op in enumerate(self.ops) for value in op.ins}
        last_read.update(dict.fromkeys(self.graph.outputs, len(self.ops)))
        place = {id(op): i for i, op in enumerate(self.ops)}

        def as_written(op: Op) -> object:
            stays = op.remats and (self._depth > 1 or op.remats[0] in fixed)
            return op.remats[0] if stays else id(op) in tail

        for mark, group in itertools.groupby(self.ops, as_written):
            ops = list(group)
            if mark is True or (mark is False and self._depth > 1):
                continue
            for run in [ops] if mark else blocks.divide(ops, self._varying_bytes, alone):
                if mark or id(run[0]) not in alone:
                    forced = bool(mark) or self._forced or blocks.is_forced(run[0])
                    self._add_block(run, place[id(run[0])], last_read, forced)

    def _add_block(
        self, run: Sequence[Op], start: int, last_read: dict[int, int], forced: bool
    ) -> None:
        made = {value for op in run for value in op.outs}
        inputs = {value for op in run for value in op.ins if value in self.varying} - made
        saved = sum(self._costs[id(op)].saved_bytes for op in run)
        own = [value for op in run for value in self._saved_by.get(id(op), ())]
        staying = [v for v in own if v in inputs or last_read.get(v, 0) >= start + len(run)]
        inner = saved - self._bytes(staying)
        freed = inner - self._bytes(inputs - self._saved)
        if not saved or (freed <= 0 and not forced):
            return
        self.blocks[start,] = run
        for op in run:
            own_cost = self._costs[id(op)]
            share = freed * own_cost.saved_bytes / saved
            work = own_cost.flops, own_cost.moved_bytes, own_cost.read_bytes
            block = RematBlock((start,), share, inner, *work, forced)
            self._costs[id(op)] = own_cost._replace(
                blocks=(block,), rewritten=own_cost.rewritten or forced
            )

    def _add_hoisted(self, weights: list[int]) -> None:
        hoisted = set(hoisting.worth_hoisting(self.graph, weights, self.varying))
        for op in self.ops if hoisted else ():
            own = hoisted.intersection(op.ins)
            hoisted -= own
            self._costs[id(op)] = self._costs[id(op)]._replace(hoisted_bytes=self._bytes(own))


def counts_microbatches(ops: Iterable[Op]) -> bool:
    """Whether their number shows in what these operations draw or print."""
    inside = nested(op.eqn for op in ops)
    return any(eqn.effects or traits_of(eqn).cost is Cost.HASH for eqn, _ in inside)


def _kernel(eqn: JaxprEqn) -> Hashable:
    shapes = (getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars))
    return eqn.primitive.name, *shapes


def _as_written(found: ChunkProfile) -> ChunkProfile:
    """With its checkpoints counted in, and no blocks to choose."""
    return found._replace(
        saved_bytes=found.saved_bytes - sum(block.freed_bytes for block in found.blocks),
        backward_flops=found.backward_flops + sum(block.flops for block in found.blocks),
        scratch_bytes=found.scratch_bytes + max((b.inner_bytes for b in found.blocks), default=0),
        blocks=(),
    )


def with_gradients(graph: Graph, sources: Iterable[int]) -> set[int]:
    """`sources`, and the values through which a gradient can reach them."""
    active = set(sources)
    for op in graph.ops:
        if not active.isdisjoint(op.ins) and name_of(op.eqn) != "stop_gradient":
            avals = ((value, graph.avals[value]) for value in op.outs)
            active.update(v for v, aval in avals if not hasattr(aval, "dtype") or is_inexact(aval))
    return active


def _pulled(graph: Graph, active: set[int], loss: int | None) -> set[int]:
    """Those of `active` that the gradient of the loss, or else of any output, reaches."""
    reached = active.intersection(graph.outputs if loss is None else [loss])
    for op in reversed(graph.ops):
        if op.eqn.effects or not reached.isdisjoint(op.outs):
            reached.update(active.intersection(op.ins))
    return reached
