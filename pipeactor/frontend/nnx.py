"""A Flax NNX module as a pure function of its parameters and its state.

An NNX module changes itself when it is called, and a layer must not. So the module is taken apart
once, and put together again in every trace. Flax is imported only if the user has imported it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.core import trees
from pipeactor.core.layer import Layer, declares, misplaced_keywords
from pipeactor.core.sharding import partition_spec, spec_of
from pipeactor.ir import forwarding

VARIABLES_PATH = "[0]"
"""Where the variables other than Params are, in the state of `Adapted`."""

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@dataclass(frozen=True, eq=False)
class Adapted:
    """The arguments of a `Layer` that computes what the module does.

    `params` is the `nnx.State` of the Params. `state` is a pair: the `nnx.State` of the module's
    other variables, and the state that the user gave. With `init`, it is a function that makes
    this pair from the key that `init` gets. It is None if there is no state of either kind.
    `specs` are the module's sharding annotations, if it has any.
    """

    fn: Callable[..., Any]
    params: Any
    init: Callable[[jax.Array], Any] | None
    state: Any
    trainable: Any
    specs: Any

    @staticmethod
    def variables(params: Any, state: Any) -> Any:
        """One `nnx.State` for `nnx.update`, with the batch statistics beside the Params.

        Those become JAX arrays, since Flax changes a NumPy array in place, under its other readers.
        """
        return _nnx().merge_state(params, jax.tree.map(_as_jax_array, state[0]))


def adapt(
    fn: Any, params: Any, init: Any, state: Any, trainable: Any, *, warn: bool = True
) -> Adapted | None:
    """Translate the arguments of a `Model`, or give None if they involve no NNX module."""
    if "flax.nnx" not in sys.modules:
        return None
    if isinstance(fn, _nnx().Module):
        if params is not None or init is not None:
            raise ValueError("an NNX module brings its own parameters, so give no params or init")
        if not callable(fn):
            raise TypeError(
                f"{type(fn).__name__} has no __call__; say how to call it: Model(fn, module)"
            )
        fn, params = type(fn).__call__, fn
    if not callable(fn) or (init is not None and (params is not None or not callable(init))):
        return None  # the Model says what is wrong
    init = init and functools.partial(_unsharded, init)
    outline = _outline_of(params, trainable) if init is None else _outline_from(init, trainable)
    if outline is None:
        return None
    if warn and (names := ", ".join(misplaced_keywords(Layer(fn)))):
        logging.getLogger("pipeactor").warning(
            "the model is never given %s; to pass it, write Model(lambda module, x, *, %s: ..., "
            "module)",
            names,
            names,
        )
    call = _Call(fn, outline, has_own_state=state is not None)

    def pair(variables: Any) -> Any:
        return variables, state() if _is_function(state) else state

    def state_from(key: jax.Array | None = None) -> Any:
        return pair(outline.split(init(jax.random.key(0) if key is None else key))[1])

    has_state, options = (
        state is not None or bool(outline.state_paths),
        (outline.mask, outline.specs),
    )
    if init is not None:
        make_state = state_from if has_state else None
        return Adapted(call, None, lambda key: outline.split(init(key))[0], make_state, *options)
    params, variables = outline.split(params)
    if _is_function(state):
        return Adapted(call, params, None, functools.partial(pair, variables), *options)
    return Adapted(call, params, None, pair(variables) if has_state else None, *options)


class _Outline:
    """A module without its arrays: its graph, and which variable plays which part."""

    def __init__(self, module: Any, trainable: Any) -> None:
        nnx = _nnx()
        # A filter by path also matches batch statistics, so only a type makes a variable a weight.
        named = trainable if isinstance(trainable, (list, tuple)) else [trainable]
        self.weight_types = (nnx.Param, *[kind for kind in named if isinstance(kind, type)])
        self.graph, random, params, variables = self._split(module)
        self.state_paths = [path for path, _ in nnx.to_flat_state(variables)]
        self._weight_paths = [path for path, _ in nnx.to_flat_state(params)]
        leaves, self._random_structure = jax.tree.flatten(random)
        self._random_types = [(leaf.shape, leaf.dtype) for leaf in leaves]
        self.mask, self.specs = _mask(trainable, params), _annotations(params)

    def _split(self, module: Any) -> tuple[Any, ...]:
        nnx = _nnx()
        module = nnx.clone(module)
        for part in _modules(module):
            nnx.pop(part, nnx.Intermediate)  # left by an earlier call; `sow` would add to them
        return nnx.split(module, nnx.RngState, self.weight_types, ...)

    def split(self, module: Any) -> tuple[Any, Any]:
        """The weights and the other variables, which later changes to the module do not reach."""
        return jax.tree.map(lambda leaf: leaf, self._split(module)[2:])

    def merge(self, params: Any, variables: Any, key: jax.Array) -> Any:
        """A new module, whose random streams all begin afresh from `key`."""
        random = [
            jax.random.split(jax.random.fold_in(key, index), shape)
            if jnp.issubdtype(dtype, jax.dtypes.prng_key)
            else jnp.zeros(shape, dtype)
            for index, (shape, dtype) in enumerate(self._random_types)
        ]
        streams = jax.tree.unflatten(self._random_structure, random)
        return _nnx().merge(self.graph, streams, params, variables, copy=True)

    def after_call(self, module: Any) -> tuple[dict[Any, Any], Any]:
        """The weights that must not have changed, by path, and the state that it began with."""
        nnx = _nnx()
        found = dict(nnx.to_flat_state(nnx.state(module)))
        for path in self.state_paths:
            if path not in found:
                raise ValueError(f"the call removed the module's variable {_dotted(path)}")
        exempt = _reparametrized(module)
        present = (path for path in self._weight_paths if path in found)
        weights = {path: found[path] for path in present if id(found[path]) not in exempt}
        return weights, nnx.from_flat_state({path: found[path] for path in self.state_paths})


class _Call:
    """The function of the layer: it calls the user's function on a module made for that call."""

    def __init__(self, fn: Callable[..., Any], outline: _Outline, has_own_state: bool) -> None:
        self.fn, self.outline, self.has_own_state = fn, outline, has_own_state
        self.keywords = [name for name in ("key", "train") if declares(Layer(fn), name)]

    def __call__(self, params: Any, x: Any, *, key: Any, train: bool, state: Any = None) -> Any:
        inputs = trees.flatten((x, key, train, state))  # the call may change their containers
        result, weights = self._call(params, x, key, train, state)
        _refuse_writes(params, weights, lambda new: self._call(new, *trees.unflatten(inputs))[1])
        return result

    def _call(self, params: Any, x: Any, key: Any, train: bool, state: Any) -> tuple[Any, Any]:
        variables, own_state = ({}, None) if state is None else state
        module_key, own_key = jax.random.split(key)
        module = self.outline.merge(params, variables, module_key)
        for part in _modules(module):
            # By way of the class, since a module may keep a flag of its own called `eval`.
            (_train_where_unset if train else type(part).eval)(part)
        options = {name: {"key": own_key, "train": train}[name] for name in self.keywords}
        if self.has_own_state:
            result = self.fn(module, x, state=own_state, **options)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise TypeError("a model with state must return (y, new_state)")
            y, own_state = result
        else:
            y = self.fn(module, x, **options)
        weights, variables = self.outline.after_call(module)
        return y if state is None else (y, (variables, own_state)), weights


