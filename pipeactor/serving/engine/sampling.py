"""Chooses a token from its logits, as `transformers` does, and scores tokens."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

DEFAULTS: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: 0 <= value < np.inf,
    "top_k": lambda value: isinstance(value, int) and value >= -1,
    "top_p": lambda value: 0 <= value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 0 < value < np.inf,
}
"""The settings for which a model may have a default, and the values that each takes."""
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen. With the defaults it is drawn from the model's own distribution."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @functools.cached_property
    def bias(self) -> tuple[np.ndarray, np.ndarray]:
        """`logit_bias` as arrays of tokens and of values."""
        return np.fromiter(self.logit_bias, int), np.fromiter(self.logit_bias.values(), np.float32)


class Sampler:
    """Draws the tokens of one text. Each `seed` and `index` has a random stream of its own."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], seed: int, index: int) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(
            np.random.SeedSequence(seed % 2**64, spawn_key=[index])
        )
        self._seen = set(prompt if sampling.repetition_penalty != 1 else ())
        self._written: Counter[int] = Counter()

    def draw(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> int:
        """`allowed` is a mask of the tokens that a grammar permits."""
        scores = self._penalized(logits)
        if allowed is not None:
            scores = np.where(allowed, scores, -np.inf)
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            raise FloatingPointError("no token that may come next has a finite logit")
        if self._sampling.temperature:
            tokens, weights = self._candidates(scores)
            bounds = np.cumsum(weights, dtype=np.float64)
            token = int(tokens[bounds.searchsorted(self._random.random() * bounds[-1], "right")])
        self._seen.add(token)
        self._written[token] += 1
        return token

    def _penalized(self, logits: np.ndarray) -> np.ndarray:
        sampling, scores = self._sampling, logits.copy()
        scores[sampling.bias[0]] += sampling.bias[1]
        if (penalty := sampling.repetition_penalty) != 1:
            old = scores[seen := list(self._seen)]
            scores[seen] = np.where(old < 0, old * penalty, old / penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.array(list(self._written.values()))
            penalties = sampling.frequency_penalty * counts + sampling.presence_penalty
            scores[list(self._written)] -= penalties
        return scores

    def _candidates(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that `top_k`, `top_p` and `min_p` leave in turn, and their weights."""
        sampling = self._sampling
        weights = np.exp((scores - scores.max()) / max(sampling.temperature, 1e-20))
        floor = 0.0
        if 0 < sampling.top_k < len(weights):
            floor = np.partition(weights, -sampling.top_k)[-sampling.top_k]
        if sampling.top_p < 1:
            kept = weights[weights >= floor]
            total = kept.sum(dtype=np.float64)
            # Lighter ones lie outside the nucleus even all together, and need not be sorted.
            heavy = np.sort(kept[kept >= min(1, (1 - sampling.top_p) * total / len(kept))])[::-1]
            last = np.cumsum(heavy, dtype=np.float64).searchsorted(sampling.top_p * total)
            floor = heavy[min(last, len(heavy) - 1)]
        (tokens,) = np.nonzero(weights >= max(floor, sampling.min_p))
        return tokens, weights[tokens]


class Score(NamedTuple):
    """A token's log probability under the model, and those of the likeliest in its place."""

    token: int
    logprob: float | None
    top: dict[int, float]


def score(logits: np.ndarray, token: int, count: int) -> Score:
    shifted = logits - logits.max()
    log_total = float(np.log(np.exp(shifted).sum()))

    def of(token: int) -> float:
        return max(float(shifted[token]) - log_total, _LEAST_LOGPROB)

    count = min(count, len(logits))
    best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    return Score(token, of(token), {each: of(each) for each in sorted(best, key=of, reverse=True)})
