"""Errors and warnings for objects and lists in a batch, whose rows cannot be split."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
from jax import tree_util

from pipeactor.core import trees
from pipeactor.core.trees import Flat

_PLAIN = (*trees.ARRAYS, *trees.NUMBERS, str, bytes)
_warn_once = functools.cache(logging.getLogger("pipeactor").warning)


def refuse_hidden_rows(name: str, flat: Flat, rows: int | None) -> None:
    """Refuse an object that hides `rows` rows, or any if None."""
    for index, leaf in enumerate(flat.leaves):
        if not isinstance(leaf, _PLAIN) and _hides_rows(leaf, rows):
            raise TypeError(
                f"{name}{trees.paths(flat)[index]} is a {type(leaf).__name__} that holds rows, but "
                "only arrays inside pytrees can be cut into microbatches; convert it with "
                "numpy.asarray or to a dict, register its class with JAX, or pass Microbatches"
            )


def warn_of_lists(name: str, value: Any, rows: int) -> None:
    """For layers that see one microbatch at a time."""
    for path, items in _lists(name, value):
        if len(items) == rows:
            _warn_once(
                f"{path} is a {type(items).__name__} with an item for each row, but only arrays "
                f"are cut, so every microbatch gets all of it; pass numpy.array({path}) or "
                "Microbatches"
            )


def _lists(path: str, node: Any) -> Iterator[tuple[str, Sequence[Any]]]:
    """The outermost lists and tuples that hold no array to cut."""
    if type(node) in (list, tuple) and not any(map(_length, trees.flatten(node).leaves)):
        yield path, node
    elif isinstance(node, Mapping):
        for key, child in node.items():
            yield from _lists(f"{path}[{key!r}]", child)
    elif node is not None and tree_util.is_tree_node(type(node)):
        for key, child in tree_util.flatten_one_level_with_keys(node)[0]:
            yield from _lists(f"{path}{key}", child)


def _length(value: Any) -> int | None:
    """The size of axis 0, of anything that has a shape: a data frame or a tensor too."""
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _hides_rows(leaf: Any, rows: int | None) -> bool:
    lengths = {len(leaf)} if isinstance(leaf, Sequence) and rows else set()

    class Search(cloudpickle.Pickler):
        """Pickling visits all that would travel with the leaf."""

        def persistent_id(self, obj: Any) -> int | None:
            if (length := _length(obj)) is not None:
                lengths.add(length)
            is_code = isinstance(obj, type) or hasattr(obj, "__code__")
            return 0 if is_code or length is not None else None

    with contextlib.suppress(Exception):  # sending it gives the better error
        Search(io.BytesIO()).dump(leaf)
    return bool(lengths) if rows is None else rows in lengths
