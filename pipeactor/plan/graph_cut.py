"""Where to cut a traced model, whose parts differ in what they send and may share weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeactor.plan.cut import least_bottleneck
from pipeactor.plan.profile import ChunkProfile

_FLOPS_PER_BYTE, _USUAL_SEND_SHARE = 8, 0.02
"""What a transfer costs a stage itself, though a usual one counts as at most that of its work."""
_MEMORY_SHARE, _MEMORY_FLOOR = 1.5, 128 << 20
"""If it can be helped, no chunk has more weights than both that times its share and that floor."""
_SLOWER_TO_AVOID_PEAKS, _SLOWER_TO_SEND_LESS = 1.25, 1.02
_CHEAPER = 0.9


def choose_cuts(
    parts: Sequence[ChunkProfile], tied: np.ndarray, memory: np.ndarray, chunks: int
) -> list[int]:
    """The number of parts before each cut: within bounds on memory, balanced, and sending little.

    Args:
        parts: The model, in the smallest parts that it can be cut into.
        tied: Before each part and at the end, what the weights that are read on both sides cost,
            counted like the bytes that are sent with every microbatch.
        memory: `memory[i, j]` is the bytes of the weights that the parts from i to j - 1 read.
    """
    if chunks == 1:
        return []
    work = np.cumsum([0.0, *(part.flops + part.backward_flops for part in parts)])
    sent = np.array([0.0, *(part.sent_bytes for part in parts[:-1]), 0.0])
    passes = max(work[-1] / (sum(part.flops for part in parts) or 1), 1)
    forward = np.triu(np.ones(memory.shape, bool), 1)
    least = least_bottleneck(np.where(forward, memory, np.inf), chunks)
    limit = max(least, _MEMORY_SHARE * memory[0, -1] / chunks, _MEMORY_FLOOR)
    usual = max(float(np.median(sent[1:-1])), 1)
    per_byte = min(passes * _FLOPS_PER_BYTE, _USUAL_SEND_SHARE * work[-1] / chunks / usual)
    cost = work - work[:, None] + per_byte * (sent + sent[:, None])
    cost = np.where(forward & (memory <= limit), cost, np.inf)
    best = least_bottleneck(cost, chunks)
    widths = _peak_widths(work, sent)
    for fraction in (1, 1 / 2, 1 / 4, 1 / 8):
        in_valleys = np.where(widths > fraction * work[-1] / chunks, cost, np.inf)
        if (slowest := least_bottleneck(in_valleys, chunks)) <= _SLOWER_TO_AVOID_PEAKS * best:
            cost, best = in_valleys, slowest
            break
    # Of cuts that send the same, the most even one wins.
    evenness = 1e-3 * (cost / max(best, 1)) ** 2
    price = (sent + tied) / usual + evenness
    return _cheapest(np.where(cost <= _SLOWER_TO_SEND_LESS * best, price, np.inf), chunks)


def _peak_widths(work: np.ndarray, sent: np.ndarray) -> np.ndarray:
    """For each place, the work between the nearest places on its two sides that send less.

    That is short inside a transformer's block, and the whole model on its residual stream.
    """
    cheaper = sent < _CHEAPER * sent[:, None]
    before = np.where(np.tril(cheaper), work, -np.inf).max(axis=1)
    after = np.where(np.triu(cheaper), work, np.inf).min(axis=1)
    return after - before


def _cheapest(price: np.ndarray, chunks: int) -> list[int]:
    """The inner places of the path from the start to the end with the least total price."""
    best, choices = price[:, -1], []
    for _ in range(chunks - 1):
        totals = price + best
        choices.append(totals.argmin(axis=1))
        best = totals.min(axis=1)
    path = [0]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return path[1:]
