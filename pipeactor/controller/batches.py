"""Cutting a batch into microbatches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeactor.controller import batch_axes, uncut
from pipeactor.core import trees
from pipeactor.core.trees import Flat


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
    """A batch that has been cut, by microbatch. A share is a part of all rows, if known."""

    inputs: Sequence[Any]
    targets: Sequence[Any]
    shares: Sequence[float | None]


def cut(x: Any, targets: Any, count: int, axes: tuple[Any, Any] = (0, 0)) -> Batch:
    """Cut a batch into at most `count` microbatches. `axes` are those of `x` and of `targets`."""
    if isinstance(x, Microbatches) or isinstance(targets, Microbatches):
        return _given(x, targets, axes)
    arguments = _Argument("x", x, axes[0]), _Argument("targets", targets, axes[1])
    rows = _common_rows(arguments)
    if not rows:
        for argument in arguments:
            argument.check_uncut(None)
        reason = "have no array with an axis 0 to cut" if rows is None else "have 0 rows"
        if rows is None and axes != (0, 0):
            reason = "have no array that batch_axes gives an axis to cut"
        raise ValueError(f"the batch is empty: x and targets {reason}")
    spans = [span for span in even_spans(rows, count) if span.stop > span.start]
    if len(spans) > 1:
        for argument in arguments:
            argument.check_uncut(rows)
    inputs, labels = (argument.split(spans) for argument in arguments)
    return Batch(inputs, labels, [(span.stop - span.start) / rows for span in spans])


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

    def split(self, spans: Sequence[slice]) -> list[Any]:
        columns = [[leaf] * len(spans) for leaf in self.flat.leaves]
        for index in self.lengths:
            leaf = _on_host(self.flat.leaves[index])
            before = (slice(None),) * (self.axes[index] % leaf.ndim)
            columns[index] = [leaf[(*before, span)] for span in spans]
        skeleton = self.flat.skeleton
        return [trees.unflatten(Flat(skeleton, [c[i] for c in columns])) for i in range(len(spans))]

    def check_uncut(self, rows: int | None) -> None:
        value, flat = self.value, self.flat
        if None in self.axes:  # these are meant to go whole, so an array stands in for them
            pairs = zip(flat.leaves, self.axes, strict=True)
            flat = Flat(flat.skeleton, [np.empty(1) if axis is None else a for a, axis in pairs])
            value = trees.unflatten(flat)
        uncut.check(self.name, value, flat, rows)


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
            whole.check_uncut(None)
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
