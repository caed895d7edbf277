"""Where to cut a row of parts into contiguous chunks."""

from collections.abc import Sequence

import numpy as np

from pipeactor.core import checks

TOO_LARGE = 1e30
"""A chunk that does not fit costs at least this, and the more the further it is from fitting."""
TIED_SHARE = 1 / 4
"""A tied weight travels twice in a step, where a value travels with each of some 8 microbatches."""

_SLOWER_TO_AVOID_PEAKS, _SLOWER_TO_SEND_LESS = 1.25, 1.02
_CHEAPER = 0.9


def even_cut(layers: int, chunks: int) -> list[int]:
    """Return near-equal layer counts. The earlier chunks take the extra layers."""
    layers, chunks = checks.integer("layers", layers, minimum=0), checks.integer("pieces", chunks)
    if chunks > layers:
        raise ValueError(f"cannot cut {layers} layer(s) into {chunks} piece(s): each needs a layer")
    size, extra = divmod(layers, chunks)
    return [size + (chunk < extra) for chunk in range(chunks)]


def best_cut(
    costs: Sequence[np.ndarray], price: np.ndarray, widths: np.ndarray | None = None
) -> list[int]:
    """The bounds of chunks whose costliest is about as cheap as it can be.

    Among such cuts it takes that of the least price, then the most even, and then the one whose
    earlier chunks are longest.

    Args:
        costs: For each chunk, at `[i, j]`, what it costs with the parts from i to j - 1.
        price: Of a cut before each part and at the end, where 1 is usual.
        widths: Likewise, from `peak_widths`, in chunks. Narrow peaks are avoided if that is cheap.
    """
    places = np.arange(len(price))
    lengths = places - places[:, None]
    costs = [np.where(lengths > 0, cost, np.inf) for cost in costs]
    best = _least_bottleneck(costs)
    fits = best < TOO_LARGE
    valleys = [widths > 1 / n for n in (1, 2, 4, 8)] if widths is not None and fits else []
    for is_valley in valleys:
        in_valleys = [np.where(is_valley, cost, np.inf) for cost in costs]
        if (slowest := _least_bottleneck(in_valleys)) <= _SLOWER_TO_AVOID_PEAKS * best:
            costs, best = in_valleys, slowest
            break
    limit = best * (_SLOWER_TO_SEND_LESS if fits else 1)
    totals = []
    for cost in costs:
        unevenness = 1e-3 * (np.minimum(cost, limit) / (best or 1)) ** 2
        unevenness += 1e-7 * (lengths / len(price)) ** 2
        totals.append(np.where(cost <= limit, price + unevenness, np.inf))
    return _cheapest(totals)


def peak_widths(work: np.ndarray, sent: np.ndarray) -> np.ndarray:
    """For each place, the work between the nearest places on its two sides that send less.

    That is short inside a transformer's block, and the whole model on its residual stream.
    """
    cheaper = sent < _CHEAPER * sent[:, None]
    before = np.where(np.tril(cheaper), work, -np.inf).max(axis=1)
    after = np.where(np.triu(cheaper), work, np.inf).min(axis=1)
    return after - before


def _least_bottleneck(costs: Sequence[np.ndarray]) -> float:
    best = costs[-1][:, -1]  # best[i] is the answer for the parts from i on
    for cost in costs[-2::-1]:
        best = np.maximum(cost, best).min(axis=1)
    return float(best[0])


def _cheapest(prices: Sequence[np.ndarray]) -> list[int]:
    """The path from the start to the end with the least total price."""
    last = len(prices[0]) - 1
    best, choices = prices[-1][:, -1], []
    for price in prices[-2::-1]:
        totals = price + best
        best = totals.min(axis=1)
        # Sums that differ only by rounding must tie, so that equal layers give the even cut.
        choices.append(last - (totals <= best[:, None] * (1 + 1e-14))[:, ::-1].argmax(axis=1))
    path = [0]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return [*path, last]
