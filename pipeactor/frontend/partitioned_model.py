"""What the runtime gets from either front end: `layer_list.py` or `cut_model.py`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.core.layer import Layer
from pipeactor.core.new_values import GivenTree
from pipeactor.frontend.layer_summary import LayerSummary, layout_of_layers
from pipeactor.frontend.layout import ParamLayout
from pipeactor.frontend.traced.graph_server import ChunkGraphs
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.plan.partition import Partition

Route = Callable[[Any, bool], Mapping[int, Any]]
"""From an input, and whether it is for training, to a tree for each chunk that the caller feeds."""


class TracedLayouts(NamedTuple):
    """The layouts that a front end has found by tracing. Every stage is sent them.

    Attributes:
        params: None if the parameters are known only once the stages have run each `init`.
        state: None unless the layers hold slices of one state. Otherwise each has its own, whole.
    """

    params: ParamLayout | None = None
    state: ParamLayout | None = None

    def param_layout(self, summaries: Sequence[LayerSummary]) -> ParamLayout:
        """The layout of the parameters, once all layers have been loaded."""
        return self.params or layout_of_layers(summaries)


class PartitionedModel(abc.ABC):
    """A model as layers for the stages to load, and the way between those and the user's trees.

    Attributes:
        layers: The user's own, or the chunks of a `Model`.
        edges: Pairs of a sender and a receiver, beyond each chunk's edge to the next.
        graphs: Where the layers get their graphs, if the caller traces for them.
        route_depends_on_cut: Whether an input has to be routed again after a resize.
        variables: The layout of a state that `params()` shows too, as for an NNX module.
        closed_layouts: Those of the weights that the layers hold besides their parameters.
    """

    layers: tuple[Layer, ...]
    route: Route
    edges: Sequence[tuple[int, int]] = ()
    graphs: ChunkGraphs | None = None
    layouts = TracedLayouts()
    route_depends_on_cut = False
    variables: ParamLayout | None = None
    closed_layouts: Sequence[ParamLayout] = ()

    def sent_bytes(self, partition: Partition, stage: int) -> int | None:
        """What a stage sends on for the example, if the front end has traced that."""
        return None

    def portable_layer(self, index: int) -> Layer:
        """A layer as it is to be pickled for a stage in another process."""
        return self.layers[index]

    def portable_config(self, config: TrainConfig) -> TrainConfig:
        """The loss and the optimizer as they are to be pickled for such a stage."""
        return config

    @abc.abstractmethod
    def join_params(self, params: list[Any], states: list[Any]) -> Any:
        """What `params()` gives, from each layer's params and, with `variables`, its state."""

    @abc.abstractmethod
    def join_gradients(self, gradients: list[Any]) -> Any:
        """A tree like the user's parameters, from each layer's gradients."""

    @abc.abstractmethod
    def split_params(self, tree: Any) -> list[GivenTree]:
        """A tree like `params()`, as the tree of each `Layer` or `Model` that the user gave."""

    @abc.abstractmethod
    def static_leaves(self) -> dict[str, Any] | None:
        """The leaves of `params()` that are no arrays, by path. None if only stages know them."""
