"""all_reduce: each element is reduced in rank order at full precision, and rounded once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import trees
from pipeactor.core.trees import Flat
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.collectives.agreement import RIDING_BYTES, Vote, agree, max_reduce
from pipeactor.transport.collectives.team import Team

_FUNCTIONS: dict[str, Any] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_CHUNK_BYTES = 8 << 20
_ROUNDS_AHEAD = 2


async def all_reduce(team: Team, tree: Any, op: str) -> Any:
    tag, vote = team.new_tag(), Vote([f"all_reduce({op!r})"])
    with vote.checking(team):
        if not isinstance(op, str) or op not in _FUNCTIONS:
            raise ValueError(f"op must be one of {', '.join(map(repr, _FUNCTIONS))}, not {op!r}")
        flat = trees.flatten(tree)
        paths = trees.paths(flat)
        # By path, so that dicts need not be in the same order on every rank.
        order = sorted(range(len(paths)), key=paths.__getitem__)
        arrays = [_as_numpy(paths[i], flat.leaves[i]) for i in order]
        described = {paths[i]: trees.describe_leaf(a) for i, a in zip(order, arrays, strict=True)}
        vote.claim += [
            f"{described[path] if kind == 'leaf' else kind} at {path or 'the root'}"
            for path, kind in sorted(trees.layout(flat))
        ]
        batches = _batches(arrays)
        vectors = [_joined([arrays[i] for i in batch]) for batch in batches]
        if sum(vector.nbytes for vector in vectors) * team.size <= RIDING_BYTES:
            vote.value = vectors
    ridden = await agree(team, tag, vote)
    if vote.value is not None:
        reduced = [_reduce(parts, op) for parts in zip(*ridden, strict=True)]
    else:
        reduced = await _scatter_and_gather(team, tag, vectors, op)
    leaves = list(flat.leaves)
    for batch, vector in zip(batches, reduced, strict=True):
        ends = itertools.accumulate(arrays[i].size for i in batch)
        for i, end in zip(batch, ends, strict=True):
            array = vector[end - arrays[i].size : end].reshape(arrays[i].shape)
            leaves[order[i]] = _like(flat.leaves[order[i]], array)
    return trees.unflatten(Flat(flat.skeleton, leaves))


def _as_numpy(path: str, leaf: Any) -> np.ndarray:
    if isinstance(leaf, (*trees.ARRAYS, *trees.NUMBERS)) and not trees.is_key(leaf):
        array = np.asarray(leaf)
        if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number):
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    raise TypeError(f"{trees.describe_leaf(leaf)} at {path or 'the root'} cannot be reduced")


def _batches(arrays: Sequence[np.ndarray]) -> list[list[int]]:
    """Small arrays of one dtype travel together; a large one travels alone, uncopied."""
    batches: dict[Any, list[int]] = {}
    for index, array in enumerate(arrays):
        key = array.dtype.name if array.nbytes <= payloads.BULK_BYTES else index
        batches.setdefault(key, []).append(index)
    return list(batches.values())


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0].reshape(-1) if len(arrays) == 1 else np.concatenate(arrays, axis=None)


def _result_dtype(dtype: np.dtype, op: str) -> np.dtype:
    if op in ("min", "max") or jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    if op == "mean":
        return np.dtype(np.float64)
    return np.dtype(np.uint64 if jnp.issubdtype(dtype, jnp.unsignedinteger) else np.int64)


def _reduce(parts: Sequence[np.ndarray], op: str, out: np.ndarray | None = None) -> np.ndarray:
    function, dtype = _FUNCTIONS[op], _result_dtype(parts[0].dtype, op)
    if out is None:
        out = np.empty(parts[0].shape, dtype)
    with np.errstate(all="ignore"):  # an infinity is a result like any other
        if len(parts) == 2 and op != "mean" and dtype == parts[0].dtype:
            return function(*parts, out=out)  # one operation rounds only once anyway
        wide = dtype
        if function is np.add and jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize <= 8:
            wide = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
        total = parts[0].astype(wide)
        for part in parts[1:]:
            function(total, part.astype(wide, copy=False), out=total)
        out[...] = total / len(parts) if op == "mean" else total
    return out


async def _scatter_and_gather(
    team: Team, tag: Any, vectors: Sequence[np.ndarray], op: str
) -> list[np.ndarray]:
    """Each rank reduces one slice of every chunk and shares it: under 2 x size bytes per rank.

    Two ranks just swap their chunks, which moves as many bytes and copies fewer.
    """
    results = [payloads.aligned_empty(v.shape, _result_dtype(v.dtype, op)) for v in vectors]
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
            reduced = _reduce(parts, op, outputs[team.rank])
            for peer in () if swap else team.others():
                await team.send(reduced, peer, (tag, "result"), borrow=True)
        if turn >= 2 * _ROUNDS_AHEAD and not swap:
            outputs = rounds[turn - 2 * _ROUNDS_AHEAD][1]
            for peer in team.others():
                outputs[peer][...] = await team.recv(peer, (tag, "result"), read_only=True)
    await max_reduce(team, tag)  # what was borrowed is the caller's again once all have it
    return results


def _like(leaf: Any, array: np.ndarray) -> Any:
    """The result as the same kind of thing that this rank put in."""
    if isinstance(leaf, np.ndarray):
        return array
    if isinstance(leaf, np.generic):
        return array[()]
    if not isinstance(leaf, jax.Array):
        return array.item()
    sharding = leaf.sharding if leaf.is_fully_addressable else leaf.addressable_data(0).sharding
    result = jax.device_put(trees.narrowed(array), sharding)
    return trees.with_weak_type(result) if leaf.weak_type else result
