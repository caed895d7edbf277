"""Sends each array of a `Model`'s input to the chunks that read it."""

from __future__ import annotations

import base64
import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeactor.core import pickling, signature, trees
from pipeactor.core.lru import LruCache
from pipeactor.core.signature import Signature, Static
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.frontend.cut.cut import Cut

_SIGNATURES_KEPT = 512
_MOST_TRIALS = 8


class Header(NamedTuple):
    """Describes an input, so that a stage can ask for its chunk's graph.

    It goes from chunk to chunk, unless it is the example's. `deliveries` has the chunks that the
    caller sends each array to, by the array's number.
    """

    x: Signature
    deliveries: Mapping[int, tuple[int, ...]]

    @staticmethod
    def of(cut: Cut, x: Signature) -> Header:
        # Unless only the shapes differ, the model may read any array earlier than it did.
        first = () if _form(x) == _form(cut.example) else (0,)
        routes = (cut.routes.get(path, (0,)) for path in array_paths(x))
        return Header(x, {i: tuple(sorted({*first, *route})) for i, route in enumerate(routes)})

    def encode(self) -> str:
        """As text, which is a static leaf that is cheap to send and to compare."""
        return base64.b64encode(pickling.dumps(self)).decode()

    @staticmethod
    def decode(text: str) -> Header:
        return pickling.loads(base64.b64decode(text))


class Signatures:
    """Finds an input's signature, and which of its Python numbers must be static.

    A number is static if `check(signature, train)` raises otherwise.

    So a model is traced again for each value that it branches on, and for no other. A bool is
    always static, since `flag is True` would not raise.
    """

    def __init__(self, check: Callable[[Signature, bool], object]) -> None:
        self._check = check
        self._needed: LruCache[tuple[Signature, bool], frozenset[int]] = LruCache(_SIGNATURES_KEPT)

    def split(self, flat: Flat, train: bool) -> tuple[Signature, list[Any]]:
        numbers = {i for i, leaf in enumerate(flat.leaves) if _is_number(leaf)}
        if not numbers:
            return signature.split(flat)
        static = {i for i in numbers if type(flat.leaves[i]) is bool}
        while True:  # a branch may need a number that another branch does not
            x, arrays = _split(flat, static)
            if static == numbers:
                return x, arrays
            if (x, train) not in self._needed:
                more = self._find(flat, train, static, numbers - static)
                if more is None:  # the stage will say what is wrong
                    return _split(flat, numbers)
                self._needed[x, train] = more
            if not (more := self._needed[x, train]):
                return x, arrays
            static |= more

    def _find(
        self, flat: Flat, train: bool, static: set[int], others: set[int]
    ) -> frozenset[int] | None:
        def traces(more: Collection[int]) -> bool:
            with contextlib.suppress(Exception):
                self._check(_split(flat, {*static, *more})[0], train)
                return True
            return False

        if traces(()):
            return frozenset()
        if not traces(others):
            return None
        needed = frozenset(others)
        # Floats first, since they are the likeliest to change with every call.
        ranked = sorted(others, key=lambda i: (not isinstance(flat.leaves[i], float), i))
        for position in ranked[:_MOST_TRIALS]:
            if len(needed) > 1 and traces(needed - {position}):
                needed -= {position}
        return needed


class Router:
    """`route(x, train)` gives the message for each chunk that the caller has an edge to."""

    def __init__(self, cut: Cut, signatures: Signatures) -> None:
        self._cut, self._signatures = cut, signatures
        self._fed = [target for source, target in cut.edges if source == CALLER]
        self._plan = functools.lru_cache(_SIGNATURES_KEPT)(self._make_plan)

    def route(self, x: Any, train: bool) -> dict[int, Any]:
        layout, arrays = self._signatures.split(trees.flatten(x), train)
        return {
            chunk: message([arrays[i] for i in numbers], header)
            for chunk, numbers, header in self._plan(layout)
        }

    def _make_plan(self, x: Signature) -> list[tuple[int, list[int], str | None]]:
        header = Header.of(self._cut, x)
        text = None if x == self._cut.example else header.encode()
        return [
            (c, [i for i, chunks in header.deliveries.items() if c in chunks], None if c else text)
            for c in self._fed
        ]


def message(arrays: list[Any], header: str | None) -> Any:
    """What goes along an edge. For an input like the example, it is no more than a layer sends."""
    if header is not None:
        return [*arrays, header]
    return arrays[0] if len(arrays) == 1 else arrays


def read_message(tree: Any) -> tuple[list[Any], str | None]:
    """The arguments of `message`."""
    if type(tree) is not list:
        return [tree], None
    return (tree[:-1], tree[-1]) if tree and type(tree[-1]) is str else (tree, None)


def array_paths(x: Signature) -> list[str]:
    places = zip(trees.paths(Flat(x.skeleton, [])), x.entries, strict=True)
    return [path for path, entry in places if type(entry) is tuple]


def _is_number(leaf: Any) -> bool:
    return type(leaf) in trees.NUMBERS or isinstance(leaf, (np.number, np.bool_))


def _form(x: Signature) -> dict[str, Any]:
    places = zip(trees.paths(Flat(x.skeleton, [])), x.entries, strict=True)
    return {path: None if type(entry) is tuple else entry for path, entry in places}


def _split(flat: Flat, static: Collection[int]) -> tuple[Signature, list[Any]]:
    leaves = ["" if i in static else leaf for i, leaf in enumerate(flat.leaves)]
    x, arrays = signature.split(Flat(flat.skeleton, leaves))
    entries = list(x.entries)
    for i in static:
        entries[i] = Static((repr(flat.leaves[i]),), flat.leaves[i])
    return x._replace(entries=tuple(entries)), arrays
