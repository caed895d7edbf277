"""The leaves of a model's parameters and state, found without making them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.compute import loading
from pipeactor.core import trees
from pipeactor.core.layer import Layer, Shared
from pipeactor.frontend.layout import Layout, Leaf
from pipeactor.frontend.model import Model


def of_params(layer: Layer) -> Layout:
    """Raises ValueError if `trainable` or `specs` do not fit, or if tied leaves disagree."""
    leaves, treedef = jax.tree.flatten(layer.params) if layer.init is None else _shapes(layer.init)
    ties = {i: leaf.name for i, leaf in enumerate(leaves) if isinstance(leaf, Shared)}
    leaves = [leaf.array if isinstance(leaf, Shared) else leaf for leaf in leaves]
    draft = loading.Draft(leaves, treedef.unflatten, ties)
    specs = loading.per_leaf("specs", layer.specs, draft)
    arrays: dict[int, Leaf] = {}
    firsts: dict[Any, int] = {}
    for info in loading.describe(0, layer, draft):
        position, weak = info.position, getattr(leaves[info.position], "weak_type", False)
        original = firsts.setdefault(position if info.tie is None else info.tie, position)
        arrays[position] = leaf = Leaf(
            info.path, info.shape, info.dtype, weak, info.trainable, specs[position], original
        )
        if _kind(first := arrays[original]) != _kind(leaf):
            raise ValueError(
                f"the leaves tied as {info.tie!r} must agree in shape, dtype and trainability: "
                f"params{first.path} is {_kind(first)}, but params{leaf.path} is {_kind(leaf)}"
            )
    return Layout(treedef, arrays, {i: leaf for i, leaf in enumerate(leaves) if i not in arrays})


def of_state(model: Model) -> Layout | None:
    state = model.layer.state
    if state is None:
        return None
    make = state_maker(model)
    return of_arrays(*(jax.tree.flatten(with_arrays(state)) if make is None else _shapes(make)))


def of_arrays(leaves: Sequence[Any], treedef: Any) -> Layout:
    """The layout of leaves that are neither trained nor tied."""
    places = treedef.unflatten(range(len(leaves)))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(places)]
    arrays = {}
    for i, leaf in enumerate(leaves):
        if trees.is_numeric(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            dtype, weak = leaf.dtype, getattr(leaf, "weak_type", False)
            if not trees.is_key(leaf):
                dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
            arrays[i] = Leaf(paths[i], leaf.shape, dtype, weak, False, None, i)
    return Layout(treedef, arrays, {i: leaf for i, leaf in enumerate(leaves) if i not in arrays})


def state_maker(model: Model) -> Callable[[Any], Any] | None:
    """If the state is a function, that as a function of the key that `init` gets."""
    if not loading.is_function(model.layer.state):
        return None
    # An NNX module's variables are drawn together with its parameters.
    keyed = model.adapted is not None and model.layer.init is not None
    return functools.partial(_make_state, model.layer.state, keyed)


def _make_state(make: Callable[..., Any], keyed: bool, key: Any) -> Any:
    return with_arrays(make(key) if keyed else make())


def with_arrays(state: Any) -> Any:
    """A Python number in a state is traced."""
    trees.check_limits("state", state)
    return jax.tree.map(lambda x: jnp.asarray(x) if type(x) in trees.NUMBERS else x, state)


def _shapes(make: Callable[[Any], Any]) -> tuple[list[Any], Any]:
    """The flat result of `make(key)`, with shapes for its arrays. It runs only if it has to."""
    found = []

    def note(key: Any, context: Callable[[], Any] = contextlib.nullcontext) -> None:
        with context():
            trees.check_limits("params", tree := make(key))
            leaves, treedef = jax.tree.flatten(tree)
        found.append((list(map(_shape, leaves)), treedef))

    key = jax.eval_shape(jax.random.key, 0)
    for context in (contextlib.nullcontext, jax.ensure_compile_time_eval):
        with contextlib.suppress(Exception):  # unless tracing is the cause, it comes again below
            jax.eval_shape(functools.partial(note, context=context), key)
            return found[0]
    note(jax.random.key(0))
    return found[0]


def _shape(leaf: Any) -> Any:
    if isinstance(leaf, Shared):
        return Shared(leaf.name, _shape(leaf.array))
    if not trees.is_numeric(leaf):
        return leaf
    weak = getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=weak)


def _kind(leaf: Leaf) -> str:
    return f"{'trainable' if leaf.trainable else 'frozen'} {leaf.dtype}{list(leaf.shape)}"
