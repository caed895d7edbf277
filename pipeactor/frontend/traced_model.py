"""A `Model` traced on its example, once for all the ways in which it may be cut."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeactor.compute.placement import on_abstract_mesh
from pipeactor.core import pickling, settings, trees
from pipeactor.core.layer import declares
from pipeactor.core.signature import Signature
from pipeactor.frontend.cut import cutting, diagnostics, profile
from pipeactor.frontend.cut.cutting import CutOptions
from pipeactor.frontend.model import Model
from pipeactor.frontend.traced import closure, derivatives, leaf_shapes, precision_checks
from pipeactor.frontend.traced.closure import Closure
from pipeactor.frontend.traced.routing import Signatures
from pipeactor.frontend.traced.tracing import Function, ModelTrace, Role
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.plan.profile import ModelProfile

_CLOSED_OVER_SHARE = 0.02


class Parts(NamedTuple):
    """The smallest parts of a trace that a chunk may have. `edges` are their positions."""

    options: CutOptions
    edges: tuple[int, ...]


class TracedModel:
    """It makes no weights. Raises ValueError if the model cannot be traced.

    Args:
        example: One call's input, or what a step's layers see of a batch.
        mesh: The axes of a stage's mesh, if it has one.
        seed: Decides the key from which a state is drawn.

    Attributes:
        function: The model as it was at this trace, whatever the user changes later.
        closed: The arrays that have been taken out of it.
        settings: JAX's, under which it was traced.
    """

    def __init__(
        self,
        model: Model,
        example: Any,
        *,
        train: bool = False,
        mesh: Mapping[str, int] | None = None,
        seed: int = 0,
    ) -> None:
        self.model, self.train, self.seed, self.mesh = model, train, seed, mesh
        self.settings = settings.current()
        self._parts: dict[tuple[int, bool], Parts] = {}
        self._profiles: dict[tuple[int, ...], ModelProfile] = {}
        layer, flat = model.layer, trees.flatten(example)
        if layer.specs is None and model.adapted and math.prod((mesh or {}).values()) > 1:
            layer = dataclasses.replace(layer, specs=model.adapted.specs)
        with self.on_mesh():
            self._layouts = {Role.PARAM: leaf_shapes.of_params(layer, mesh or {})}
            if (state := leaf_shapes.of_state(model)) is not None:
                self._layouts[Role.STATE] = state
            try:
                self.trace = self._trace(flat, train)
            except Exception as error:
                raise diagnostics.untraceable(error, trees.describe(flat), mesh) from error

    def on_mesh(self) -> contextlib.AbstractContextManager[None]:
        """Lets the model name the mesh's axes, as it can in a stage."""
        return on_abstract_mesh(self.mesh)

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        with settings.applied_to_thread(self.settings), self.on_mesh():
            yield

    def can_send(self, make: Any) -> bool:
        """Whether the stages may run a function that makes the weights or the state.

        It may close over a little, so that one table does not bring all its work to the caller.
        """
        weights = sum(map(trees.nbytes, self._layouts[Role.PARAM].leaves.values()))
        return pickling.is_light(make, max(pickling.LIGHT_BYTES, _CLOSED_OVER_SHARE * weights))

    @functools.cached_property
    def keeps_init(self) -> bool:
        return not self.can_send(self.model.layer.init)

    def parts(self, chunks: int, whole_loss: bool = False) -> Parts:
        """Fine enough for that many chunks, if the model has enough.

        With `whole_loss`, the last part gets all that follows the last layer.
        """
        if (chunks, whole_loss) not in self._parts:
            with self.as_traced():
                options = cutting.cut_options(self.trace, chunks, self.train)
            if whole_loss:
                options.candidates.keep_the_end_whole()
            self._parts[chunks, whole_loss] = Parts(options, options.candidates.edges(chunks))
        return self._parts[chunks, whole_loss]

    def stages(self, wanted: int, per_stage: int, or_fewer: bool, whole_loss: bool = False) -> int:
        """Raises ValueError if it cannot fill them, unless it may take fewer."""
        options = self.parts(wanted * per_stage, whole_loss).options
        count = max(1, min(wanted, options.most_chunks // per_stage)) if or_fewer else wanted
        if count * per_stage > options.most_chunks:
            raise diagnostics.too_few_parts(options.candidates, count, per_stage)
        self._parts.setdefault(
            (count * per_stage, whole_loss), self.parts(wanted * per_stage, whole_loss)
        )
        return count

    def profile(self, parts: Parts, config: TrainConfig | None, targets: Any) -> ModelProfile:
        """With the loss, on the example's `targets` or on some that it takes."""
        layer = self.model.layer
        if (key := (id(parts.options), *parts.edges)) not in self._profiles:
            with self.as_traced():
                found = profile.profile(
                    parts.options.candidates, parts.edges, self.mesh, config, targets, layer.remat
                )
            self._profiles[key] = found._replace(given=layer.init is None or self.keeps_init)
        return self._profiles[key]

    def _trace(self, example: trees.Flat, train: bool) -> ModelTrace:
        fn = self.model.layer.fn
        whole, captured = self._function(Closure(None, [fn]), []), closure.captured_by(fn)
        self.function = whole

        def check_numbers(x: Signature, train: bool) -> None:
            with self.on_mesh():
                ModelTrace(self.function, x, train)

        self.signatures = Signatures(check_numbers)
        x, _ = self.signatures.split(example, train)
        traces = {}

        def check_closure(fn: Closure, weights: list[Any]) -> set[int]:
            def run(arrays: list[Any]) -> None:
                ModelTrace(self._function(Closure(None, [fn.fill(arrays)]), []), x, train)

            trace = ModelTrace(self._function(fn, weights), x, train)
            if staying := _unread(trace) or precision_checks.needing_numpy(trace, weights, run):
                return staying
            if train and weights:
                derivatives.require_no_leak(trace)
            traces[len(weights)] = trace
            return set()

        self.closed = closure.separate(fn, captured, check_closure)
        trace = traces.get(len(self.closed)) or ModelTrace(whole, x, train)
        self.function = self._function(closure.snapshot(fn, captured, self.closed), self.closed)
        if train:
            derivatives.require_fixed_rules(trace, functools.partial(ModelTrace, whole, x, train))
        # A later cut uses this trace, whatever the user has written to their arrays by then.
        own = {
            v: copy.copy(x) for v, x in trace.graph.constants.items() if isinstance(x, np.ndarray)
        }
        trace.graph = dataclasses.replace(trace.graph, constants={**trace.graph.constants, **own})
        return trace

    def _function(self, fn: Closure, weights: list[Any]) -> Function:
        layouts = self._layouts | {Role.CLOSED: leaf_shapes.of_arrays(*jax.tree.flatten(weights))}
        wants_key, wants_train = (declares(self.model.layer, name) for name in ("key", "train"))
        return Function(fn, layouts, wants_key, wants_train, precision_checks.rounded(weights))


def _unread(trace: ModelTrace) -> set[int]:
    """The closed-over arrays that no stage should hold, unless they are too few for another trace.

    They stay in the function, and are constants of any later trace that reads them.
    """
    graph = trace.graph
    ops = graph.ops_for(graph.outputs, effects=True)
    read = {*graph.outputs, *(value for op in ops for value in op.ins)}
    sources = trace.sources.items()
    found = {v: part.leaf for v, (role, part) in sources if role is Role.CLOSED and v not in read}
    return set(found.values()) if graph.nbytes(found) > pickling.LIGHT_BYTES else set()
