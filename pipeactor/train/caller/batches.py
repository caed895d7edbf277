"""Checks a step's batch, and splits it into microbatches for layers that see one at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeactor.core import trees
from pipeactor.core.signature import Abstract
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import WHOLE_BATCH, RowFraction
from pipeactor.frontend.partitioned_model import Route
from pipeactor.plan.strategy import USUAL_MICROBATCHES
from pipeactor.protocol.messages import Split
from pipeactor.train.caller import batch_axes, unsplit_leaves


class Microbatches:
    """The microbatches of a batch, given directly. They may differ in shape.

    >>> await trainer.step(Microbatches([short, long]), Microbatches([short_next, long_next]))
    """

    def __init__(self, pieces: Iterable[Any]) -> None:
        if not isinstance(pieces, Iterable) or isinstance(pieces, (str, bytes, dict)):
            raise TypeError(f"Microbatches takes a list of pieces, not {type(pieces).__name__}")
        self.pieces = tuple(pieces)

    def __len__(self) -> int:
        return len(self.pieces)

    def __repr__(self) -> str:
        return f"<Microbatches: {len(self)} pieces>"


class Batch(NamedTuple):
    """A batch as a list of microbatches. Microbatch i begins at the row `bounds[i]`."""

    inputs: Sequence[Any]
    targets: Sequence[Any]
    fractions: Sequence[RowFraction]
    bounds: Sequence[int] = ()


class Routed(NamedTuple):
    """Microbatches for the ranks. `inputs` has those of each chunk that the caller feeds.

    After an analysis, `wholes` has the arrays that go whole, by chunk or `CALLER` for the targets,
    and `layout` keeps the analysis alive.
    """

    inputs: Mapping[int, Sequence[Any]]
    targets: Sequence[Any]
    fractions: Sequence[RowFraction]
    wholes: Mapping[int, list[Any]] = {}
    split: Split | None = None
    layout: object = None


def route_each(route: Route, inputs: Sequence[Any], train: bool) -> dict[int, list[Any]]:
    """`Routed.inputs`, from each microbatch's x."""
    routed = [route(x, train) for x in inputs]
    return {chunk: [each[chunk] for each in routed] for chunk in routed[0]}


class Splitting(NamedTuple):
    """A trainer's options for splitting its batches. `axes` are those of x and of the targets."""

    microbatches: int | None = None
    axes: tuple[Any, Any] = (0, 0)
    per_microbatch: bool = False

    def count(self, replicas: int) -> int:
        return (self.microbatches or USUAL_MICROBATCHES) * replicas

    def batch(self, x: Any, targets: Any) -> StepArguments:
        return StepArguments(x, targets, self.axes).check()


