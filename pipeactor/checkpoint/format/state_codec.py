"""A layer's state as JSON and named arrays, without pickle.

Training may change its shapes and grow its containers, so all of that is stored. Classes and
functions are not: they come from the same place in the state that the layer began with.
"""

from __future__ import annotations

import collections
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import flatten_one_level, is_tree_node

from pipeactor.checkpoint.format.records import record
from pipeactor.core import trees
from pipeactor.core.trees import as_kind, kind_of
from pipeactor.errors import CheckpointError

_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


class StateCodec:
    """Encodes the state of the layer `where`, which began as `initial`. It holds no array."""

    def __init__(self, initial: trees.Flat, where: str) -> None:
        self._where = where
        leaves = [None if _is_array(leaf) else leaf for leaf in initial.leaves]
        self._template = trees.unflatten(trees.Flat(initial.skeleton, leaves))
        self._initial_paths = set(trees.paths(initial))
        self.initial_arrays = {
            f"state{path}": record(leaf)
            for path, leaf in zip(trees.paths(initial), initial.leaves, strict=True)
            if _is_array(leaf)
        }

    def covers(self, state: Any) -> bool:
        """Whether a decoded state has something in the place of every leaf of the initial one."""
        theirs = [path for path, _ in trees.layout(trees.flatten(state))]
        return self._initial_paths <= set(theirs)

    def encode(self, state: Any) -> tuple[Any, dict[str, Any]]:
        """The tree as JSON, and its arrays. Raises CheckpointError if they would not decode."""
        found: dict[str, Any] = {}
        outline = self._encode(state, "state", found)
        decoded = self._decode(outline, self._template, "state", lambda name, _: found[name])
        for ours, theirs in zip(_static_parts(state), _static_parts(decoded), strict=True):
            if repr(ours) != repr(theirs):
                raise CheckpointError(
                    f"a static field in the state of {self._where} has changed from {theirs!r} to "
                    f"{ours!r}; static fields are not stored, so keep what changes in leaves"
                )
        return outline, found

    def decode(self, outline: Any, stored: Mapping[str, Any]) -> Any:
        return self._decode(outline, self._template, "state", lambda n, k: as_kind(stored[n], k))

    def _encode(self, node: Any, path: str, found: dict[str, Any]) -> Any:
        cls = type(node)
        if cls in _PLAIN:
            return node
        if _is_array(node):
            name = path if path not in found else f"{path}#{len(found)}"
            found[name] = node
            return ["array", name, kind_of(node)]
        if cls in (bytes, complex):
            return [cls.__name__, node.hex() if cls is bytes else repr(node)]
        if cls in _DICTS:
            pairs = [
                [self._encode(key, path, found), self._encode(value, f"{path}[{key!r}]", found)]
                for key, value in node.items()
            ]
            return [cls.__name__, pairs]
        if isinstance(node, enum.Enum):
            return ["enum", cls.__name__, self._encode(node.value, path, found)]
        if cls in _COLLECTIONS.values():
            return [cls.__name__, self._encode_all(node, path, found)]
        if (children := _children(node)) is not None:
            return ["node", cls.__name__, self._encode_all(children, path, found)]
        if (constant := _constant_name(node)) is not None:
            return ["constant", constant]
        raise CheckpointError(
            f"{path} of {self._where} is a {cls.__name__}, which cannot be stored without pickle; "
            "keep arrays, numbers, strings and bytes in state, inside pytrees or sets"
        )

    def _encode_all(self, nodes: Any, path: str, found: dict[str, Any]) -> list[Any]:
        return [self._encode(node, f"{path}[{i}]", found) for i, node in enumerate(nodes)]

    def _decode(self, outline: Any, like: Any, path: str, array: Callable[[str, str], Any]) -> Any:
        def each(outlines: list[Any], likes: Any) -> list[Any]:
            # What a list has gained is taken to be like its last item.
            likes = list(likes) if isinstance(likes, (list, tuple)) and likes else [None]
            return [
                self._decode(item, likes[min(i, len(likes) - 1)], f"{path}[{i}]", array)
                for i, item in enumerate(outlines)
            ]

        if not isinstance(outline, list):
            return outline
        tag, head, *rest = outline
        if tag == "array":
            return array(head, *rest)
        if tag in ("bytes", "complex"):
            return bytes.fromhex(head) if tag == "bytes" else complex(head)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](each(head, like))
        if tag in ("dict", "OrderedDict") or tag == type(like).__name__ == "defaultdict":
            likes, made = like if isinstance(like, dict) else {}, _empty_dict(tag, like)
            for key_outline, value in head:
                key = self._decode(key_outline, next(iter(likes), None), path, array)
                made[key] = self._decode(value, likes.get(key), f"{path}[{key!r}]", array)
            return made
        if tag == "constant" and head == _constant_name(like):
            return like
        if tag == "enum" and head == type(like).__name__:
            return type(like)(self._decode(rest[0], None, path, array))
        children = _children(like)
        if tag == "node" and head == type(like).__name__ and len(children or ()) == len(rest[0]):
            return _rebuilt(like, each(rest[0], children))
        raise CheckpointError(
            f"{path} of {self._where} is a {head if isinstance(head, str) else tag}, but the "
            f"layer's initial state has a different {type(like).__name__} there; classes and "
            "functions are not stored, so the initial state must provide them"
        )


def combine(present: Any, stored: Any) -> tuple[Any, list[str]]:
    """Fill `present` with the leaves that `stored` has at its paths. Also names those it lacks."""
    ours, theirs = trees.flatten(present), trees.flatten(stored)
    values, paths = dict(zip(trees.paths(theirs), theirs.leaves, strict=True)), trees.paths(ours)
    leaves = [values.get(path, leaf) for path, leaf in zip(paths, ours.leaves, strict=True)]
    missing = [f"state{path}" for path in paths if path not in values]
    return trees.unflatten(trees.Flat(ours.skeleton, leaves)), missing


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return True
    plain = type(leaf) in (np.ndarray, np.memmap) or isinstance(leaf, np.generic)
    return plain and not (leaf.dtype.hasobject or leaf.dtype.fields)


def _children(node: Any) -> list[Any] | None:
    """The children of a registered class or a named tuple, or None for anything else."""
    is_node = node is not None and is_tree_node(type(node))
    return list(flatten_one_level(node)[0]) if is_node else None


def _static_parts(node: Any) -> Iterator[Any]:
    """The numbers and strings among registered classes' static fields."""
    children = list(node.values()) if type(node) in _DICTS else _children(node)
    if type(node) not in (*_DICTS, list, tuple) and children and is_tree_node(type(node)):
        static = jax.tree.leaves(flatten_one_level(node)[1])
        yield [leaf for leaf in static if type(leaf) in _PLAIN]
    for child in children or ():
        yield from _static_parts(child)


def _rebuilt(like: Any, children: list[Any]) -> Any:
    return trees.unflatten_node(type(like), flatten_one_level(like)[1], children)


def _empty_dict(tag: str, like: Any) -> dict[Any, Any]:
    if tag == "defaultdict":
        return collections.defaultdict(like.default_factory)
    return {} if tag == "dict" else collections.OrderedDict()


def _constant_name(leaf: Any) -> str | None:
    """The name of a dtype, a class or a function. Other callables may have changed inside."""
    if isinstance(leaf, np.dtype):
        return leaf.name
    if inspect.isclass(leaf) or inspect.isfunction(leaf) or inspect.isbuiltin(leaf):
        return leaf.__name__
    wrapper = callable(leaf) and type(leaf).__module__.startswith(("jax", "numpy", "functools"))
    return type(leaf).__name__ if wrapper else None
