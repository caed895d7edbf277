"""The front end for a `Model`, which the caller traces on its example and cuts into chunks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import optax

from pipeactor.compute.keys import Keys
from pipeactor.core import pickling
from pipeactor.core.layer import Layer
from pipeactor.core.new_values import GivenTree
from pipeactor.frontend.cut import cutting
from pipeactor.frontend.nnx import VARIABLES_PATH, Adapted
from pipeactor.frontend.partitioned_model import PartitionedModel, TracedLayouts
from pipeactor.frontend.traced import chunks, closure
from pipeactor.frontend.traced.graph_server import ChunkGraphs, GraphServer
from pipeactor.frontend.traced.routing import Router
from pipeactor.frontend.traced.served import TracedStandIn
from pipeactor.frontend.traced_model import Parts, TracedModel
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.plan.partition import Partition


class CutModel(PartitionedModel):
    """A traced model in chunks, of which each has one of `counts` of its `parts`.

    Attributes:
        example: The example's trace, with each operation assigned to a chunk.
    """

    graphs: ChunkGraphs
    route_depends_on_cut = True

    def __init__(self, traced: TracedModel, parts: Parts, counts: Sequence[int]) -> None:
        self.model, self._traced = traced.model, traced
        positions = [parts.edges[count] for count in itertools.accumulate(counts[:-1])]
        with traced.as_traced():
            self.cut, self.example = cutting.find_cut(traced.trace, parts.options, positions)
            server = GraphServer(self.cut, traced.function, traced.trace, traced.on_mesh)
        self.graphs, self.route = ChunkGraphs(server), Router(self.cut, traced.signatures).route
        self.edges, self.layouts = self.cut.edges, TracedLayouts(self.cut.params, self.cut.state)
        self.closed_layouts = [self.cut.closed]
        self.variables = None if self.model.adapted is None else self.cut.state
        self._portable: tuple[TrainConfig, TrainConfig] | None = None

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:  # type: ignore[override]
        traced = self._traced
        return tuple(chunks.chunks(self.model, self.cut, self.graphs, traced.closed, traced.seed))

    def portable_layer(self, index: int) -> Layer:
        """An `init` that cannot go to the stages runs here, for one chunk at a time."""
        layer, traced, changes = self.layers[index], self._traced, dict[str, Any]()
        with traced.as_traced():
            if isinstance(init := layer.init, chunks.ChunkInit) and traced.keeps_init:
                changes |= {"init": None, "params": init.unsharded(Keys(traced.seed).for_init(0))}
            if callable(layer.state) and not traced.can_send(self.model.layer.state):
                changes["state"] = layer.state()
        return dataclasses.replace(layer, **changes)

    def portable_config(self, config: TrainConfig) -> TrainConfig:
        if self._portable is None or self._portable[0] is not config:
            loss, optimizer = config.objective.loss, config.optimizer
            if not pickling.is_light(loss):
                loss = self._stand_in(loss)
            if not pickling.is_light(optimizer):
                parts = map(self._stand_in, (optimizer.init, optimizer.update))
                optimizer = optax.GradientTransformationExtraArgs(*parts)
            objective = config.objective._replace(loss=loss)
            self._portable = config, config._replace(objective=objective, optimizer=optimizer)
        return self._portable[1]

    def _stand_in(self, fn: Any) -> TracedStandIn:
        """For `fn` as it is now, which is what a stage would have unpickled."""
        assert self.graphs.server is not None
        fixed = closure.snapshot(fn, closure.captured_by(fn), []).fill([])
        return TracedStandIn(self.graphs.ask, self.graphs.server.functions.add(fixed))

    def sent_bytes(self, partition: Partition, stage: int) -> int:
        return sum(
            self.example.program.graph.nbytes(values)
            for (source, target), values in self.example.sent.items()
            if partition.stage_of(source) == stage != partition.stage_of(target)
        )

    def join_params(self, params: list[Any], states: list[Any]) -> Any:
        tree = self.cut.params.join(params)
        if self.variables is None:
            return tree
        return Adapted.variables(tree, self.variables.join([own["arrays"] for own in states]))

    def join_gradients(self, gradients: list[Any]) -> Any:
        return self.cut.params.join(gradients, statics=False)

    def split_params(self, tree: Any) -> list[GivenTree]:
        # As for `nnx.update`, a module's State may hold only some of its variables.
        return [GivenTree("params", tree, partial=self.model.adapted is not None)]

    def static_leaves(self) -> dict[str, Any]:
        found = GivenTree("", self.cut.params.tree({})).rest()
        if self.variables is not None:
            for path, leaf in GivenTree("", self.variables.tree({})).rest().items():
                found[path.removeprefix(VARIABLES_PATH)] = leaf
        return found
