"""Choosing which arrays of a batch have its rows. Any choice is exact, but not any is pipelined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Sequence
from typing import NamedTuple

from pipeactor.train.whole_batch.chunk_analysis import Findings

_MOST_LENGTHS, _MOST_DOUBTED = 4, 8


class Choice(NamedTuple):
    """The number of `rows`, the arrays that are taken to have them, and `Assumptions.one_key`."""

    rows: int
    arrays: frozenset[int]
    one_key: bool = False


Found = tuple[Choice, Findings]


def search(
    lengths: Sequence[int | None], is_sure: bool, known: int | None = None
) -> Generator[Choice, Findings, Found | None]:
    """It yields each choice to analyze, is sent what was found, and returns the best.

    `lengths` are those of each array's axis of rows, where it may have one, and `known` is the
    number of rows, if it is known. The result is None if the batch has a single row.
    """
    counts = Counter(length for length in lengths if length)
    candidates = [known] if known else [rows for rows, _ in counts.most_common() if rows > 1]
    tried = []
    for rows in candidates[:_MOST_LENGTHS]:
        arrays = frozenset(i for i, length in enumerate(lengths) if length == rows)
        tried.append((yield from _with_shared_arrays(Choice(rows, arrays), is_sure)))
        if _divides(found := tried[-1][1]) and 10 * found.repeated_flops <= found.divided_flops:
            break
    if usable := [each for each in tried if _divides(each[1])]:
        return min(usable, key=lambda each: each[1].repeated_flops / each[1].divided_flops)
    return next((each for each in tried if each[1].between), tried[0] if tried else None)


def _with_shared_arrays(choice: Choice, is_sure: bool) -> Generator[Choice, Findings, Found]:
    """An array may be as long as the batch by chance, as positions or a table of photos can be."""
    first = yield from _with_keys(choice)
    if first[1].between is None or is_sure:
        return first
    doubted = sorted(choice.arrays)[:_MOST_DOUBTED]
    others = [*(choice.arrays - {i} for i in doubted), *(frozenset([i]) for i in doubted)]
    for arrays in dict.fromkeys(others):
        if arrays and arrays != choice.arrays:
            other = yield from _with_keys(choice._replace(arrays=arrays))
            if _divides(other[1]):
                return other
    return first


def _with_keys(choice: Choice) -> Generator[Choice, Findings, Found]:
    """What waits for all microbatches must see the same draws as they did."""
    found = yield choice
    if found.reads_key_late and found.between is None:
        choice = choice._replace(one_key=True)
        found = yield choice
    return choice, found


def _divides(found: Findings) -> bool:
    """Whether the microbatches share out the layers' work, rather than each doing all the rows."""
    return found.between is None and found.divided_flops > 0 and not found.slices_activations
