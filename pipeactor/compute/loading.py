"""Running a layer's `init`, and applying its `trainable` and `specs` options to the leaves."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from pipeactor.compute import fingerprints
from pipeactor.compute.loaded_layer import LeafInfo, flatten_params
from pipeactor.compute.placement import Placement
from pipeactor.core import trees
from pipeactor.core.layer import Layer, Shared, check_tree
from pipeactor.core.sharding import partition_spec, require_axes, spec_of
from pipeactor.core.signature import is_inexact, shape_of
from pipeactor.core.trees import is_numeric
from pipeactor.ir import builder, stored
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import JIT
from pipeactor.ir.sharding import Sharded, declared


@dataclasses.dataclass
class UnplacedParams:
    """A layer's parameters before they go to devices. An array may still be only a shape."""

    leaves: list[Any]
    rebuild: Callable[[list[Any]], Any]
    ties: dict[int, str]
    recipe: Graph | None = None
    """Computes, from the key, the leaves that are only shapes."""

    def arrays(self) -> dict[int, Any]:
        return {
            position: leaf
            for position, leaf in enumerate(self.leaves)
            if is_numeric(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
        }


def is_function(option: Any) -> bool:
    """Whether an option is to be called. A module is callable too, but it is a tree."""
    is_leaf = jax.tree_util.all_leaves([option])
    return callable(option) and (is_leaf or isinstance(option, jax.tree_util.Partial))


def make_params(
    layer: Layer, key: Callable[[], jax.Array], *, postpone: bool = False
) -> UnplacedParams:
    """The layer's own, or those of `init`. With `postpone`, that is only traced if it can be."""
    init = layer.init
    if init is None:
        return _flattened(layer, layer.params)
    if not postpone:
        return _flattened(layer, init(key()))
    found = []

    def traced(key: jax.Array) -> list[Any]:
        made = _flattened(layer, init(key))
        found.append(made)
        tracers = [leaf for leaf in made.leaves if isinstance(leaf, jax.core.Tracer)]
        made.leaves = [shape_of(x) if isinstance(x, jax.core.Tracer) else x for x in made.leaves]
        return tracers

    try:
        recipe = builder.trace(traced, [key()])
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it looks at the key's value
        return _flattened(layer, init(key()))
    return dataclasses.replace(found[0], recipe=recipe)


def _flattened(layer: Layer, params: Any) -> UnplacedParams:
    check_tree("params", params)
    leaves, rebuild = flatten_params(layer, params)
    ties = {position: leaf.name for position, leaf in enumerate(leaves) if isinstance(leaf, Shared)}
    leaves = [leaf.array if isinstance(leaf, Shared) else leaf for leaf in leaves]
    return UnplacedParams(leaves, rebuild, ties)


def describe(index: int, layer: Layer, made: UnplacedParams) -> list[LeafInfo]:
    """The path, type and options of each array."""
    tree, traits = made.rebuild(made.leaves), layer._traits(index)
    if layer.jit:
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
        trainable = per_leaf("trainable", layer.trainable, made)
    else:
        paths, trainable = trees.paths(trees.flatten(tree)), [False] * len(made.leaves)
    if traits.paths is not None:
        paths = list(traits.paths)
    infos = []
    for position, array in made.arrays().items():
        flag, dtype = trainable[position], array.dtype
        if flag is not None and not isinstance(flag, (bool, np.bool_)):
            raise TypeError(f"trainable must hold bools, but has {flag!r} for {paths[position]}")
        if layer.jit and not trees.is_key(array):
            dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
        flag, tie = bool(flag) and is_inexact(array), made.ties.get(position)
        is_constant = position in traits.constants
        infos.append(
            LeafInfo(index, position, paths[position], array.shape, dtype, flag, tie, is_constant)
        )
    return infos


def per_leaf(name: str, option: Any, made: UnplacedParams) -> list[Any]:
    """Spread a prefix tree, or the one that a function gives, over the leaves."""
    params = made.rebuild(made.leaves)
    prefix = option(params) if is_function(option) else option
    trees.check_limits(name, prefix)
    treedef: Any
    values, treedef = jax.tree.flatten(
        prefix, is_leaf=lambda node: node is None or isinstance(node, PartitionSpec)
    )
    try:
        subtrees = treedef.flatten_up_to(params)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a prefix tree of the layer's params: {error}") from None
    return [v for v, tree in zip(values, subtrees, strict=True) for _ in jax.tree.leaves(tree)]


def specs(
    layer: Layer, made: UnplacedParams, infos: Sequence[LeafInfo], mesh: Mapping[str, int]
) -> list[PartitionSpec | None]:
    """For each of `infos`: what `specs` says or else, on several devices, what its array has."""
    if layer.specs is not None:
        found = per_leaf("specs", layer.specs, made)
    elif math.prod(mesh.values()) > 1:
        found = own_specs(made, mesh)
    else:
        return [None] * len(infos)
    for info in infos:
        _check_spec(found[info.position], info, mesh, layer.specs is not None)
    return [found[info.position] for info in infos]


def own_specs(made: UnplacedParams, mesh: Mapping[str, int]) -> list[PartitionSpec | None]:
    """By leaf, the spec of a sharded array, or the one that `init` has put on it."""
    found = [spec_of(getattr(leaf, "sharding", None)) for leaf in made.leaves]
    if (graph := made.recipe) is not None:
        shapes = (i for i, leaf in enumerate(made.leaves) if isinstance(leaf, jax.ShapeDtypeStruct))
        outermost = {v: s for op in graph.ops for v, s in zip(op.outs, declared(op), strict=False)}
        flat = builder.trace(graph, [graph.avals[value] for value in graph.inputs], JIT)
        inside = Sharded(mesh).through(flat).specs
        for position, value, same in zip(shapes, graph.outputs, flat.outputs, strict=True):
            found[position] = outermost.get(value) or inside.get(same, ())
    return [partition_spec(spec) if any(spec) else None for spec in found]


def _check_spec(spec: Any, info: LeafInfo, mesh: Mapping[str, int], is_given: bool) -> None:
    if spec is None:
        return
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"specs must hold PartitionSpecs, but has {spec!r} for {info}")
    who = f"specs gives {spec} for {info}" if is_given else f"{info} is sharded as {spec}"
    if len(spec) > len(info.shape):
        raise ValueError(f"{who}, which has the shape {info.shape}")
    for size, names in zip(info.shape, spec_of(spec), strict=False):
        require_axes(names, mesh, f"{who}, which")
        if size % (devices := math.prod(mesh[name] for name in names)):
            raise ValueError(
                f"{who}, of shape {info.shape}, but the axis {' and '.join(map(repr, names))} has "
                f"{devices} devices, which do not divide {size}"
            )


def fingerprint(made: UnplacedParams, placement: Placement) -> fingerprints.Fingerprint:
    """A summary of the values, by which two processes can tell that they made the same ones."""
    constants = made.recipe.constants.values() if made.recipe else ()
    arrays = (*made.arrays().values(), *constants)
    concrete = (array for array in arrays if not isinstance(array, jax.ShapeDtypeStruct))
    read = stored.values_read(op.eqn for op in made.recipe.ops) if made.recipe else ()
    return fingerprints.of(itertools.chain(concrete, read), placement.device.platform)
