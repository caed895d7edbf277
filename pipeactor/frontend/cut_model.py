"""The front end for a `Model`, which the caller traces on its example and cuts into chunks."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from pipeactor.compute.placement import MODEL_AXIS
from pipeactor.core import trees
from pipeactor.core.layer import Layer, declares
from pipeactor.core.new_values import GivenTree
from pipeactor.core.signature import Signature
from pipeactor.frontend.cut import cutting, diagnostics
from pipeactor.frontend.model import Model
from pipeactor.frontend.nnx import VARIABLES_PATH, Adapted
from pipeactor.frontend.partitioned_model import PartitionedModel, TracedLayouts
from pipeactor.frontend.traced import chunks, closure, derivatives, leaf_shapes, precision_checks
from pipeactor.frontend.traced.closure import Closure
from pipeactor.frontend.traced.graph_server import ChunkGraphs, GraphServer
from pipeactor.frontend.traced.routing import Router, Signatures
from pipeactor.frontend.traced.tracing import Function, ModelTrace, Role


class CutModel(PartitionedModel):
    """`model`, cut for `stages` stages of `per_stage` chunks each. It makes no weights.

    Raises ValueError if the model cannot be traced, or cannot fill the stages.

    Args:
        example: One call's input, or what a step's layers see of a batch.
        devices: How many each stage has, on the mesh axis "model".
        seed: Decides the key from which a state is drawn.
        or_fewer: Take as many of the stages as the model can fill.
        whole_loss: The last chunk gets all that follows the last layer.

    Attributes:
        example: The example's trace, with each operation assigned to a chunk.
    """

    graphs: ChunkGraphs
    route_depends_on_cut = True

    def __init__(
        self,
        model: Model,
        example: Any,
        stages: int,
        per_stage: int = 1,
        *,
        train: bool = False,
        devices: int = 1,
        seed: int = 0,
        or_fewer: bool = False,
        whole_loss: bool = False,
    ) -> None:
        self.model, self._devices, self._seed = model, devices, seed
        self._layouts = {Role.PARAM: leaf_shapes.of_params(model.layer)}
        if (state := leaf_shapes.of_state(model)) is not None:
            self._layouts[Role.STATE] = state
        flat = trees.flatten(example)
        with self._mesh():
            try:
                trace = self._trace(flat, train)
            except Exception as error:
                raise diagnostics.untraceable(error, trees.describe(flat)) from error
            options = cutting.cut_options(trace, stages * per_stage, train)
            if whole_loss:
                options.candidates.keep_the_end_whole()
            if or_fewer:
                stages = max(1, min(stages, options.most_chunks // per_stage))
            self.stages, count = stages, stages * per_stage
            self.cut, self.example = cutting.find_cut(trace, options, count, per_stage)
        self.graphs = ChunkGraphs(GraphServer(self.cut, self._snapshot, trace, self._mesh))
        self.route = Router(self.cut, self._signatures).route
        self.edges, self.layouts = self.cut.edges, TracedLayouts(self.cut.params, self.cut.state)
        self.variables = None if model.adapted is None else self.cut.state

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:  # type: ignore[override]
        return tuple(chunks.chunks(self.model, self.cut, self.graphs, self._closed, self._seed))

    def as_it_was(self) -> Model:
        """The model with its function as it was at this cut, for another cut to compute alike."""
        model = copy.copy(self.model)
        model.layer = dataclasses.replace(model.layer, fn=self._snapshot.closure.fill(self._closed))
        return model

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

    def _trace(self, example: trees.Flat, train: bool) -> ModelTrace:
        fn = self.model.layer.fn
        whole, captured = self._function(Closure(None, [fn]), []), closure.captured_by(fn)
        self._snapshot = whole

        def check_numbers(x: Signature, train: bool) -> None:
            with self._mesh():
                ModelTrace(self._snapshot, x, train)

        self._signatures = Signatures(check_numbers)
        x, _ = self._signatures.split(example, train)
        traces = {}

        def check_closure(fn: Closure, weights: list[Any]) -> set[int]:
            def run(arrays: list[Any]) -> None:
                ModelTrace(self._function(Closure(None, [fn.fill(arrays)]), []), x, train)

            trace = ModelTrace(self._function(fn, weights), x, train)
            if staying := precision_checks.needing_numpy(trace, weights, run):
                return staying
            if train and weights:
                derivatives.require_no_leak(trace)
            traces[len(weights)] = trace
            return set()

        self._closed = closure.separate(fn, captured, check_closure)
        trace = traces.get(len(self._closed)) or ModelTrace(whole, x, train)
        self._snapshot = self._function(closure.snapshot(fn, captured, self._closed), self._closed)
        if train:
            derivatives.require_fixed_rules(trace, functools.partial(ModelTrace, whole, x, train))
        return trace

    def _function(self, fn: Closure, weights: list[Any]) -> Function:
        layouts = self._layouts | {Role.CLOSED: leaf_shapes.of_arrays(*jax.tree.flatten(weights))}
        wants_key, wants_train = (declares(self.model.layer, name) for name in ("key", "train"))
        return Function(fn, layouts, wants_key, wants_train, precision_checks.rounded(weights))

    @contextlib.contextmanager
    def _mesh(self) -> Iterator[None]:
        """Lets the model name the mesh's axis, as it can in a stage."""
        if self._devices == 1 and self.model.layer.specs is None:
            yield
            return
        auto = (jax.sharding.AxisType.Auto,)
        mesh = jax.sharding.AbstractMesh((self._devices,), (MODEL_AXIS,), axis_types=auto)
        with jax.sharding.use_abstract_mesh(mesh):
            yield