class StepArguments:
    """The arguments of a step.

    Attributes:
        given: The microbatches, if the user has made them.
        is_sure: Whether `batch_axes` has said where the rows are.
    """

    def __init__(self, x: Any, targets: Any, axes: tuple[Any, Any] = (0, 0)) -> None:
        self.x, self.targets, self._axes, self.is_sure = x, targets, axes, axes != (0, 0)
        self.given: Batch | None = None
        if isinstance(x, Microbatches) or isinstance(targets, Microbatches):
            self.given = _given(x, targets, axes)
            return
        self._arguments = _Argument("x", x, axes[0]), _Argument("targets", targets, axes[1])

    @functools.cached_property
    def kind(self) -> Hashable:
        """The shapes of its arrays, by which it is planned."""
        if self.given is None:
            return tuple(_shapes(argument.flat) for argument in self._arguments)
        return len(self.given.fractions), _shapes(trees.flatten(self.largest[:2]))

    @functools.cached_property
    def largest(self) -> Batch:
        """Of the microbatches that are `given`."""
        assert self.given is not None
        x, targets, fraction = max(
            zip(*self.given[:3], strict=True),
            key=lambda each: sum(map(math.prod, _shapes(trees.flatten(each[:2])))),
        )
        return Batch([x], [targets], [fraction])

    @property
    def rows(self) -> int:
        """The length that most of its arrays have, and that the analysis tries first."""
        lengths = Counter(n for each in self._arguments for n in each.lengths.values() if n > 1)
        return max(lengths, key=lengths.__getitem__, default=1)

    def check(self) -> StepArguments:
        """Raise unless it has rows, and all of them where they can be found."""
        if self.given is not None:
            return self
        lengths = _lengths(*self._arguments)
        if self.is_sure:
            _common_rows(self._arguments)
        for argument, rows in itertools.product(self._arguments, lengths - {0, 1}):
            argument.refuse_hidden_rows(rows)
        if not any(lengths):
            for argument in self._arguments:
                argument.refuse_hidden_rows(None)
            reason = "have 0 rows" if lengths else "have no array with an axis 0 to cut"
            if not lengths and self.is_sure:
                reason = "have no array that batch_axes gives an axis to cut"
            raise ValueError(f"the batch is empty: x and targets {reason}")
        return self

    def copied(self, copy: Callable[[Any], Any]) -> StepArguments:
        def each(value: Any) -> Any:
            if isinstance(value, Microbatches):
                return Microbatches(map(copy, value.pieces))
            return copy(value)

        return StepArguments(each(self.x), each(self.targets), self._axes)

    def with_input(self, x: Any) -> StepArguments:
        return StepArguments(x, self.targets, (0, self._axes[1]))

    def as_one(self) -> Batch:
        return Batch([self.x], [self.targets], [WHOLE_BATCH])

    def cut(self, count: int) -> Batch:
        """For layers that see one microbatch at a time. Targets with other lengths go whole."""
        x, targets = self._arguments
        if not self.is_sure and len(_lengths(x)) > 1:
            x.lengths = {i: n for i, n in x.lengths.items() if not _is_old_key(x.flat.leaves[i])}
        rows = _common_rows([x]) if x.lengths else _common_rows([targets])
        if rows == 0:
            raise ValueError("the batch is empty: x has 0 rows")
        edges = bounds(rows := rows or 1, count)
        if len(edges) > 2:
            x.warn_of_lists(rows)
        spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        fractions = [(span.stop - span.start) / rows for span in spans]
        return Batch(x.split(spans, rows), targets.split(spans, rows), fractions, edges)

    def on_host(self) -> tuple[Any, Any, dict[int, int]]:
        """x and the targets in JAX's dtypes, and by the id of an array, its axis of rows."""
        made, axes = [], {}
        for argument in self._arguments:
            leaves = list(argument.flat.leaves)
            for index in argument.lengths:
                leaf = _on_host(leaves[index])
                is_plain = type(leaf) is np.ndarray and trees.is_numeric(leaf)
                leaves[index] = leaf = trees.narrowed(leaf) if is_plain else leaf
                axes[id(leaf)] = argument.axes[index] % leaf.ndim
            made.append(trees.unflatten(Flat(argument.flat.skeleton, leaves)))
        return made[0], made[1], axes

    def explain_failure(self, error: Exception) -> None:
        """For a batch that cannot be traced: raise the likely cause, if its leaves disagree."""
        try:
            _common_rows(self._arguments)
        except ValueError as disagreement:
            raise ValueError(f"{disagreement}. As it is, {error}") from error


def _shapes(flat: Flat) -> tuple[tuple[int, ...], ...]:
    return tuple(leaf.shape for leaf in flat.leaves if isinstance(leaf, trees.ARRAYS))


def zeros(shapes: Flat) -> Any:
    leaves = [np.zeros(a.shape, a.dtype) if type(a) is Abstract else a for a in shapes.leaves]
    return trees.unflatten(Flat(shapes.skeleton, leaves))


def bounds(rows: int, count: int) -> list[int]:
    """Where `numpy.array_split` would cut, without empty parts."""
    return [0, *(span.stop for span in even_spans(rows, count) if span.stop > span.start)]