def _train_where_unset(module: Any) -> None:
    """A layer whose mode is None, as attention's is at first, would refuse to run."""
    for _, node in _nnx().iter_graph(module):
        for flag in ("deterministic", "use_running_average"):
            if isinstance(node, _nnx().Module) and getattr(node, flag, False) is None:
                setattr(node, flag, False)


def _reparametrized(module: Any) -> set[int]:
    """The ids of variables that a Flax layer overwrites with their normalized form in each call."""
    nnx = _nnx()
    kinds = tuple(filter(None, (getattr(nnx, n, None) for n in ("WeightNorm", "SpectralNorm"))))
    wrappers = (node for _, node in nnx.iter_graph(module) if isinstance(node, kinds))
    return {id(node) for each in wrappers for _, node in nnx.iter_graph(each.layer_instance)}


def _refuse_writes(params: Any, after: dict[Any, Any], call: Callable[[Any], Any]) -> None:
    """Raise if `after`, which `call(params)` gives, has other values than `params`."""
    before = dict(_nnx().to_flat_state(params))
    pairs = {path: (jax.tree.leaves(before[path]), jax.tree.leaves(after[path])) for path in after}
    suspects = [path for path, (a, b) in pairs.items() if list(map(id, a)) != list(map(id, b))]
    if not suspects:
        return

    # A transformation such as `nnx.scan` writes back every variable, so only a trace can tell.
    def changed(arrays: list[Any]) -> list[Any]:
        new = dict(zip(map(id, old), arrays, strict=True))
        weights = call(jax.tree.map(lambda leaf: new.get(id(leaf), leaf), params))
        return [leaf for path in suspects for leaf in arrays_of(weights[path])]

    def arrays_of(variable: Any) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(variable) if trees.is_numeric(leaf)]

    owners = [path for path in suspects for _ in arrays_of(before[path])]
    old = [leaf for path in suspects for leaf in arrays_of(before[path])]
    origins = forwarding.forwarded(jax.make_jaxpr(changed)(old))
    for path, leaf, origin in itertools.zip_longest(owners, old, origins):
        if origin is None or old[origin] is not leaf:
            raise ValueError(
                f"the call writes to the parameter {_dotted(path or suspects[0])}, which only the "
                "optimizer can change. To keep such a value, as for a moving average, make it an "
                "nnx.Variable or an nnx.BatchStat. To change it for one call, call nnx.clone first"
            )


