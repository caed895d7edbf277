"""A rank's share of the model, and inference on it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import jax

from pipeactor import pickling
from pipeactor.comm import parcel as parcels
from pipeactor.comm.arena import Arena, Room
from pipeactor.comm.messages import CALLER, Done, Infer, Load, Params, Release, Share
from pipeactor.comm.parcel import Parcel
from pipeactor.compute import segments
from pipeactor.compute.catalog import Catalog, Entry
from pipeactor.compute.keys import Keys
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import Machine
from pipeactor.compute.segments import Call, Update
from pipeactor.compute.weights import Weights
from pipeactor.layer import Layer
from pipeactor.stage import ties
from pipeactor.stage.session import Outgoing, Session, done
from pipeactor.trees import Flat

logger = logging.getLogger("pipeactor")

_SIGNATURES_BEFORE_WARNING = 12


class Model:
    """The model is cut into pieces: piece i has the layers from `bounds[i]` to `bounds[i + 1]`."""

    catalog: Catalog

    def __init__(
        self, session: Session, load: Load, layers: Mapping[int, Layer], placement: Placement
    ) -> None:
        self.piece_stages, bounds = load.piece_stages, load.bounds
        self.layer_stages = [
            stage for i, stage in enumerate(self.piece_stages) for _ in range(*bounds[i : i + 2])
        ]
        self.keys = Keys(load.seed)
        self.machine = Machine(
            placement,
            compiling=lambda: session.recorder.span("compile"),
            on_new_signature=self._on_new_signature,
            unify=session.lockstep.unify,
        )
        copies = session.topology.replicas * session.topology.shards
        compare = copies > 1 or load.compare_inits
        self.weights = Weights(layers, self.keys, placement, compare=compare)
        self.residents = {
            piece: [self.weights.residents[i] for i in range(*bounds[piece : piece + 2])]
            for piece, stage in enumerate(self.piece_stages)
            if stage == session.stage
        }
        self.segments = {
            piece: segments.segments(residents, self.weights, self.machine)
            for piece, residents in self.residents.items()
        }
        self.sequences: dict[int, dict[int, Flat]] = {}
        self._wants_key = any(resident.wants_key for resident in self.weights.residents.values())
        self.arena: Arena | None = None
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
                resident.infos,
                resident.only({i.position: i for i in resident.infos if i.trainable})
                if resident.jit
                else None,
                resident.jit,
            )
            for index, resident in self.weights.residents.items()
        }

    def link(self, session: Session, entries: list[Entry]) -> None:
        self.catalog = Catalog(entries, self.layer_stages)
        ties.share_values(session, self.catalog, self.weights, list(self.catalog.ties))

    def infer(self, session: Session, request: Infer, parcel: Parcel) -> Outgoing | None:
        piece = request.piece
        with session.recorder.span("forward", piece=piece, request=request.id):
            if piece == 0:
                parcel.room = self._room(request.input_room)
            x = session.post.unpack(parcel, for_jit=self.residents[piece][0].jit)
            call = self._call(request)
            while piece in self.segments:
                for segment in self.segments[piece]:
                    x = segment(x, call)
                piece += 1
            # A program's results are ours alone; a plain layer may reuse its buffers.
            ours = self.residents[piece - 1][-1].jit
            if piece == len(self.piece_stages):
                if session.shard:  # they all have the same result
                    return None
                result = parcels.pack(x, borrow=ours, room=self._room(request.result_room))
                return Outgoing(CALLER, Done(request.id), result)
            parcel = session.post.pack(x, borrow=ours)
        return Outgoing(self.rank_of(session, piece), request._replace(piece=piece), parcel)

    def share(self, session: Session, request: Share, _: Any) -> Outgoing:
        with contextlib.suppress(OSError):
            self.arena = self.arena or Arena(request.path)
        return done(request, self.arena is not None)

    def _room(self, number: int | None) -> Room | None:
        return None if number is None or self.arena is None else self.arena.room(number)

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
                index: segments.private_copy(state, self.machine)
                for index, state in self.weights.states.items()
            }
        return Call(self.sequences[request.sequence], key, False, Update.IN_PLACE)

    def release(self, session: Session, request: Release, _: Any) -> Outgoing:
        piece = request.piece
        while piece in self.segments:
            piece += 1
        if piece > max(self.segments):  # else a call may yet come back to a later piece here
            self.sequences.pop(request.sequence, None)
        if piece == len(self.piece_stages):
            return done(request)
        return Outgoing(self.rank_of(session, piece), request._replace(piece=piece))

    def params(self, session: Session, request: Params, _: Any) -> Outgoing:
        params = self.weights.params()
        return done(request, params if session.shard == 0 else {})

    def rank_of(self, session: Session, piece: int) -> int:
        return session.stage_ranks[self.piece_stages[piece]]
