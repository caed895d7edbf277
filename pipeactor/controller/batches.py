"""Cutting a batch into microbatches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeactor.controller import uncut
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


def cut(x: Any, targets: Any, count: int) -> Batch:
    if isinstance(x, Microbatches) or isinstance(targets, Microbatches):
        return _given(x, targets)
    flats = {"x": _on_host(trees.flatten(x)), "targets": _on_host(trees.flatten(targets))}
    rows = _common_rows(flats)
    if not rows:
        for name, value in (("x", x), ("targets", targets)):
            uncut.check(name, value, flats[name], None)
        reason = "have no array with an axis 0 to cut" if rows is None else "have 0 rows"
        raise ValueError(f"the batch is empty: x and targets {reason}")
    spans = [span for span in even_spans(rows, count) if span.stop > span.start]
    for name, value in (("x", x), ("targets", targets)):
        if len(spans) > 1:
            uncut.check(name, value, flats[name], rows)
    inputs, labels = (
        [
            trees.unflatten(Flat(skeleton, [a[span] if _has_rows(a) else a for a in leaves]))
            for span in spans
        ]
        for skeleton, leaves in flats.values()
    )
    return Batch(inputs, labels, [(span.stop - span.start) / rows for span in spans])


def even_spans(length: int, count: int) -> list[slice]:
    """As `numpy.array_split` cuts."""
    size, extra = divmod(length, count)
    edges = [i * size + min(i, extra) for i in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _on_host(flat: Flat) -> Flat:
    """Slicing a JAX array would compile, and take device memory."""

    def convert(leaf: Any) -> Any:
        ordinary = isinstance(leaf, jax.Array) and not (trees.is_key(leaf) or leaf.weak_type)
        return np.asarray(leaf) if ordinary and leaf.ndim else leaf

    return Flat(flat.skeleton, [convert(leaf) for leaf in flat.leaves])


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, trees.ARRAYS) and leaf.ndim > 0


def _common_rows(flats: dict[str, Flat]) -> int | None:
    places: dict[int, tuple[str, int]] = {}
    for name, flat in flats.items():
        for index, leaf in enumerate(flat.leaves):
            if _has_rows(leaf):
                places.setdefault(len(leaf), (name, index))
    if len(places) > 1:
        sides = [f"{name}{trees.paths(flats[name])[i]} has {n}" for n, (name, i) in places.items()]
        raise ValueError(f"the batch's leaves must agree on axis 0, but {' and '.join(sides[:2])}")
    return next(iter(places), None)


def _given(x: Any, targets: Any) -> Batch:
    count = len(x if isinstance(x, Microbatches) else targets)
    inputs, labels = _microbatches("x", x, count), _microbatches("targets", targets, count)
    pieces = [(*piece, _rows(*piece)) for piece in zip(inputs, labels, strict=True)]
    pieces = [piece for piece in pieces if not _is_empty(*piece[:2])]
    if not pieces:
        raise ValueError("the batch is empty: the Microbatches of x have no piece with rows")
    inputs, labels, rows = zip(*pieces, strict=True)
    if None in rows or _are_uneven_and_uncountable(inputs, labels):
        return Batch(inputs, labels, [1.0 if len(rows) == 1 else None] * len(rows))
    total = sum(rows)
    return Batch(inputs, labels, [count / total for count in rows])


def _microbatches(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, Microbatches):
        if any(map(_has_rows, trees.flatten(value).leaves)):
            raise TypeError(f"give both x and targets as Microbatches, or neither; {name} is not")
        if count > 1:
            uncut.check(name, value, trees.flatten(value), None)
        return [value] * count
    if len(value) != count:
        raise ValueError(f"x has {count} Microbatches, but targets has {len(value)}")
    return value.pieces


def _lengths(tree: Any) -> set[int]:
    return {len(leaf) for leaf in trees.flatten(tree).leaves if _has_rows(leaf)}


def _is_empty(x: Any, targets: Any) -> bool:
    return _lengths((x, targets)) == {0}


def _are_uneven_and_uncountable(inputs: Sequence[Any], targets: Sequence[Any]) -> bool:
    """Such as lists of strings: equal shares would be a guess."""
    sizes = {len(trees.flatten(piece).leaves) for piece in zip(inputs, targets, strict=True)}
    return len(sizes) > 1 and not _lengths((inputs, targets))


def _rows(x: Any, targets: Any) -> int | None:
    """The loss is a mean over the targets' rows, so they come first. Without arrays, one row."""
    sizes = [_lengths(tree) - {0} for tree in (targets, x)]
    return next((size.pop() for size in sizes if len(size) == 1), None if any(sizes) else 1)
