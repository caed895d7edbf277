"""`all_reduce` of large arrays, through shared memory or over the network.

In both, each rank reduces one slice of every chunk and shares it, which moves under 2 x size bytes
per rank. Two ranks just swap their chunks, which moves as many bytes and copies fewer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeactor.transport.collective_memory import SEGMENT_BYTES
from pipeactor.transport.collectives.agreement import max_reduce
from pipeactor.transport.collectives.arithmetic import reduce_into
from pipeactor.transport.collectives.team import Team

Vectors = Sequence[np.ndarray]

_CHUNK_BYTES = 8 << 20
_ROUNDS_AHEAD = 2
_HALF_BYTES = SEGMENT_BYTES // 2
_ALIGNMENT = 64


async def over_the_network(
    team: Team, tag: Any, vectors: Vectors, results: Vectors, op: str
) -> None:
    swap = team.size <= 2
    rounds = []
    for vector, result in zip(vectors, results, strict=True):
        step = _CHUNK_BYTES // vector.itemsize * (1 if swap else team.size)
        for start in range(0, len(vector), step):
            chunks = vector[start : start + step], result[start : start + step]
            rounds.append([[c, c] if swap else np.array_split(c, team.size) for c in chunks])
    for turn in range(len(rounds) + 2 * _ROUNDS_AHEAD):
        if turn < len(rounds):
            for peer in team.others():
                await team.send(rounds[turn][0][peer], peer, (tag, "part"), borrow=True)
        if 0 <= turn - _ROUNDS_AHEAD < len(rounds):
            slices, outputs = rounds[turn - _ROUNDS_AHEAD]
            parts = slices[: team.size]
            for peer in team.others():
                parts[peer] = await team.recv(peer, (tag, "part"), read_only=True)
            reduce_into(outputs[team.rank], parts, op)
            for peer in () if swap else team.others():
                await team.send(outputs[team.rank], peer, (tag, "result"), borrow=True)
        if turn >= 2 * _ROUNDS_AHEAD and not swap:
            outputs = rounds[turn - 2 * _ROUNDS_AHEAD][1]
            for peer in team.others():
                outputs[peer][...] = await team.recv(peer, (tag, "result"), read_only=True)
    await max_reduce(team, tag)  # what was borrowed is the caller's again once all have it


class _Slice(NamedTuple):
    """Part of a vector and of its result, and the offset that it has in every rank's segment."""

    source: np.ndarray
    result: np.ndarray
    offset: int

    def within(self, memory: np.ndarray, like: np.ndarray) -> np.ndarray:
        return np.ndarray(like.shape, like.dtype, memory, self.offset)


async def in_shared_memory(
    team: Team,
    tag: Any,
    vectors: Vectors,
    results: Vectors,
    op: str,
    memories: Vectors,
    written: int | None,
) -> int | None:
    """Gives the half that nobody reads any more, or None on all ranks if any has no `memories`.

    Rounds take turns at the two halves of a segment, and each has one barrier. Before it, a rank
    writes the slices that others will reduce. After it, the rank reduces its own into the gap that
    it left, and collects what the others reduced in the round before.

    If all ranks have `written` the first round ahead, to that half, the agreement was its barrier.
    """
    if not memories:
        await max_reduce(team, (tag, 0), (True,))
        return None
    swap, ours, half = team.size == 2, memories[team.rank], written or 0
    earlier: list[list[_Slice]] = []
    for turn, chunks in enumerate(_rounds(team, vectors, results, half)):
        if turn or written is None:
            _write(team, chunks, ours)
            (failed,), _ = await max_reduce(team, (tag, turn), (False,))
            if failed:
                return None
        for slices in chunks:
            piece = slices[0 if swap else team.rank]
            parts = [piece.within(memory, piece.source) for memory in memories]
            parts[team.rank] = piece.source
            reduce_into(piece.result, parts, op)
            if not swap:
                piece.within(ours, piece.result)[...] = piece.result
        _collect(team, earlier, memories)
        earlier, half = [] if swap else chunks, _HALF_BYTES - half
    if earlier:
        await max_reduce(team, (tag, "last"))
        _collect(team, earlier, memories)
    return half


def write_ahead(
    team: Team, vectors: Vectors, results: Vectors, memories: Vectors, half: int
) -> None:
    """Write the first round before the agreement, which saves a barrier."""
    _write(team, next(_rounds(team, vectors, results, half)), memories[team.rank])


def _write(team: Team, chunks: list[list[_Slice]], ours: np.ndarray) -> None:
    for slices in chunks:
        for piece in slices if team.size == 2 else map(slices.__getitem__, team.others()):
            piece.within(ours, piece.source)[...] = piece.source


def _collect(team: Team, chunks: list[list[_Slice]], memories: Vectors) -> None:
    for slices in chunks:
        for peer in team.others():
            piece = slices[peer]
            piece.result[...] = piece.within(memories[peer], piece.result)


def _rounds(
    team: Team, vectors: Vectors, results: Vectors, half: int
) -> Iterator[list[list[_Slice]]]:
    """By round, the chunks that fit half a segment, each as a slice per rank or, to swap, one.

    The slices for one rank always lie in the same part of a half, which the others never touch.
    """
    ways = 1 if team.size == 2 else team.size
    room = _HALF_BYTES // ways // _ALIGNMENT * _ALIGNMENT
    chunks: list[list[_Slice]] = []
    used = 0
    for vector, result in zip(vectors, results, strict=True):
        start = 0
        while start < len(vector):
            if used == room:
                yield chunks
                chunks, half, used = [], _HALF_BYTES - half, 0
            # A result is never narrower than its parts.
            count = min((room - used) // result.itemsize, -(-(len(vector) - start) // ways))
            slices = []
            for way in range(ways):
                span, start = slice(start, start + count), start + count
                slices.append(_Slice(vector[span], result[span], half + way * room + used))
            chunks.append(slices)
            used += -(-count * result.itemsize // _ALIGNMENT) * _ALIGNMENT
    yield chunks
