"""A rank's share of the model, and inference on it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import jax

from pipeactor.compute import segments
from pipeactor.compute.catalog import Catalog, Entry
from pipeactor.compute.keys import Keys
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import CompileContext
from pipeactor.compute.segments import Call, Update
from pipeactor.compute.weights import Weights
from pipeactor.core import pickling
from pipeactor.core.layer import Layer
from pipeactor.core.trees import Flat
from pipeactor.protocol.messages import CALLER, Done, Infer, Load, Params, Release, Share
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.shared_memory import Block, SharedMemoryPool
from pipeactor.worker import ties
from pipeactor.worker.session import Outgoing, Session, done

logger = logging.getLogger("pipeactor")

_SIGNATURES_BEFORE_WARNING = 12


class StageModel:
    """The model is cut into chunks: chunk i has the layers from `bounds[i]` to `bounds[i + 1]`."""

    catalog: Catalog

    def __init__(
        self, session: Session, load: Load, layers: Mapping[int, Layer], placement: Placement
    ) -> None:
        self.chunk_stages, bounds = load.chunk_stages, load.bounds
        self.layer_stages = [
            stage for i, stage in enumerate(self.chunk_stages) for _ in range(*bounds[i : i + 2])
        ]
        self.keys = Keys(load.seed)
        self.context = CompileContext(
            placement,
            compiling=lambda: session.recorder.span("compile"),
            on_new_signature=self._on_new_signature,
            unify=session.barrier.unify,
        )
        copies = session.topology.replicas * session.topology.shards
        compare = copies > 1 or load.compare_inits
        self.weights = Weights(layers, self.keys, placement, compare=compare)
        self.layers = {
            chunk: [self.weights.layers[i] for i in range(*bounds[chunk : chunk + 2])]
            for chunk, stage in enumerate(self.chunk_stages)
            if stage == session.stage
        }
        self.segments = {
            chunk: segments.segments(layers, self.weights, self.context)
            for chunk, layers in self.layers.items()
        }
        self.sequences: dict[int, dict[int, Flat]] = {}
        self._wants_key = any(loaded.wants_key for loaded in self.weights.layers.values())
        self.pool: SharedMemoryPool | None = None
        self._warned = False

    def _on_new_signature(self, where: str, count: int) -> None:
        if count >= _SIGNATURES_BEFORE_WARNING and not self._warned:
            self._warned = True
            logger.warning(
                "%s has compiled %d times, once for each new shape, dtype or static value. Pad "
                "inputs to a few fixed sizes, and keep strings that change out of jitted layers",
                where.removeprefix("one of "),
                count,
            )

    def entries(self) -> dict[int, Entry]:
        """What the other ranks must know about the layers here."""
        return {
            index: Entry(
                loaded.infos,
                loaded.only({i.position: i for i in loaded.infos if i.trainable})
                if loaded.jit
                else None,
                loaded.jit,
            )
            for index, loaded in self.weights.layers.items()
        }

    def link(self, session: Session, entries: list[Entry]) -> None:
        self.catalog = Catalog(entries, self.layer_stages)
        ties.share_values(session, self.catalog, self.weights, list(self.catalog.ties))

    def infer(self, session: Session, request: Infer, payload: Payload) -> Outgoing | None:
        chunk = request.chunk
        with session.recorder.span("forward", piece=chunk, request=request.id):
            if chunk == 0:
                payload.block = self._block(request.input_block)
            x = session.comm.unpack(payload, for_jit=self.layers[chunk][0].jit)
            call = self._call(request)
            while chunk in self.segments:
                for segment in self.segments[chunk]:
                    x = segment(x, call)
                chunk += 1
            # A program's results are ours alone; a plain layer may reuse its buffers.
            ours = self.layers[chunk - 1][-1].jit
            if chunk == len(self.chunk_stages):
                if session.shard:  # they all have the same result
                    return None
                result = payloads.pack(x, borrow=ours, block=self._block(request.result_block))
                return Outgoing(CALLER, Done(request.id), result)
            payload = session.comm.pack(x, borrow=ours)
        return Outgoing(self.rank_of(session, chunk), request._replace(chunk=chunk), payload)

    def share(self, session: Session, request: Share, _: Any) -> Outgoing:
        with contextlib.suppress(OSError):
            self.pool = self.pool or SharedMemoryPool(request.path)
        return done(request, self.pool is not None)

    def _block(self, number: int | None) -> Block | None:
        return None if number is None or self.pool is None else self.pool.block(number)

    def _call(self, request: Infer) -> Call:
        key = None
        if self._wants_key and request.key is None:
            key = self.keys.for_call(request.call)
        elif self._wants_key:
            data, impl = pickling.loads(request.key)
            key = jax.random.wrap_key_data(data, impl=impl)
        if request.sequence is None:
            return Call(self.weights.states, key, False, Update.DROP)
        if request.sequence not in self.sequences:
            self.sequences[request.sequence] = {
                index: segments.private_copy(state, self.context)
                for index, state in self.weights.states.items()
            }
        return Call(self.sequences[request.sequence], key, False, Update.IN_PLACE)

    def release(self, session: Session, request: Release, _: Any) -> Outgoing:
        chunk = request.chunk
        while chunk in self.segments:
            chunk += 1
        if chunk > max(self.segments):  # else a call may yet come back to a later chunk here
            self.sequences.pop(request.sequence, None)
        if chunk == len(self.chunk_stages):
            return done(request)
        return Outgoing(self.rank_of(session, chunk), request._replace(chunk=chunk))

    def params(self, session: Session, request: Params, _: Any) -> Outgoing:
        params = self.weights.params()
        return done(request, params if session.shard == 0 else {})

    def rank_of(self, session: Session, chunk: int) -> int:
        return session.stage_ranks[self.chunk_stages[chunk]]
