"""Reading a tree of new values, whose leaves are matched to the model's by their paths."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import trees
from pipeactor.core.layer import Shared


class GivenTree:
    """The leaves of `tree`, which messages call `name`. None stands for all that is below it.

    The paths are JAX's, or for a layer without `jit` those of `trees`. If it is `partial`, it may
    also leave things out. `getter` is the method that gives such a tree.
    """

    def __init__(
        self,
        name: str,
        tree: Any,
        *,
        jit: bool = True,
        partial: bool = False,
        getter: str = "params",
    ) -> None:
        self.name, self._partial, self._getter = name, partial, getter
        trees.check_limits(name, tree)
        self._leaves: dict[str, list[Any]] = {}  # a class may give several children one key
        for path, leaf in _leaves_with_paths(tree, jit):
            leaf = leaf.array if isinstance(leaf, Shared) else leaf
            self._leaves.setdefault(path, []).append(leaf)
        self._kept = {path for path, leaves in self._leaves.items() if leaves[0] is None}

    def take(self, path: str) -> Any:
        """The leaf at `path`, or None if the present one is to stay."""
        if self._leaves.get(path):
            return self._leaves[path].pop(0)
        above = (path[: step.start()] for step in re.finditer(r"[\[.]", path))
        if self._partial or not self._kept.isdisjoint(above):
            return None
        found = next((each for each in self.rest() if each not in self._kept), None)
        raise ValueError(
            f"the tree must be shaped like {self._getter}(), with None for what is to stay, but it "
            f"lacks {self.name}{path}" + ("" if found is None else f" and has {self.name}{found}")
        )

    def rest(self) -> dict[str, Any]:
        """The leaves that have not been taken, by path."""
        return {
            path: leaf
            for path, leaves in self._leaves.items()
            for leaf in leaves
            if leaf is not None
        }


def _leaves_with_paths(tree: Any, jit: bool) -> Iterable[tuple[str, Any]]:
    if jit:
        pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is None)
        return [(jax.tree_util.keystr(path), leaf) for path, leaf in pairs]
    flat = trees.flatten(tree)
    nones = [(path, None) for path, kind in trees.layout(flat) if kind == "None"]
    return [*zip(trees.paths(flat), flat.leaves, strict=True), *nones]


def as_array(name: str, value: Any) -> Any:
    """`value` in host memory, unless it is a PRNG key."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is a tracer; pass arrays from outside jit, grad and vmap")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(f"{name} has been deleted or donated")
    if not (trees.is_numeric(value) or type(value) in trees.NUMBERS):
        raise TypeError(f"{name} must be an array or None, not {trees.describe_leaf(value)}")
    return value if trees.is_key(value) else np.asarray(value)


def fitted(name: str, value: Any, like: Any) -> Any:
    """`value` as an array of the shape and dtype of `like`. It is converted only as JAX would."""
    array = as_array(name, value)
    if type(value) in trees.NUMBERS and not trees.is_key(like):
        dtype = jax.dtypes.canonicalize_dtype(like.dtype)
        if jnp.result_type(dtype, type(value)()) == dtype:
            array = _converted(name, lambda: np.asarray(value, like.dtype))
    elif not trees.is_key(array) and array.dtype != like.dtype:
        array = _converted(name, lambda: trees.narrowed(array))
    if (array.shape, array.dtype) != (tuple(like.shape), like.dtype):
        raise ValueError(
            f"{name} is {trees.describe_leaf(like)}, but the new value is "
            f"{trees.describe_leaf(as_array(name, value))}"
        )
    return array


def _converted(name: str, convert: Callable[[], np.ndarray]) -> np.ndarray:
    try:
        return convert()
    except OverflowError as error:
        raise ValueError(f"{name} cannot take the new value: {error}") from None


def have_same_bits(one: Any, other: Any) -> bool:
    if trees.is_key(one):
        one, other = jax.random.key_data(one), jax.random.key_data(other)
    return one is other or np.array_equal(trees.raw_bytes(one), trees.raw_bytes(other))
