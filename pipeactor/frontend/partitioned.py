"""A model in the caller's process: traced on its example, and cut."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax

from pipeactor.compute.placement import MODEL_AXIS
from pipeactor.core import trees
from pipeactor.core.layer import declares
from pipeactor.core.signature import Signature
from pipeactor.frontend import chunks, closure, derivatives, leaf_shapes, numpy_work
from pipeactor.frontend.closure import Closure
from pipeactor.frontend.cut import cutting, diagnostics
from pipeactor.frontend.model import Model
from pipeactor.frontend.routing import Router, Signatures
from pipeactor.frontend.tracing import Function, ModelTrace, Role


class CutModel:
    """`model`, cut for `stages` stages of `per_stage` chunks each. It makes no weights.

    Raises ValueError if the model cannot be traced, or cannot fill the stages.

    Args:
        example: One call's input, or what a step's layers see of a batch.
        devices: How many each stage has, on the mesh axis "model".
        or_fewer: Take as many of the stages as the model can fill.
        whole_loss: The last chunk gets all that follows the last layer.

    Attributes:
        example: The example under the cut.
        route: `route(x, train)` gives the tree to send to each chunk that the caller feeds.
    """

    def __init__(
        self,
        model: Model,
        example: Any,
        stages: int,
        per_stage: int = 1,
        *,
        train: bool = False,
        devices: int = 1,
        or_fewer: bool = False,
        whole_loss: bool = False,
    ) -> None:
        self.model, self._devices = model, devices
        self._layouts = {Role.PARAM: leaf_shapes.of_params(model.layer)}
        if (state := leaf_shapes.of_state(model)) is not None:
            self._layouts[Role.STATE] = state
        flat = trees.flatten(example)
        with self._mesh():
            try:
                trace = self._trace(flat, train)
            except Exception as error:
                raise diagnostics.untraceable(error, trees.describe(flat)) from error
            survey = cutting.survey(trace, stages * per_stage, train)
            if whole_loss:
                survey.candidates.keep_the_end_whole()
            if or_fewer:
                stages = max(1, min(stages, survey.most_chunks // per_stage))
            self.stages, count = stages, stages * per_stage
            self.cut, self.example = cutting.find_cut(trace, survey, count, per_stage)
        self.route = Router(self.cut, self._signatures).route

    def chunks(self, seed: int) -> list[chunks.Chunk]:
        return chunks.chunks(self.model, self.cut, self._closed, seed)

    def _trace(self, example: trees.Flat, train: bool) -> ModelTrace:
        whole = self._function(Closure(None, [self.model.layer.fn]), [])

        def check_numbers(x: Signature, train: bool) -> None:
            with self._mesh():
                ModelTrace(whole, x, train)

        self._signatures = Signatures(check_numbers)
        x, _ = self._signatures.split(example, train)
        traces = {}

        def check_closure(fn: Closure, weights: list[Any]) -> set[int]:
            def run(arrays: list[Any]) -> None:
                ModelTrace(self._function(Closure(None, [fn.fill(arrays)]), []), x, train)

            trace = ModelTrace(self._function(fn, weights), x, train)
            if staying := numpy_work.needing_numpy(trace, weights, run):
                return staying
            if train and weights:
                derivatives.require_no_leak(trace)
            traces[len(weights)] = trace
            return set()

        _, self._closed = closure.separate(self.model.layer.fn, check_closure)
        trace = traces.get(len(self._closed)) or ModelTrace(whole, x, train)
        if train:
            derivatives.require_fixed_rules(trace, functools.partial(ModelTrace, whole, x, train))
        return trace

    def _function(self, fn: Closure, weights: list[Any]) -> Function:
        layouts = self._layouts | {Role.CLOSED: leaf_shapes.of_arrays(*jax.tree.flatten(weights))}
        wants_key, wants_train = (declares(self.model.layer, name) for name in ("key", "train"))
        return Function(fn, layouts, wants_key, wants_train, numpy_work.rounded(weights))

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
