"""Spread items of unequal cost over ranks."""

import bisect
import heapq
import math
from collections.abc import Iterable

from pipeactor.core import checks
from pipeactor.core.costs import as_costs

# Exchanges stop at this relative gain, which is far above the rounding error of a total.
_LEAST_GAIN = 1e-9
_EXCHANGES_PER_LIST = 16


def balance(costs: Iterable[float], n: int) -> list[list[int]]:
    """Return `n` ascending lists of indices into `costs`, with near-equal total cost.

    The result depends on the arguments alone, so every rank can compute it for itself. The largest
    total is at most 4/3 of the least possible. With fewer items than lists, some lists are empty.

    >>> balance([3, 3, 2, 2, 2], 2)
    [[2, 3, 4], [0, 1]]
    """
    checked = as_costs(costs)
    lists = _costliest_first(checked, checks.integer("n", n))
    for _ in range(_EXCHANGES_PER_LIST * len(lists)):
        if not _relieve_heaviest(checked, lists):
            break
    return [sorted(indices) for indices in lists]


def _costliest_first(costs: list[float], n: int) -> list[list[int]]:
    """Give each item, in falling order of cost, to the lightest list, and then the shortest."""
    lists: list[list[int]] = [[] for _ in range(n)]
    heap = [(0.0, 0, owner) for owner in range(n)]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        total, length, owner = heap[0]
        lists[owner].append(index)
        heapq.heapreplace(heap, (total + costs[index], length + 1, owner))
    return lists


def _relieve_heaviest(costs: list[float], lists: list[list[int]]) -> bool:
    """Swap an item of the heaviest list for a cheaper one elsewhere, if that evens the two out."""
    cost_of = costs.__getitem__
    totals = [math.fsum(map(cost_of, indices)) for indices in lists]
    *others, heaviest = sorted(range(len(lists)), key=totals.__getitem__)
    for other in others:
        gap = totals[heaviest] - totals[other]
        best_gain, best_swap = _LEAST_GAIN * totals[heaviest], None
        if gap <= best_gain:
            break
        offers = sorted(lists[other], key=cost_of)
        for given in lists[heaviest]:
            ideal = bisect.bisect_left(offers, costs[given] - gap / 2, key=cost_of)
            for taken in offers[max(ideal - 1, 0) : ideal + 1]:
                moved = costs[given] - costs[taken]
                if (gain := min(moved, gap - moved)) > best_gain:
                    best_gain, best_swap = gain, (given, taken)
        if best_swap is not None:
            given, taken = best_swap
            lists[heaviest][lists[heaviest].index(given)] = taken
            lists[other][lists[other].index(taken)] = given
            return True
    return False
