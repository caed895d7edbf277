"""Traces and cuts a `Model` in the caller, once for each kind of input, and serves the stages.

A stage asks for its chunk's graph when it first compiles for an input. Only it knows all that the
trace depends on: a call's key and the state may have changed their types on the way there.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pipeactor.core import pickling, settings
from pipeactor.frontend.cut.assignment import ChunkAssignment
from pipeactor.frontend.cut.cut import Cut
from pipeactor.frontend.traced import chunk_state, derivatives, precision_checks, served
from pipeactor.frontend.traced.chunk_graph import ChunkGraph, chunk_graph
from pipeactor.frontend.traced.routing import Header
from pipeactor.frontend.traced.tracing import Function, ModelTrace
from pipeactor.ir import serialization

_TRACES_KEPT = 16


class CallType(NamedTuple):
    """All that a trace depends on, apart from JAX's settings.

    Attributes:
        header: The input's encoded `Header`, or None if it is like the example.
        key: The shape and dtype of the key, if the model takes one.
        state: The "types" of the chunks' state, if there is one.
    """

    header: str | None
    train: bool
    key: jax.ShapeDtypeStruct | None
    state: str | None


class _ChunkRequest(NamedTuple):
    chunk: int
    call: CallType
    settings: dict[str, Any]


class GraphServer:
    """The caller's traces of a model, under its `cut`. Any thread may ask for them.

    Args:
        example: The trace that the cut was made from, under the present settings.
        mesh: Gives the context in which the model may name the stages' mesh.

    Attributes:
        functions: The user's other functions for which the stages have only stand-ins.
    """

    def __init__(
        self,
        cut: Cut,
        function: Function,
        example: ModelTrace,
        mesh: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._cut, self._example, self._mesh = cut, example, mesh
        self._settings, self._locks = settings.current(), (threading.Lock(), threading.Lock())
        self._assignment = functools.lru_cache(_TRACES_KEPT)(self._assign)
        self._function, state, self.functions = function, cut.state, served.ServedFunctions()
        key = jax.eval_shape(jax.random.key, 0) if function.wants_key else None
        self._example_type = CallType(
            None,
            cut.wants_train and cut.hints.train,
            None if key is None else jax.ShapeDtypeStruct(key.shape, key.dtype),
            chunk_state.write_types(x.abstract for x in state.leaves.values()) if state else None,
        )

    def answer(self, request: bytes, shared: serialization.Kept | None = None) -> bytes:
        """What `ChunkGraphs` has asked for, serialized. A stage in this process gives `shared`."""
        asked = pickling.loads(request)
        if isinstance(asked, served.CallRequest):
            return pickling.dumps(self.functions.call(asked))
        theirs, is_chunk = asked.settings, isinstance(asked, _ChunkRequest)
        changed = frozenset((k, v) for k, v in theirs.items() if self._settings.get(k, v) != v)
        # A trace that does not end must not keep a replacement stage from the example's graph.
        lock = self._locks[is_chunk and asked.call == self._example_type and not changed]
        with lock, settings.applied_to_thread(theirs), self._mesh():
            found = (
                chunk_graph(self._cut, self._assignment(asked.call, changed), asked.chunk)
                if is_chunk
                else self.functions.trace(asked)
            )
            kept = self.functions if shared is None else shared
            return serialization.dumps(found, kept, same_process=shared is not None)

    def _assign(self, call: CallType, changed_settings: frozenset[Any]) -> ChunkAssignment:
        cut, trace = self._cut, self._example
        header = Header.of(cut, cut.example) if call.header is None else Header.decode(call.header)
        if call != self._example_type or changed_settings:
            types = cut.state and call.state and chunk_state.read_types(cut.state, call.state)
            again = functools.partial(
                ModelTrace, self._function, header.x, call.train, call.key, types or None
            )
            precision_checks.require_no_rounding(trace := again())
            if cut.hints.train and call.train == self._example_type.train:
                derivatives.require_fixed_rules(trace, again)
        cut = cut.with_state_at(chunk_state.read_moved(call.state))
        return ChunkAssignment(cut, trace, header.deliveries, may_move=not call.train)


class ChunkGraphs:
    """A stage's source of graphs. Pickled, it leaves the `server` and the model's function behind.

    Attributes:
        ask_caller: A stage in a process of its own sets it, to reach `GraphServer.answer`.
    """

    ask_caller: Callable[[bytes], bytes]

    def __init__(self, server: GraphServer | None) -> None:
        self.server = server
        self._fetched = functools.lru_cache(_TRACES_KEPT)(self._fetch)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkGraphs, (None,)

    def get(self, index: int, call: CallType) -> ChunkGraph:
        # Stages that are threads share this object, but each has its own devices.
        return self._fetched(index, call, threading.get_ident())

    def ask(self, request: Any) -> Any:
        pickled = pickling.dumps(request)
        if self.server is None:
            stand_in = functools.partial(served.callback_stand_in, self.ask)
            return serialization.loads(self.ask_caller(pickled), stand_in)
        shared = serialization.Kept()
        return serialization.loads(self.server.answer(pickled, shared), shared.__getitem__)

    def _fetch(self, index: int, call: CallType, _: int) -> ChunkGraph:
        return self.ask(_ChunkRequest(index, call, settings.current()))
