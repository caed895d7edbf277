"""The shapes and dtypes of a `Model`'s parameters and state, found without making the arrays."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.compute import loading
from pipeactor.core import trees
from pipeactor.core.layer import Layer, Shared
from pipeactor.frontend.layout import Leaf, ParamLayout, find_originals
from pipeactor.frontend.model import Model
from pipeactor.ir.stored import MissingArrayError


def of_params(layer: Layer, mesh: Mapping[str, int]) -> ParamLayout:
    """Raises ValueError if `trainable` or `specs` do not fit, or if tied leaves disagree."""
    leaves, treedef = jax.tree.flatten(layer.params) if layer.init is None else _shapes(layer.init)
    ties = {i: leaf.name for i, leaf in enumerate(leaves) if isinstance(leaf, Shared)}
    leaves = [leaf.array if isinstance(leaf, Shared) else leaf for leaf in leaves]
    made = loading.UnplacedParams(leaves, treedef.unflatten, ties)
    infos = {info.position: info for info in loading.describe(0, layer, made)}
    if layer.specs is None and layer.init is not None and math.prod(mesh.values()) > 1:
        with contextlib.suppress(Exception):  # what cannot be traced has its arrays here
            made = loading.make_params(
                layer, lambda: jax.eval_shape(jax.random.key, 0), postpone=True
            )
    specs = dict(zip(infos, loading.specs(layer, made, list(infos.values()), mesh), strict=True))
    originals = find_originals(infos, lambda info: f"params{info.path}")
    arrays = {
        i: Leaf.of(info, specs[i], originals[i], None, getattr(leaves[i], "weak_type", False))
        for i, info in infos.items()
    }
    statics = {i: leaf for i, leaf in enumerate(leaves) if i not in arrays}
    return ParamLayout(treedef, arrays, statics)


def of_state(model: Model) -> ParamLayout | None:
    state = model.layer.state
    if state is None:
        return None
    make = state_maker(model)
    return of_arrays(*(jax.tree.flatten(with_arrays(state)) if make is None else _shapes(make)))


def of_arrays(leaves: Sequence[Any], treedef: Any) -> ParamLayout:
    """The layout of leaves that are neither trained nor tied."""
    places = treedef.unflatten(range(len(leaves)))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(places)]
    arrays = {}
    for i, leaf in enumerate(leaves):
        if trees.is_numeric(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            dtype, weak = leaf.dtype, getattr(leaf, "weak_type", False)
            if not trees.is_key(leaf):
                dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
            arrays[i] = Leaf(paths[i], i, leaf.shape, dtype, weak, False, None, i)
    statics = {i: leaf for i, leaf in enumerate(leaves) if i not in arrays}
    return ParamLayout(treedef, arrays, statics)


def state_maker(model: Model) -> Callable[[Any], Any] | None:
    """The function that makes the state from `init`'s key, or None if the state is a tree."""
    if not loading.is_function(model.layer.state):
        return None
    # An NNX module's variables are drawn together with its parameters.
    keyed = model.adapted is not None and model.layer.init is not None
    return functools.partial(_make_state, model.layer.state, keyed)


def _make_state(make: Callable[..., Any], keyed: bool, key: Any) -> Any:
    return with_arrays(make(key) if keyed else make())


def with_arrays(state: Any) -> Any:
    """The state with its Python numbers as arrays, so that they are traced."""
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
        try:
            jax.eval_shape(functools.partial(note, context=context), key)
        except MissingArrayError:  # a plain call would first read all the others
            raise
        except Exception:  # unless tracing is the cause, it comes again below
            continue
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
