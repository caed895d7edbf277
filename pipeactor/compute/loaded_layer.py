"""A layer in the process that owns it: how it is called, and where its arrays are kept."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from pipeactor.compute import keys
from pipeactor.core import layer as layer_module
from pipeactor.core import trees
from pipeactor.core.failure import blame
from pipeactor.core.layer import Layer
from pipeactor.core.signature import split_traced
from pipeactor.ir.remat.blocks import always

_MUTATED = (
    "the layer changed its params, which no other process would see. Keep what changes (batch "
    "statistics, caches, counters) in Layer(state=...), and return it: fn(params, x, state=state) "
    "-> (y, new_state)"
)
_SIGNATURE = (
    "A layer is called as fn(params, x), even if it has no params. It gets key and train if it "
    "declares them after a *, and state= if the Layer has a state."
)


@dataclass(frozen=True)
class LeafInfo:
    """An array among a layer's parameters. `position` counts all leaves, arrays or not."""

    layer: int
    position: int
    path: str
    shape: tuple[int, ...]
    dtype: Any
    trainable: bool
    tie: str | None
    is_constant: bool = False

    @property
    def is_weight(self) -> bool:
        """Whether it is a layer's weight, and not a scalar such as a temperature, or a constant."""
        return math.prod(self.shape) > 1 and not self.is_constant

    @property
    def takes_maximum(self) -> bool:
        """Whether its "gradient" is a new fp8 scale of Flax's, of which the largest counts."""
        return "_overwrite_with_gradient" in self.path

    def __str__(self) -> str:
        return f"params{self.path} of layer {self.layer}"


def flatten_params(layer: Layer, params: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves, and how to put such leaves together again. Plain Python keeps dict order."""
    if layer.jit:
        leaves, treedef = jax.tree.flatten(params)
        return leaves, lambda new: jax.tree.unflatten(treedef, new)
    skeleton, leaves = trees.flatten(params)
    return leaves, lambda new: trees.unflatten(trees.Flat(skeleton, new))


class LoadedLayer:
    """A layer whose parameters have been made.

    `slots` maps each array's position among the leaves to its slot in the rank's weights.
    """

    def __init__(
        self,
        index: int,
        layer: Layer,
        leaves: Sequence[Any],
        rebuild: Callable[[list[Any]], Any],
        infos: Sequence[LeafInfo],
        slots: Mapping[int, int],
    ) -> None:
        traits = layer._traits(index)
        self.index, self.where = index, traits.name
        self.fn, self.jit, self.remat = layer.fn, layer.jit, layer.remat
        self.key_index, self.rules_checked = traits.key_index, traits.rules_checked
        self.has_state = layer.state is not None
        self.wants_key = layer_module.declares(layer, "key")
        self.wants_train = layer_module.declares(layer, "train")
        self.infos, self.slots, self.rebuild = infos, slots, rebuild
        self._statics = [None if i in slots else leaf for i, leaf in enumerate(leaves)]

    def params(self, arrays: Mapping[int, Any] | Sequence[Any]) -> Any:
        """The layer's tree, given the arrays by slot."""
        return self.rebuild(self._leaves(arrays))

    def only(self, by_position: Mapping[int, Any]) -> Any:
        """The layer's tree with these leaves, and None everywhere else."""
        return self.rebuild([by_position.get(i) for i in range(len(self._statics))])

    def _leaves(self, arrays: Mapping[int, Any] | Sequence[Any]) -> list[Any]:
        leaves = list(self._statics)
        for position, slot in self.slots.items():
            leaves[position] = arrays[slot]
        return leaves

    def call(self, arrays: Any, x: Any, state: Any, key: Any, train: bool) -> tuple[Any, Any]:
        """Run the layer, and give `(y, new_state)`. `key` is that of the request or microbatch."""
        options = {"state": state} if self.has_state else {}
        if self.wants_key:
            options["key"] = keys.for_layer(key, self.key_index)
        if self.wants_train:
            options["train"] = train
        params = self.params(arrays)
        flatten = jax.tree.flatten if self.jit else lambda tree: trees.flatten(tree)[::-1]
        before, structure = flatten(params)
        try:
            result = self.fn(params, x, **options)
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note(f"If that array is a parameter: {_MUTATED}")
            raise
        except TypeError as error:
            if not _takes(self.fn, options):
                error.add_note(_SIGNATURE)
            elif inspect.isfunction(params):
                error.add_note("The layer's params is a function. Was it meant as init=?")
            raise
        after, new_structure = flatten(params)
        if new_structure != structure or any(
            a is not b for a, b in zip(before, after, strict=True)
        ):
            raise ValueError(_MUTATED)
        if not self.has_state:
            return result, None
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"a layer with state must return (y, new_state), not {trees.describe_leaf(result)}"
            )
        return result

    def trace(self, arrays: Any, x: Any, state: Any, key: Any, train: bool) -> tuple[Any, Any]:
        """`call` inside a trace. Its results get the types that sending them on would give."""
        signatures = []

        def run() -> list[Any]:
            signature, results = split_traced(self.call(arrays, x, state, key, train))
            signatures.append(signature)
            return results

        with blame(self.where, self.index):
            results = jax.checkpoint(run, policy=always)() if self.remat and train else run()
            return trees.unflatten(signatures[-1].fill(results))


def _takes(fn: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(fn).bind(None, None, **options)
    except TypeError:
        return False
    except ValueError:  # some built-ins have no signature
        pass
    return True
