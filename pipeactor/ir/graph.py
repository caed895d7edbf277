"""A traced function as a flat list of operations, which every pass reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from pipeactor.core import trees
from pipeactor.ir.interpreter import Remat, bind, evaluate
from pipeactor.ir.primitives import name_of


class Op(NamedTuple):
    """One use of a primitive. Values are numbered, since an inlined body may occur many times.

    `remats` are the calls of `jax.checkpoint` around it, from the outermost. As marks, and not
    bodies, they let a cut pass through them.
    """

    eqn: JaxprEqn
    ins: tuple[int, ...]
    outs: tuple[int, ...]
    remats: tuple[Remat, ...] = ()

    def apply(self, operands: Sequence[Any]) -> list[Any]:
        return bind(self.eqn, *operands)


Apply = Callable[[Op, list[Any]], Sequence[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A function from the values `inputs` to the values `outputs`. It prints as a listing.

    Attributes:
        avals, constants: By value.
        inlined: The primitives whose bodies stand in their place.
    """

    avals: Sequence[Any]
    constants: Mapping[int, Any]
    ops: Sequence[Op]
    inputs: list[int]
    outputs: list[int]
    inlined: frozenset[str]

    def __repr__(self) -> str:
        def declared(values: Iterable[int]) -> str:
            return ", ".join(f"%{value}: {self.avals[value].str_short(True)}" for value in values)

        def read(values: Iterable[int]) -> str:
            return ", ".join("constant" if v in self.constants else f"%{v}" for v in values)

        lines = [f"graph({declared(self.inputs)})"]
        for op in self.ops:
            marks = "".join(f"  # checkpoint {remat.number}" for remat in op.remats)
            lines.append(f"  {declared(op.outs) or '_'} = {name_of(op.eqn)}({read(op.ins)}){marks}")
        return "\n".join([*lines, f"  return {read(self.outputs)}"])

    def __call__(self, *args: Any, apply: Apply = Op.apply) -> list[Any]:
        """Run it, eagerly or inside a trace, without the operations that nothing needs."""
        ops = self.ops_for(self.outputs, effects=True)
        return self.program(ops, self.inputs, self.outputs, apply)(*args)

    def nbytes(self, values: Iterable[int]) -> int:
        return sum(trees.nbytes(self.avals[value]) for value in values)

    def dependents(self, values: Iterable[int]) -> set[int]:
        """`values` and everything computed from them."""
        reached = set(values)
        for op in self.ops:
            if not reached.isdisjoint(op.ins):
                reached.update(op.outs)
        return reached

    def effect_results(self) -> list[int]:
        """What operations with side effects give. These must never be computed twice."""
        return [value for op in self.ops if op.eqn.effects for value in op.outs]

    def ops_for(
        self, outputs: Iterable[int], given: Iterable[int] = (), *, effects: bool = False
    ) -> list[Op]:
        """The operations that lead from `given` to `outputs`, and to side effects if asked."""
        known = set(given)
        wanted = set(outputs) - known
        needed = []
        for op in reversed(self.ops):
            if not wanted.isdisjoint(op.outs) or (effects and op.eqn.effects):
                needed.append(op)
                wanted.update(value for value in op.ins if value not in known)
        return needed[::-1]

    def function(
        self, inputs: Sequence[int], outputs: Sequence[int], *, effects: bool = False
    ) -> Callable[..., list[Any]]:
        """A traceable function from the values `inputs` to the values `outputs`."""
        return self.program(self.ops_for(outputs, inputs, effects=effects), inputs, outputs)

    def program(
        self,
        ops: Sequence[Op],
        inputs: Sequence[int],
        outputs: Sequence[int],
        apply: Apply = Op.apply,
    ) -> Callable[..., list[Any]]:
        """`function`, by exactly these operations."""

        def run(*args: Any) -> list[Any]:
            given = {**self.constants, **dict(zip(inputs, args, strict=True))}
            return evaluate(ops, apply, given, outputs)

        return run
