"""Where to cut a list of layers into contiguous chunks."""

from collections.abc import Iterable

import numpy as np

from pipeactor.core import checks
from pipeactor.core.costs import as_costs


def even_cut(layers: int, chunks: int) -> list[int]:
    """Return near-equal layer counts. The earlier chunks take the extra layers."""
    layers, chunks = _check_counts(layers, chunks)
    size, extra = divmod(layers, chunks)
    return [size + (chunk < extra) for chunk in range(chunks)]


def cheapest_cut(costs: Iterable[float], chunks: int) -> list[int]:
    """Return the layer counts whose costliest chunk is as cheap as it can be.

    Among such cuts it takes the most even: the least sum of squared chunk costs, then of squared
    layer counts, and then the one whose earlier chunks are longest. Costs are summed as floats.
    """
    checked = np.array(as_costs(costs))
    layers, chunks = _check_counts(len(checked), chunks)
    # Scaling by a power of two is exact, and keeps the sums and squares from overflowing.
    checked = np.ldexp(checked, -np.frexp(checked.max())[1])

    # totals[i, j] is the cost of layers i to j - 1, and infinite where that is no layer at all.
    totals = np.full((layers + 1, layers + 1), np.inf)
    for start in range(layers):
        totals[start, start + 1 :] = np.cumsum(checked[start:])
    return _most_even(totals, least_bottleneck(totals, chunks), chunks)


def _check_counts(layers: int, chunks: int) -> tuple[int, int]:
    layers, chunks = checks.integer("layers", layers, minimum=0), checks.integer("pieces", chunks)
    if chunks > layers:
        raise ValueError(f"cannot cut {layers} layer(s) into {chunks} piece(s): each needs a layer")
    return layers, chunks


def least_bottleneck(totals: np.ndarray, chunks: int) -> float:
    """The least that the costliest chunk can cost, if one from i to j costs `totals[i, j]`."""
    best = totals[:, -1]  # best[i] is the answer for the layers from i on.
    for _ in range(chunks - 1):
        best = np.maximum(totals, best).min(axis=1)
    return float(best[0])


def _most_even(totals: np.ndarray, limit: float, chunks: int) -> list[int]:
    """Choose among the cuts with no chunk above `limit`.

    This takes a second pass, because the best cut of the whole need not contain the cut of a
    suffix with the least bottleneck.
    """
    # Sums that differ only by rounding must tie, so that equal layers give the even cut.
    tie = 1 + len(totals) * np.finfo(float).eps
    positions = np.arange(len(totals), dtype=float)
    cost_squares = np.where(totals <= limit, totals**2, np.inf)
    count_squares = (positions - positions[:, None]) ** 2

    by_cost, by_count = cost_squares[:, -1], count_squares[:, -1]
    choices = []
    for _ in range(chunks - 1):
        candidates = cost_squares + by_cost
        by_cost = candidates.min(axis=1)
        tied = np.where(candidates <= by_cost[:, None] * tie, count_squares + by_count, np.inf)
        by_count = tied.min(axis=1)
        choices.append(len(totals) - 1 - tied[:, ::-1].argmin(axis=1))

    bounds = [0]
    for stops in reversed(choices):
        bounds.append(int(stops[bounds[-1]]))
    return np.diff([*bounds, len(totals) - 1]).tolist()
