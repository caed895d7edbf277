"""all_reduce: a tree is laid out as a few vectors, which are reduced by the fastest way open."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import trees
from pipeactor.core.trees import Flat
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.collectives import large_reduction
from pipeactor.transport.collectives.agreement import RIDING_BYTES, Vote, agree
from pipeactor.transport.collectives.arithmetic import FUNCTIONS, reduce_into, result_dtype
from pipeactor.transport.collectives.team import Team


class _Layout(NamedTuple):
    """What follows from a tree's structure, shapes and dtypes alone.

    Attributes:
        claim: All of those, in words.
        batches: By vector, the leaves in it, each with its index and its span.
    """

    claim: list[str]
    batches: list[list[tuple[int, slice]]]


async def all_reduce(team: Team, tree: Any, op: str) -> Any:
    tag, vote = team.new_tag(), Vote([f"all_reduce({op!r})"])
    with vote.checking(team):
        if not isinstance(op, str) or op not in FUNCTIONS:
            raise ValueError(f"op must be one of {', '.join(map(repr, FUNCTIONS))}, not {op!r}")
        flat = trees.flatten(tree)
        arrays = [_as_numpy(flat, index) for index in range(len(flat.leaves))]
        claim, batches = _layout(flat.skeleton, tuple([(a.shape, a.dtype) for a in arrays]))
        vote.claim += claim
        vectors = [_joined([arrays[index] for index, _ in batch]) for batch in batches]
    if vote.failure is not None:
        await agree(team, tag, vote)  # it raises
    reduce = _reduce_small if _rides(team, vectors) else _reduce_large
    leaves = list(flat.leaves)
    for batch, result in zip(batches, await reduce(team, tag, vote, vectors, op), strict=True):
        for index, span in batch:
            leaves[index] = _like(leaves[index], result[span].reshape(arrays[index].shape))
    return trees.unflatten(Flat(flat.skeleton, leaves))


def _rides(team: Team, vectors: Sequence[np.ndarray]) -> bool:
    size = sum([vector.nbytes for vector in vectors])
    if team.comm.channel.on_one_host and size > 8 << 10:
        return False  # shared memory is faster
    return size * team.size <= RIDING_BYTES


async def _reduce_small(
    team: Team, tag: Any, vote: Vote, vectors: list[np.ndarray], op: str
) -> list[np.ndarray]:
    vote.value = vectors
    ridden = await agree(team, tag, vote)
    results = [np.empty(v.shape, result_dtype(v.dtype, op)) for v in vectors]
    for result, *parts in zip(results, *ridden, strict=True):
        reduce_into(result, parts, op)
    return results


async def _reduce_large(
    team: Team, tag: Any, vote: Vote, vectors: list[np.ndarray], op: str
) -> list[np.ndarray]:
    segments = team.comm.segments[team.name]
    if team.size == 1:
        segments.give_up()
    results = [payloads.aligned_empty(v.shape, result_dtype(v.dtype, op)) for v in vectors]
    with segments.offer() as address:
        if address is not None:
            half, segments.free_half = segments.free_half, None
            if half is not None:
                large_reduction.write_ahead(team, vectors, results, segments.memories, half)
            vote.value = address, half
        if all(offers := await agree(team, tag, vote)):
            addresses, halves = zip(*offers, strict=True)
            segments.attach(addresses)
            written = half if len(set(halves)) == 1 else None
            segments.free_half = await large_reduction.in_shared_memory(
                team, tag, vectors, results, op, segments.memories, written
            )
            if segments.free_half is not None:
                return results
            segments.give_up()
    await large_reduction.over_the_network(team, tag, vectors, results, op)
    return results


def _as_numpy(flat: Flat, index: int) -> np.ndarray:
    leaf = flat.leaves[index]
    if isinstance(leaf, trees.NUMBERS) or (
        isinstance(leaf, trees.ARRAYS) and _is_reducible(leaf.dtype)
    ):
        array = np.asarray(leaf)
        if _is_reducible(array.dtype):  # an int may be too large
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    place = trees.paths(flat)[index] or "the root"
    raise TypeError(f"{trees.describe_leaf(leaf)} at {place} cannot be reduced")


@functools.lru_cache(maxsize=256)
def _is_reducible(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number))


@functools.lru_cache(maxsize=64)
def _layout(skeleton: bytes, specs: tuple[tuple[tuple[int, ...], np.dtype], ...]) -> _Layout:
    """Small arrays of one dtype travel together; a large one travels alone, uncopied."""
    outline = Flat(skeleton, [])
    paths, described = trees.paths(outline), {}
    batches: dict[Any, list[tuple[int, slice]]] = {}
    # By path, so that dicts need not be in the same order on every rank.
    for index in sorted(range(len(paths)), key=paths.__getitem__):
        shape, dtype = specs[index]
        described[paths[index]], size = f"{dtype.name}{list(shape)}", math.prod(shape)
        small = size * dtype.itemsize <= payloads.BULK_BYTES
        batch = batches.setdefault(dtype.name if small else index, [])
        start = batch[-1][1].stop if batch else 0
        batch.append((index, slice(start, start + size)))
    claim = [
        f"{described[path] if kind == 'leaf' else kind} at {path or 'the root'}"
        for path, kind in sorted(trees.layout(outline))
    ]
    return _Layout(claim, list(batches.values()))


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0].reshape(-1) if len(arrays) == 1 else np.concatenate(arrays, axis=None)


def _like(leaf: Any, array: np.ndarray) -> Any:
    """The result as the same kind of thing that this rank put in."""
    if isinstance(leaf, np.ndarray):
        return array
    if isinstance(leaf, np.generic):
        return array[()]
    if not isinstance(leaf, jax.Array):
        return array.item()
    sharding = leaf.sharding if leaf.is_fully_addressable else leaf.addressable_data(0).sharding
    if array.dtype.itemsize >= 8:
        array = trees.narrowed(array)
    # This takes a third of the time of `device_put`.
    result = jax.make_array_from_callback(array.shape, sharding, lambda at: array[at or ...])
    return trees.with_weak_type(result) if leaf.weak_type else result
