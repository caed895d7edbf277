"""What a stage reports of each layer that it has loaded, and the layout that the reports give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pipeactor.compute.loaded_layer import LeafInfo
from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.frontend.layout import Leaf, ParamLayout, Part, find_originals


class LayerSummary(NamedTuple):
    """A loaded layer, without its function and its values.

    Attributes:
        name: What messages call it.
        infos, specs: The description and the `PartitionSpec` of each of its arrays.
        tree: Its params, with the infos for the arrays and None for the rest. None unless `jit`.
    """

    name: str
    jit: bool
    infos: Sequence[LeafInfo] = ()
    specs: Sequence[Any] = ()
    tree: Any = None
    state_bytes: int = 0


def summarize(weights: Weights, index: int) -> LayerSummary:
    loaded = weights.layers[index]
    specs = [getattr(weights.shardings[slot], "spec", None) for slot in loaded.slots.values()]
    tree = loaded.only({info.position: info for info in loaded.infos}) if loaded.jit else None
    state = weights.states[index].leaves if index in weights.states else ()
    nbytes = sum(trees.nbytes(leaf) for leaf in state if trees.is_numeric(leaf))
    return LayerSummary(loaded.where, loaded.jit, loaded.infos, specs, tree, nbytes)


def layout_of_layers(summaries: Sequence[LayerSummary]) -> ParamLayout:
    """The layout of a list of layers. Raises ValueError if tied leaves disagree."""
    jitted, treedef = jax.tree.flatten([summary.tree for summary in summaries])
    plain = [info for summary in summaries if not summary.jit for info in summary.infos]
    numbers = {info: number for number, info in enumerate([*jitted, *plain])}
    infos = {numbers[info]: info for summary in summaries for info in summary.infos}
    originals = find_originals(infos, str)
    specs = [spec for summary in summaries for spec in summary.specs]
    leaves = {
        number: Leaf.of(info, spec, originals[number], info.layer)
        for (number, info), spec in zip(infos.items(), specs, strict=True)
    }
    parts = tuple(
        tuple(Part(originals[numbers[info]]) for info in summary.infos) for summary in summaries
    )
    return ParamLayout(treedef, leaves, {}, parts, tuple(summary.name for summary in summaries))


def require_differentiable(summaries: Sequence[LayerSummary]) -> None:
    """Raises ValueError if a gradient would have to pass through a layer with `jit=False`."""
    first = None
    for index, summary in enumerate(summaries):
        if first is not None and not summary.jit:
            raise ValueError(
                f"layer {index} has jit=False, so it is not differentiated, but it comes after "
                f"the trainable layer {first}; move it before that, or into your own code"
            )
        if first is None and any(info.trainable for info in summary.infos):
            first = index
