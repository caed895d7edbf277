"""scatter: the root streams each rank its own piece, a bounded number of bytes at a time."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.core import checks, trees
from pipeactor.core.trees import Flat
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.collectives.agreement import Vote, agree
from pipeactor.transport.collectives.team import Team

_CHUNKS_IN_FLIGHT = 2


async def scatter(team: Team, pieces: Any, root: int, chunk_bytes: int) -> Any:
    tag, vote = team.new_tag(), Vote([f"scatter(root={root})"])
    with vote.checking(team):
        chunk_bytes = checks.integer("chunk_bytes", chunk_bytes)
        if checks.integer("root", root, 0, team.size) == team.rank:
            plans = _plans(pieces, team.size)
        elif pieces is not None:
            raise ValueError(f"only the root, rank {root}, gives pieces; the others give None")
    await agree(team, tag, vote)
    if team.rank != root:
        return await _receive(team, tag, root)
    for peer in team.others():
        await team.send(plans[peer][0], peer, tag)
    unconfirmed: deque[int] = deque()
    sizes = {peer: sum(array.nbytes for array in plans[peer][1]) for peer in team.others()}
    shape = (min(chunk_bytes, max(sizes.values(), default=0)),)
    # A buffer comes round again only after its last chunk has been confirmed.
    buffers = itertools.cycle(
        payloads.aligned_empty(shape, np.dtype(np.uint8)) for _ in range(_CHUNKS_IN_FLIGHT)
    )
    for peer in filter(sizes.get, team.others()):
        for chunk in _chunks(plans[peer][1], buffers):
            await team.send(chunk, peer, tag, borrow=True)
            unconfirmed.append(peer)
            if len(unconfirmed) >= _CHUNKS_IN_FLIGHT:
                await team.recv(unconfirmed.popleft(), tag)
    while unconfirmed:
        await team.recv(unconfirmed.popleft(), tag)
    return pieces[root]


def _is_streamed(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return not (trees.is_key(leaf) or leaf.weak_type or leaf.is_deleted())
    plain = type(leaf) in (np.ndarray, np.memmap)
    return plain and not leaf.dtype.hasobject and leaf.dtype.itemsize > 0


def _plans(pieces: Any, size: int) -> list[tuple[Any, list[Any]]]:
    """By rank: the piece with its arrays hollowed out and listed, and those arrays."""
    if not isinstance(pieces, (list, tuple)):
        raise TypeError(f"pieces must be a list by rank on the root, not {type(pieces).__name__}")
    if len(pieces) != size:
        raise ValueError(f"pieces must hold one piece for each of {size} ranks, not {len(pieces)}")
    plans = []
    for piece in pieces:
        skeleton, leaves = trees.flatten(piece)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_streamed(leaf)}
        hollow = Flat(skeleton, [0 if i in arrays else leaf for i, leaf in enumerate(leaves)])
        payloads.pack(hollow)  # raises now what would otherwise fail half-way
        specs = [(i, a.shape, a.dtype, isinstance(a, jax.Array)) for i, a in arrays.items()]
        plans.append(((skeleton, hollow.leaves, specs), list(arrays.values())))
    return plans


def _spans(array: Any, most: int) -> Iterator[np.ndarray]:
    """The array's bytes in order. No more than about `most` are ever copied at once."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        yield trees.raw_bytes(array)
    elif array.nbytes <= most or array.size == 1:
        yield trees.raw_bytes(np.asarray(array))
    elif len(array) == 1:
        yield from _spans(array[0], most)
    else:
        rows = max(1, most // (array.nbytes // len(array)))
        for start in range(0, len(array), rows):
            yield from _spans(array[start : start + rows], most)


def _chunks(arrays: Sequence[Any], buffers: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """The arrays' bytes as one stream, copied into one buffer after another."""
    buffer, filled = next(buffers), 0
    for array in arrays:
        for span in _spans(array, len(buffer)):
            while len(span):
                if filled == len(buffer):
                    yield buffer
                    buffer, filled = next(buffers), 0
                count = min(len(span), len(buffer) - filled)
                buffer[filled : filled + count], span = span[:count], span[count:]
                filled += count
    yield buffer[:filled]


async def _receive(team: Team, tag: Any, root: int) -> Any:
    skeleton, leaves, specs = await team.recv(root, tag)
    chunk = np.empty(0, np.uint8)
    for index, shape, dtype, on_device in specs:
        array = payloads.aligned_empty(shape, dtype)
        data = trees.raw_bytes(array)
        filled = 0
        while filled < len(data):
            if not len(chunk):
                chunk = await team.recv(root, tag, read_only=True)
                await team.send(None, root, tag)
            count = min(len(chunk), len(data) - filled)
            data[filled : filled + count], chunk = chunk[:count], chunk[count:]
            filled += count
        leaves[index] = payloads.to_device(array, team.comm.device) if on_device else array
    return trees.unflatten(Flat(skeleton, leaves))
