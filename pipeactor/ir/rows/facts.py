"""The types of the analysis: where a value has its rows, and what a microbatch holds of it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from pipeactor.core import user_code
from pipeactor.ir.graph import Op
from pipeactor.ir.interpreter import Remat
from pipeactor.ir.primitives import name_of


class Axis(NamedTuple):
    """Where the rows are: the array's axis `dim` is `(outer, rows, anything)`, merged."""

    dim: int
    outer: int = 1

    def shifted(self, by: int) -> Axis:
        return self._replace(dim=self.dim + by)

    def unmerged(self, shape: Sequence[int], rows: int) -> tuple[int, ...]:
        """The shape in which the rows have the axis `dim + 1` to themselves."""
        inner = shape[self.dim] // (self.outer * rows)
        return (*shape[: self.dim], self.outer, rows, inner, *shape[self.dim + 1 :])


class Form(enum.Enum):
    """How a microbatch has a value, other than by its rows."""

    WHOLE = enum.auto()
    TERM = enum.auto()
    """The value is the sum of what the microbatches have."""


WHOLE, TERM = Form.WHOLE, Form.TERM
View = Axis | Form


class Origin(enum.IntEnum):
    """What a value is made from. A microbatch can have any view of those before `ROWS`."""

    CONSTANT = enum.auto()
    DATA = enum.auto()
    """The batch and the state, in any way."""
    RANDOM = enum.auto()
    """Those and the microbatch's key."""
    WEIGHTS = enum.auto()
    """Parameters, and nothing that has rows."""
    ROWS = enum.auto()
    """An activation, whose rows are apart."""
    SUM = enum.auto()
    """A linear function of sums over the rows of activations."""
    POOLED = enum.auto()
    """Any other function of such sums."""
    MIXED = enum.auto()
    """Anything else, including all that is not understood."""


class Mixing(NamedTuple):
    """The operation in which rows first meet, and the user's line that calls it."""

    primitive: str
    line: str

    @staticmethod
    def at(eqn: JaxprEqn) -> Mixing:
        place, *code = (line.strip() for line in user_code.line_of([eqn]).splitlines() or ["?"])
        return Mixing(name_of(eqn), place + (f": `{code[0]}`" if code else ""))

    def __str__(self) -> str:
        return f"{self.primitive} ({self.line})"


class Fact(NamedTuple):
    """What is known about one value.

    Attributes:
        axis: For `ROWS`, where they are. For data, where they seem to be, which decides only how
            the work is divided, and never the result.
        is_guess: Whether nothing but its length speaks for that axis.
        active: Whether it has a gradient.
        is_weight: Whether it is a weight of several entries, or made from one without any rows.
        grows: Whether it is a total, which grows with the batch, rather than a mean.
    """

    kind: Origin
    axis: Axis | None = None
    is_guess: bool = False
    active: bool = False
    is_weight: bool = False
    grows: bool = False
    mixing: Mixing | None = None

    @property
    def is_late(self) -> bool:
        """Whether it exists only once all microbatches have run."""
        return self.kind >= Origin.POOLED

    @property
    def view(self) -> View:
        """The form in which a microbatch computes it."""
        if self.kind is Origin.ROWS and self.axis is not None:
            return self.axis
        return TERM if self.kind is Origin.SUM else WHOLE


class RowSpan(NamedTuple):
    """A microbatch: `size` of the batch's `rows`, from `start` on, which may be traced."""

    start: Any
    size: int
    rows: int

    def shape(self, shape: Sequence[int], view: View | None) -> tuple[int, ...]:
        """That of the microbatch's view of an array of this shape."""
        at = view.dim if isinstance(view, Axis) else None
        return tuple(n // self.rows * self.size if i == at else n for i, n in enumerate(shape))

    def view_of(self, whole: Any, view: View) -> Any:
        """Inside a trace: the microbatch's view of a value that it has whole."""
        if view is WHOLE:
            return whole
        if not isinstance(view, Axis):
            return jnp.where(self.start == 0, whole, jnp.zeros_like(whole))
        apart = jnp.reshape(whole, view.unmerged(whole.shape, self.rows))
        own = jax.lax.dynamic_slice_in_dim(apart, self.start, self.size, view.dim + 1)
        return own.reshape(self.shape(whole.shape, view))

    def rows_of(self, whole: Any, axis: Axis) -> Any:
        """Outside a trace: its rows of an array."""
        before = (slice(None),) * axis.dim
        if axis.outer == 1:
            each = whole.shape[axis.dim] // self.rows
            return whole[(*before, slice(self.start * each, (self.start + self.size) * each))]
        apart = whole.reshape(axis.unmerged(whole.shape, self.rows))
        own = apart[(*before, slice(None), slice(self.start, self.start + self.size))]
        return own.reshape(self.shape(whole.shape, axis))


class Views(NamedTuple):
    """An operation that is given these views of its operands makes these views of its results."""

    ins: tuple[View, ...]
    outs: tuple[View, ...]


class RowStep(NamedTuple):
    """An operation on one microbatch: `run(span, *needs)` gives its results in the views `gives`.

    Only if it is `positional` does it read `span.start`.
    """

    op: Op
    needs: Sequence[tuple[int, View]]
    gives: Sequence[View]
    run: Callable[..., Sequence[Any]]
    positional: bool = False

    @property
    def ins(self) -> list[int]:
        return [value for value, _ in self.needs]

    @property
    def outs(self) -> tuple[int, ...]:
        return self.op.outs

    @property
    def remats(self) -> tuple[Remat, ...]:
        return self.op.remats


class MixesError(Exception):
    """An operation with a body cannot run on a microbatch, because of `mixing` if that is known."""

    def __init__(self, mixing: Mixing | None = None) -> None:
        self.mixing = mixing
