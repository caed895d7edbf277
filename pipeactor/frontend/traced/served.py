"""Functions that stay in the caller, because they do not pickle or would bring weights along.

A stage gets a stand-in. That of a loss or an optimizer asks the caller for a graph, and that of a
callback asks it to make the call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeactor.core import pickling, settings, trees, user_code
from pipeactor.core.signature import Signature, split, split_traced
from pipeactor.frontend.traced.closure_conversion import unfixed_error, with_fixed_rules
from pipeactor.ir import builder
from pipeactor.ir.graph import Graph
from pipeactor.ir.interpreter import typed
from pipeactor.ir.primitives import JIT
from pipeactor.ir.serialization import Kept

Ask = Callable[[Any], Any]
"""Sends a request to the caller, and gives the answer."""

_GRAPHS_KEPT = 16


class TraceRequest(NamedTuple):
    """For the graph of a function, on `(args, kwargs)` of that signature."""

    number: int
    signature: Signature
    settings: dict[str, Any]


class CallRequest(NamedTuple):
    """For the results of a callback. `arrays` are pickled, since they must land on the CPU."""

    number: int
    arrays: bytes


class ServedFunctions(Kept):
    """The caller's side. A function is kept for good, since a compiled program may refer to it."""

    def trace(self, request: TraceRequest) -> tuple[Graph, Signature]:
        """The graph, and the tree that its outputs make."""
        results = []

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = trees.unflatten(request.signature.fill(arrays))
            result, made = split_traced(self[request.number](*args, **kwargs))
            results.append(result)
            return made

        jaxpr, unfixed = with_fixed_rules(flat, request.signature.shapes())
        if unfixed is not None:
            raise unfixed_error(user_code.line_of([unfixed]))
        return builder.from_jaxpr(jaxpr, JIT, mark_remats=True), results[0]

    def call(self, request: CallRequest) -> list[np.ndarray]:
        with jax.default_device("cpu"):
            results = self[request.number](*pickling.loads(request.arrays))
            return list(map(np.asarray, results))


class TracedStandIn:
    """A pure function of pytrees, which computes what the caller's function `number` does."""

    def __init__(self, ask: Ask, number: int) -> None:
        self._ask, self._number = ask, number
        self._fetched = functools.lru_cache(_GRAPHS_KEPT)(self._fetch)

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedStandIn, (self._ask, self._number)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature, arrays = split(trees.flatten((args, kwargs)))
        graph, result = self._fetched(signature)
        made = map(typed, graph(*arrays), (graph.avals[value] for value in graph.outputs))
        return trees.unflatten(result.fill(made))

    def _fetch(self, signature: Signature) -> tuple[Graph, Signature]:
        return self._ask(TraceRequest(self._number, signature, settings.current()))


def callback_stand_in(ask: Ask, number: int) -> Callable[..., Any]:
    return lambda *arrays: ask(CallRequest(number, pickling.dumps(arrays)))