def _unsharded(init: Callable[[jax.Array], Any], key: jax.Array) -> Any:
    """Flax would shard an annotated variable at once, and so need a mesh wherever it is traced."""
    with getattr(_nnx(), "use_eager_sharding", contextlib.nullcontext)(False):
        return init(key)


def _annotations(params: Any) -> Any:
    """As `specs`. A variable without any keeps the spec that its array has."""

    def spec(leaf: Any, annotated: Any) -> Any:
        own = getattr(leaf, "sharding", None) if not isinstance(leaf, jax.core.Tracer) else None
        return partition_spec(spec_of(annotated) or spec_of(own))

    annotated = jax.tree.leaves(
        _nnx().get_partition_spec(params), is_leaf=lambda node: node is None
    )
    leaves, treedef = jax.tree.flatten(params)
    if len(annotated) != len(leaves) or not any(map(spec_of, annotated)):
        return None
    return jax.tree.unflatten(treedef, map(spec, leaves, annotated))


def _as_jax_array(leaf: Any) -> Any:
    return jnp.asarray(leaf) if trees.is_numeric(leaf) else leaf


def _outline_of(tree: Any, trainable: Any) -> _Outline | None:
    return _Outline(tree, trainable) if _modules(tree) else None


def _outline_from(init: Callable[[jax.Array], Any], trainable: Any) -> _Outline | None:
    """Only a trace shows whether `init` builds a module. It computes no weights."""
    found: list[_Outline | None] = []

    def build() -> None:
        try:
            tree = init(jax.random.key(0))
        except _NEEDS_VALUES:
            raise
        except Exception:
            tree = None  # it is reported at the start, as it is without Flax
        found.append(_outline_of(tree, trainable))

    try:
        jax.eval_shape(build)
    except _NEEDS_VALUES:
        build()
    return found[0]


def _modules(tree: Any) -> list[Any]:
    """The outermost modules in a tree."""
    module = _nnx().Module
    trees.check_limits("params", tree, (module,))
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module))
    return [leaf for leaf in leaves if isinstance(leaf, module)]


def _is_function(option: Any) -> bool:
    is_leaf = jax.tree_util.all_leaves([option])
    return callable(option) and (is_leaf or isinstance(option, jax.tree_util.Partial))


def _mask(trainable: Any, params: Any) -> Any:
    """`trainable` as a `Layer` takes it. A filter, or bools by attribute, is asked about each."""
    nnx = _nnx()
    trees.check_limits("trainable", trainable)
    if isinstance(trainable, (bool, nnx.State)) or _takes_one_argument(trainable):
        return trainable
    if all(isinstance(leaf, bool) for leaf in jax.tree.leaves(trainable)):
        return nnx.map_state(lambda path, _: _flag_at(trainable, path), params)
    try:
        picks = nnx.filterlib.to_predicate(trainable)
    except (TypeError, ValueError):
        raise TypeError(f"trainable must be an NNX filter or bools, not {trainable!r}") from None
    return nnx.map_state(lambda path, variable: bool(picks(path, variable)), params)


def _flag_at(flags: Any, path: tuple[Any, ...]) -> bool:
    for name in path:
        if flags is None or isinstance(flags, bool):
            break
        try:
            flags = flags[name]
        except (LookupError, TypeError):
            raise ValueError(f"trainable has no entry for {_dotted(path)}") from None
    return bool(flags)


def _takes_one_argument(option: Any) -> bool:
    """As a function of the params does. A filter is a type, or takes a path and a variable."""
    try:
        inspect.signature(option).bind(None)
    except (TypeError, ValueError):
        return False
    return not isinstance(option, type)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _nnx() -> Any:
    from flax import nnx

    return nnx