def even_spans(length: int, count: int) -> list[slice]:
    """As `numpy.array_split` cuts."""
    size, extra = divmod(length, count)
    edges = [i * size + min(i, extra) for i in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


class _Argument:
    """`x` or `targets`. `lengths` has the number of rows of each leaf that has rows."""

    def __init__(self, name: str, value: Any, axes: Any) -> None:
        self.name, self.value, self.flat = name, value, trees.flatten(value)
        self.axes = batch_axes.of_leaves(axes, self.flat, name)
        self.lengths: dict[int, int] = {}
        for index, (leaf, axis) in enumerate(zip(self.flat.leaves, self.axes, strict=True)):
            if axis is None or not isinstance(leaf, trees.ARRAYS) or leaf.ndim == 0:
                continue
            if not -leaf.ndim <= axis < leaf.ndim:
                raise ValueError(
                    f"batch_axes gives axis {axis} for {self.place(index)}, "
                    f"which is {trees.describe_leaf(leaf)}"
                )
            self.lengths[index] = np.shape(leaf)[axis]

    def place(self, index: int) -> str:
        return self.name + trees.paths(self.flat)[index]

    def split(self, spans: Sequence[slice], rows: int) -> list[Any]:
        columns = [[leaf] * len(spans) for leaf in self.flat.leaves]
        for index in (i for i, length in self.lengths.items() if length == rows):
            leaf = _on_host(self.flat.leaves[index])
            before = (slice(None),) * (self.axes[index] % leaf.ndim)
            columns[index] = [leaf[(*before, span)] for span in spans]
        skeleton = self.flat.skeleton
        return [trees.unflatten(Flat(skeleton, [c[i] for c in columns])) for i in range(len(spans))]

    def refuse_hidden_rows(self, rows: int | None) -> None:
        unsplit_leaves.refuse_hidden_rows(self.name, self._to_cut(), rows)

    def warn_of_lists(self, rows: int) -> None:
        unsplit_leaves.warn_of_lists(self.name, trees.unflatten(self._to_cut()), rows)

    def _to_cut(self) -> Flat:
        """An array stands in for each leaf that is meant to go whole."""
        pairs = zip(self.flat.leaves, self.axes, strict=True)
        return Flat(self.flat.skeleton, [np.empty(1) if axis is None else a for a, axis in pairs])


def _is_old_key(leaf: Any) -> bool:
    """As `jax.random.PRNGKey` makes it."""
    return leaf.shape == (2,) and leaf.dtype == np.uint32


def _on_host(leaf: Any) -> Any:
    """Slicing a JAX array would compile, and take device memory."""
    ordinary = isinstance(leaf, jax.Array) and not (trees.is_key(leaf) or leaf.weak_type)
    return np.asarray(leaf) if ordinary else leaf


def _common_rows(arguments: Sequence[_Argument]) -> int | None:
    places: dict[int, tuple[_Argument, int]] = {}
    for argument in arguments:
        for index, rows in argument.lengths.items():
            places.setdefault(rows, (argument, index))
    if len(places) > 1:
        sides = [f"{argument.place(i)} has {rows}" for rows, (argument, i) in places.items()]
        usual = all(axis == 0 for argument in arguments for axis in argument.axes)
        raise ValueError(
            f"the batch's leaves must agree on {'axis 0' if usual else 'their number of rows'}, "
            f"but {' and '.join(sides[:2])}; batch_axes says which axis of a leaf has the rows, "
            "or that it has none"
        )
    return next(iter(places), None)


def _given(x: Any, targets: Any, axes: tuple[Any, Any]) -> Batch:
    count = len(x if isinstance(x, Microbatches) else targets)
    sides = _microbatches("x", x, count, axes[0]), _microbatches("targets", targets, count, axes[1])
    pairs = [pair for pair in zip(*sides, strict=True) if _lengths(*pair) != {0}]
    if not pairs:
        raise ValueError("the batch is empty: the Microbatches of x have no piece with rows")
    inputs, labels = ([argument.value for argument in side] for side in zip(*pairs, strict=True))
    rows = [known for pair in pairs if (known := _rows(*pair)) is not None]
    if len(rows) < len(pairs) or _are_uneven_and_uncountable(pairs):
        return Batch(inputs, labels, [1.0 if len(pairs) == 1 else None] * len(pairs))
    total = sum(rows)
    return Batch(inputs, labels, [count / total for count in rows])


def _microbatches(name: str, value: Any, count: int, axes: Any) -> Sequence[_Argument]:
    if not isinstance(value, Microbatches):
        whole = _Argument(name, value, axes)
        if whole.lengths:
            raise TypeError(f"give both x and targets as Microbatches, or neither; {name} is not")
        if count > 1:
            whole.refuse_hidden_rows(None)
        return [whole] * count
    if len(value) != count:
        raise ValueError(f"x has {count} Microbatches, but targets has {len(value)}")
    return [_Argument(name, microbatch, axes) for microbatch in value.pieces]


def _lengths(*arguments: _Argument) -> set[int]:
    return {rows for argument in arguments for rows in argument.lengths.values()}


def _are_uneven_and_uncountable(pairs: Sequence[tuple[_Argument, _Argument]]) -> bool:
    """Such as lists of strings: equal shares would be a guess."""
    sizes = {len(x.flat.leaves) + len(targets.flat.leaves) for x, targets in pairs}
    return len(sizes) > 1 and not any(_lengths(*pair) for pair in pairs)


def _rows(x: _Argument, targets: _Argument) -> int | None:
    """The loss is a mean over the targets' rows, so they come first. Without arrays, one row."""
    sizes = [_lengths(argument) - {0} for argument in (targets, x)]
    return next((size.pop() for size in sizes if len(size) == 1), None if any(sizes) else 1)


def is_same(one: Any, other: Any) -> bool:
    """Whether two microbatches have the very same leaf."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, (np.ndarray, np.generic)):
        return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())
    return isinstance(one, (str, int, float)) and repr(one) == repr(other)
