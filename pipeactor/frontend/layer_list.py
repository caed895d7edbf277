"""The front end for a list of layers, which is partitioned as the user wrote it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pipeactor.core.layer import Layer
from pipeactor.core.new_values import GivenTree
from pipeactor.frontend.partitioned_model import PartitionedModel


class LayerList(PartitionedModel):
    """The caller neither traces these layers nor runs their `init`."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers, self.route = tuple(layers), _to_first_chunk

    def join_params(self, params: list[Any], states: list[Any]) -> list[Any]:
        return params

    def join_gradients(self, gradients: list[Any]) -> list[Any]:
        return gradients

    def split_params(self, tree: Any) -> list[GivenTree]:
        count = len(self.layers)
        tree = [None] * count if tree is None else tree
        if not isinstance(tree, (list, tuple)):
            kind = type(tree).__name__
            raise TypeError(f"params must be a list with an entry for each layer, not {kind}")
        if len(tree) != count:
            raise ValueError(f"params has {len(tree)} entries, but there are {count} layers")
        return [
            GivenTree(f"params[{index}]", tree[index], jit=layer.jit)
            for index, layer in enumerate(self.layers)
        ]

    def static_leaves(self) -> None:
        return None


def _to_first_chunk(x: Any, train: bool) -> dict[int, Any]:
    return {0: x}
